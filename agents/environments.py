"""Builds the environments of a run, with their wrappers."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator
from gymnasium.wrappers import TimeLimit

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.conventions import optional_attribute, state_of
from tjpo_gym.descriptors import Descriptor
from tjpo_gym.errors import InputError, require_choice, require_integer
from tjpo_gym.hashing import derive_seed
from tjpo_gym.hosts import EnvFactory
from tjpo_gym.players import ExpertAdvice
from tjpo_gym.records import Episode, InterventionCase
from tjpo_gym.runner import Task
from tjpo_gym.wrappers import AnchorState, Constraint, DescriptorFeatures, Disruption, HistoryPrompt, ParseAction

_DEFAULT_MAX_STEPS = 50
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
            self.descriptors: Mapping[str, Descriptor] = optional_attribute(env, "descriptors", {})
            self.descriptor = _choose_descriptor(config, self.descriptors)
            self.first_turn = self._wrap(env, self.descriptor).reset(seed=0)
            self.eval_descriptors = optional_attribute(eval_env, "descriptors", self.descriptors)
            self.categories: Sequence[str] = optional_attribute(eval_env, "categories", ())
            self.sketch: Callable[[Episode], Any] | None = optional_attribute(eval_env, "sketch")
            self.eval_split = optional_attribute(eval_env, "split")
            self.held_out = make_eval_env is not None or self.eval_split != optional_attribute(env, "split")
            seeds = (derive_seed("evaluation", index) for index in range(config.eval_tasks))
            tasks = optional_attribute(eval_env, "task_ids") or list(seeds)
            # Not the first ones, since a list may be sorted by the kind of task.
            self.eval_tasks: list[Task] = evenly_spaced(tasks, config.eval_tasks)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sketch": None}  # Workers have no use for it, and it may hold a whole environment.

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
        env = TimeLimit(env, _max_steps(bare))
        think = config.replies == "free"
        return HistoryPrompt(env, history=config.history, template=config.prompt, think=think, fits=self.fits)


def evenly_spaced(tasks: Sequence[Any], most: int) -> list[Any]:
    count = min(most, len(tasks))
    return [tasks[index * len(tasks) // count] for index in range(count)]


def _with_intervention(make_env: EnvFactory, name: str, cases: Sequence[InterventionCase]) -> gymnasium.Env:
    return _INTERVENTIONS[name](make_env(), cases=cases)


def _for_evaluation(make_env: EnvFactory) -> gymnasium.Env:
    try:
        return make_env()
    except InputError as error:
        raise InputError(f"for the evaluation (see eval_split and eval_env_kwargs): {error}") from error


def make_by_id(env_id: str, kwargs: dict[str, Any]) -> gymnasium.Env:
    if not re.fullmatch(r"(\w[\w.]*:)?[^:]+", env_id):
        raise InputError(f"env must be a Gymnasium id, such as Name-v0 or module:Name-v0; got {env_id!r}.")
    require_integer("max_episode_steps", kwargs.get("max_episode_steps", 1), 1)
    try:
        return gymnasium.make(env_id, disable_env_checker=True, **kwargs)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise InputError(f"environment {env_id!r} cannot be made: {error}") from error
    except TypeError:
        _check_argument_names(env_id, kwargs)
        raise


def _check_argument_names(env_id: str, kwargs: dict[str, Any]) -> None:
    entry_point: Any = gymnasium.spec(env_id.rpartition(":")[2]).entry_point
    creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    parameters = inspect.signature(creator).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in kwargs:
            require_choice(f"an argument of {env_id}", name, parameters)


def _choose_descriptor(config: TrainConfig, offered: Mapping[str, Descriptor]) -> str | None:
    if not offered and (config.descriptor or config.diversity_weight):
        raise InputError("the environment has no `descriptors` for the credit; add some or set diversity_weight to 0.")
    if config.descriptor is None:
        return next(iter(offered), None)
    require_choice("descriptor", config.descriptor, offered)
    return config.descriptor


def _max_steps(env: gymnasium.Env) -> int:
    # An inner TimeLimit keeps its limit under this name, whether it came from the registry or from a factory.
    return optional_attribute(env, "max_steps") or optional_attribute(env, "_max_episode_steps", _DEFAULT_MAX_STEPS)
