"""Builds the environments of a run, with their wrappers."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.conventions import max_steps_of, optional_attribute, state_of
from tjpo_gym.descriptor_names import find_descriptors, own_descriptors
from tjpo_gym.errors import InputError
from tjpo_gym.hashing import derive_seed
from tjpo_gym.hosts import EnvFactory, LocalHost
from tjpo_gym.players import ExpertAdvice
from tjpo_gym.records import Episode, InterventionCase
from tjpo_gym.registry import make_by_id
from tjpo_gym.runner import GroupRunner, Task
from tjpo_gym.wrappers import AnchorState, Constraint, DescriptorFeatures, Disruption, HistoryPrompt, ParseAction

_INTERVENTIONS = {"constraint": Constraint, "disruption": Disruption}


class Environments:
    """Factories of wrapped environments, and what the environment offers. A wrong setting fails here, at once."""

    def __init__(
        self,
        config: TrainConfig,
        make_env: EnvFactory | None,
        make_eval_env: EnvFactory | None,
        *,
        intervention: str | None = None,
    ) -> None:
        eval_split = {} if config.eval_split is None else {"split": config.eval_split}
        self.eval_kwargs = config.env_kwargs | eval_split | config.eval_env_kwargs
        self.intervention, self._config = intervention, config
        self.fits: Callable[[str], bool] | None = None  # Whether a prompt is short enough, once there is a tokenizer.
        self._make_bare = make_env or partial(make_by_id, config.env, config.env_kwargs)
        self._make_bare_eval = make_eval_env or make_env or partial(make_by_id, config.env, self.eval_kwargs)
        if intervention:
            with _INTERVENTIONS[intervention](_for_evaluation(self._make_bare_eval)) as env:
                self._make_bare_eval = partial(_with_intervention, self._make_bare_eval, intervention, env.cases)

        with self._make_bare() as env, _for_evaluation(self._make_bare_eval) as eval_env:
            self.descriptor, self.descriptors = find_descriptors(env, self._make_bare, config.descriptor)
            # The evaluation's own may differ, as they do for a larger board.
            of_its_own = {name: one for name, one in own_descriptors(eval_env).items() if hasattr(one, "labels")}
            self.eval_descriptors = self.descriptors | of_its_own
            self.categories: Sequence[str] = optional_attribute(eval_env, "categories", ())
            self.sketch: Callable[[Episode], Any] | None = optional_attribute(eval_env, "sketch")
            self.eval_split = optional_attribute(eval_env, "split", self.eval_kwargs.get("split"))
            split = optional_attribute(env, "split", config.env_kwargs.get("split"))
            self.held_out = make_eval_env is not None or self.eval_split != split or _share_no_task(env, eval_env)
            seeds = (derive_seed("evaluation", index) for index in range(config.eval_tasks))
            tasks = optional_attribute(eval_env, "task_ids") or list(seeds)
            # Not the first ones, since a list may be sorted by the kind of task.
            self.eval_tasks: list[Task] = evenly_spaced(tasks, config.eval_tasks)
        with closing(LocalHost(self.for_training)) as host:
            self.first_turn = host.reset(0, {"seed": 0})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sketch": None}  # Workers have no use for it, and it may hold a whole environment.

    def runner(self, make_env: EnvFactory, group_size: int) -> GroupRunner:
        config = self._config
        return GroupRunner(make_env, group_size=group_size, workers=config.workers, timeout=config.worker_timeout)

    def for_training(self) -> gymnasium.Env:
        return self._wrap(self._make_bare(), self.descriptor)

    def for_evaluation(self) -> gymnasium.Env:
        return self._wrap(self._make_bare_eval())

    def with_expert(self) -> gymnasium.Env:
        return self._wrap(ExpertAdvice(self._make_bare()), self.descriptor)

    def for_evaluation_with_expert(self) -> gymnasium.Env:
        return self._wrap(ExpertAdvice(self._make_bare_eval()))

    def _wrap(self, bare: gymnasium.Env, descriptor: str | None = None) -> gymnasium.Env:
        config = self._config
        env: gymnasium.Env = DescriptorFeatures(bare, {descriptor: self.descriptors[descriptor]} if descriptor else {})
        env = AnchorState(env, key=state_of if config.anchor == "state" else "observation")
        env = ParseAction(env, penalty=config.invalid_penalty)
        env = TimeLimit(env, max_steps_of(bare))
        think = config.replies == "free"
        return HistoryPrompt(env, history=config.history, template=config.prompt, think=think, fits=self.fits)


def evenly_spaced(tasks: Sequence[Any], most: int) -> list[Any]:
    count = min(most, len(tasks))
    return [tasks[index * len(tasks) // count] for index in range(count)]


def _share_no_task(env: gymnasium.Env, other: gymnasium.Env) -> bool:
    ours, theirs = (optional_attribute(one, "task_ids") for one in (env, other))
    return bool(ours and theirs) and set(ours).isdisjoint(theirs)


def _with_intervention(make_env: EnvFactory, name: str, cases: Sequence[InterventionCase]) -> gymnasium.Env:
    return _INTERVENTIONS[name](make_env(), cases=cases)


def _for_evaluation(make_env: EnvFactory) -> gymnasium.Env:
    try:
        return make_env()
    except InputError as error:
        raise InputError(f"for the evaluation (see eval_split and eval_env_kwargs): {error}") from error
