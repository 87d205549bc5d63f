"""Makes a run's environments for training, the warm start and the evaluation, and holds their tasks."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.eval_arguments import eval_kwargs_of
from tjpo_gym.agents.held_out import Split
from tjpo_gym.agents.rendering.renderer import Renderer
from tjpo_gym.agents.wrapping import idle_settings, wrap
from tjpo_gym.cases import Template, case_id
from tjpo_gym.contract.conventions import admissible_actions, listed_actions, optional_attribute, raw_observation
from tjpo_gym.contract.registry import closed_on_error, make_by_id
from tjpo_gym.errors import InputError, WorkerError, require_choice, warn
from tjpo_gym.hashing import derive_seed, fingerprint
from tjpo_gym.metrics import evenly_spaced, evenly_spaced_by_kind
from tjpo_gym.probing.descriptor_names import find_descriptors, own_descriptors
from tjpo_gym.probing.dry_run import DryRun
from tjpo_gym.probing.probe import Probed, random_groups
from tjpo_gym.records import Episode, Info, InterventionCase, TrainerState
from tjpo_gym.replies import find_reply_format, require_writable
from tjpo_gym.rollout.local_pool import EnvFactory
from tjpo_gym.rollout.runner import MAX_GROUPS_BY_DEFAULT, GroupRunner, Task, reset_arguments
from tjpo_gym.rollout.vector import VectorEnv
from tjpo_gym.store.sharing import require_given
from tjpo_gym.templates import Commands, Tools, Verbs
from tjpo_gym.wrappers.interventions import Constraint, Disruption, SomeInterventions, expert_can_avoid

_INTERVENTIONS: dict[str, Any] = {"constraint": Constraint, "disruption": Disruption}
_TRAINING_TASKS_SAMPLED = 256
_TRIES_TO_START = 10  # For an environment that is allowed to fail at times.


class Environments:
    """A wrong setting of the environment fails here. `config` is the given one, suited to the environment."""

    def __init__(
        self,
        config: TrainConfig,
        make_env: EnvFactory | None,
        make_eval_env: EnvFactory | None,
        *,
        is_evaluation: bool = False,
    ) -> None:
        self.config = config
        self._is_evaluation = is_evaluation
        self.intervention: str | None = None
        self.eval_cases: Sequence[InterventionCase] = ()
        self.renderer: Renderer | None = None  # Once there is a model.
        self.trainer_state = TrainerState(config.iterations, max(config.iterations, 1))  # Training sets the step.
        self.eval_kwargs = {} if make_env or make_eval_env else eval_kwargs_of(config)
        if not make_env:
            require_given(config.env_kwargs, "--env-kwargs")
            require_given(self.eval_kwargs, "--env-kwargs" if is_evaluation else "--eval-env-kwargs")
        if (make_env or make_eval_env) and (config.eval_split or config.eval_env_kwargs):
            warn(
                "eval_split and eval_env_kwargs do not act on an environment that is made in Python; "
                "only make_eval_env gives the evaluation other tasks."
            )
        self._make_bare = make_env or partial(make_by_id, config.env, config.env_kwargs)
        self._make_bare_eval = make_eval_env or make_env or partial(make_by_id, config.env, self.eval_kwargs)
        groups = min(math.ceil(config.groups / int(os.environ.get("WORLD_SIZE", 1))), MAX_GROUPS_BY_DEFAULT)
        self._runner_options: dict[str, Any] = {
            "max_envs": config.max_envs or max(groups * config.group_size, config.eval_rollouts),
            "workers": config.workers,
            "timeout": config.worker_timeout,
            "threads": config.env_threads,
            "max_error_rate": config.max_env_error_rate,
        }
        # An environment that hangs or dies as it opens does so here, in a worker if there are any.
        first_observation, first_info = self._first_turn(lambda: Probed(self._make_bare()))
        self.tools = list(first_info.get("offered_tools", ()))
        self.lists_actions = bool(listed_actions(first_info))

        self._read_training_environment(None if make_env else config.env_kwargs.get("split"))
        self._read_evaluation_environment()
        self.held_out = self.eval_split.is_apart_from(self._split, is_made_apart=make_eval_env not in (None, make_env))
        self.config = config.suited_to(has_tools="offered_tools" in first_info, descriptor=self.descriptor)
        self.reply_format = find_reply_format(self.config.reply_format)
        if self.derives_cases:
            self.what_can_be_down()
        known = {case.blocked for case in self._cases} or {tool["function"]["name"] for tool in self.tools}
        for name in config.held_out_outages if known and not is_evaluation else ():
            require_choice("each of held_out_outages", name, sorted(known))
        self._first_turn(self.for_training)
        tasks = [*self._split.task_ids, *self.eval_tasks]
        self.tasks_fingerprint = fingerprint([str(first_observation), list(map(str, tasks))])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sketch": None}  # Workers have no use for it, and it may hold a whole environment.

    def runner(self, make_env: EnvFactory, group_size: int) -> GroupRunner:
        runner = GroupRunner(make_env, group_size=group_size, **self._runner_options)
        runner.trainer_state = self.trainer_state
        return runner

    def for_training(self) -> gymnasium.Env:
        bare = self._hindered(self.config.request_rate * self.config.requests_in_rl, self.config.outage_rate)
        return wrap(bare, self.config, self.renderer)

    def for_warm_start(self, around: Callable[[gymnasium.Env], gymnasium.Env] = DryRun) -> gymnasium.Env:
        """Make a training environment for a player that is no model. By default, none of its calls runs a tool."""
        bare = self._hindered(self.config.request_rate, self.config.outage_rate * self._expert_can_avoid)
        return wrap(around(bare), self.config, self.renderer, at_random=True)

    def for_evaluation(self, around: Callable[[gymnasium.Env], gymnasium.Env] = lambda env: env) -> gymnasium.Env:
        return wrap(around(self._make_bare_eval()), self.config, self.renderer)

    def use_renderer(self, renderer: Renderer) -> str:
        """Render for this model from now on. Raise what its first step would raise, and return that step's prompt."""
        self.renderer = renderer
        prompt, info = self._first_turn(self.for_training)
        as_read = renderer.decode(renderer.encode_prompt(prompt))
        for text in idle_settings(self.config, renderer, prompt + as_read, info, has_tools=bool(self.tools)):
            warn(text)
        if self.config.replies == "constrained":
            require_writable(admissible_actions(info), renderer.reply_format)
        return as_read

    def use_intervention(self, name: str, cases: Sequence[InterventionCase] | None, **options: Any) -> None:
        """Evaluate on these cases from now on, or with None on the environment's own."""
        with _opened(partial(_with_intervention, self._make_bare_eval, name, cases, options)) as env:
            found: Sequence[InterventionCase] = env.get_wrapper_attr("cases")
            self.categories: Sequence[str] = env.get_wrapper_attr("categories")
        self._make_bare_eval = partial(_with_intervention, self._make_bare_eval, name, found, options)
        self.intervention = name
        kinds = {case_id(case): case.blocked for case in found}
        self.eval_tasks: list[Task] = evenly_spaced_by_kind(kinds, self.config.eval_tasks)
        self.tasks_not_played = len(found) - len(self.eval_tasks)
        self.eval_cases = found

    def what_can_be_down(self) -> Template:
        """Choose what a derived case blocks: a tool, or else a command. Free text could reword all but its verb."""
        if self.tools:
            return Tools()
        if self._split.questions:
            raise InputError("an outage or a constraint takes one tool away, and this dataset has none.")
        return Verbs() if isinstance(self.descriptors[self.descriptor], Verbs) or not self.lists_actions else Commands()

    def held_out_tasks(self) -> tuple[set[str], set[str]]:
        """Return the held-out tasks' ids, and the texts that pose them and none of a sample of training tasks."""
        if not self.held_out:
            return set(), set()
        if self.eval_split.questions:  # Its ids are row numbers, which tell nothing. A validation split counts too.
            return set(), self.eval_split.questions | (self._split.held_out_questions - self._split.questions)
        training = [derive_seed("held out", index) for index in range(_TRAINING_TASKS_SAMPLED)]
        texts = self._openings(self._make_bare_eval, self.eval_tasks) - self._openings(self._make_bare, training)
        return set(self.eval_split.task_ids) - set(self._split.task_ids), texts

    def _read_training_environment(self, split: Any) -> None:
        with _opened(self._make_bare) as env:
            offered = own_descriptors(env)
            self.action_space = deepcopy(env.action_space)
            self._split = Split.of(env, split)
            has_rates = (self.config.request_rate or self.config.outage_rate) and not self._is_evaluation
            self._cases = Constraint(env).cases if has_rates and env.has_wrapper_attr("intervention_cases") else ()
            self.derives_cases = bool(has_rates and not self._cases)
            self._expert_can_avoid = expert_can_avoid(env)
            if env.has_wrapper_attr("tool_timeout"):  # The tool's own limit comes first, and the episode goes on.
                self._runner_options["timeout"] += env.get_wrapper_attr("tool_timeout") or self.config.worker_timeout
        # Of the probe's few tasks, one that fails is a large share.
        lenient: dict[str, Any] = (
            {"max_error_rate": max(self.config.max_env_error_rate, 0.9)} if self.config.max_env_error_rate else {}
        )
        probe = partial(random_groups, self._make_bare, **self._runner_options | lenient)
        self.descriptor, self.descriptors = find_descriptors(offered, probe, self.config.descriptor)

    def _read_evaluation_environment(self) -> None:
        make_env = partial(_for_evaluation, self._make_bare_eval)
        if self.config.workers:
            self._first_turn(make_env)
        with _opened(make_env) as env:
            # Its own descriptors may differ from the training's, as they do for a larger board.
            of_its_own = {name: one for name, one in own_descriptors(env).items() if hasattr(one, "labels")}
            self.eval_descriptors = self.descriptors | of_its_own
            self.categories = optional_attribute(env, "categories", ())
            self.sketch: Callable[[Episode], Any] | None = optional_attribute(env, "sketch")
            self.has_own_cases = env.has_wrapper_attr("intervention_cases")
            self.eval_split = Split.of(env, self.eval_kwargs.get("split"))
        limit = self.config.eval_tasks
        tasks: Sequence[Task] = self.eval_split.task_ids or [derive_seed("evaluation", index) for index in range(limit)]
        self.eval_tasks = evenly_spaced(tasks, limit)
        self.tasks_not_played = len(tasks) - len(self.eval_tasks)

    def _openings(self, make_env: EnvFactory, tasks: Sequence[Task]) -> set[str]:
        texts = set()
        with _opened(make_env) as env:
            for task in tasks:
                observation, info = env.reset(**reset_arguments(task, self.config.seed))
                texts |= {str(raw_observation(observation, info)), str(info.get("task", ""))}
        return texts

    def _hindered(self, request_rate: float, outage_rate: float) -> gymnasium.Env:
        bare = self._make_bare()
        if not (self.derives_cases or request_rate or outage_rate):
            return bare
        return SomeInterventions(bare, self._cases, request_rate, outage_rate, self.config.held_out_outages)

    def _first_turn(self, make_env: EnvFactory) -> tuple[Any, Info]:
        config = self.config
        options: dict[str, Any] = {"timeout": config.worker_timeout, "returns_errors": config.max_env_error_rate > 0}
        envs = VectorEnv(make_env, workers=min(config.workers, 1), threads=config.env_threads, **options)
        with closing(envs):
            for attempt in range(_TRIES_TO_START):  # It may be one task that always fails.
                start = envs.call("reset", {0: {"seed": attempt // 2}})[0]
                if not isinstance(start, Exception):
                    return start
        raise start


@contextmanager
def _opened(make_env: EnvFactory) -> Iterator[gymnasium.Env]:
    try:
        with make_env() as env:
            yield env
    except SystemExit as error:
        raise WorkerError(f"the environment called exit({error.code!r}) while it was opened.") from error


def _with_intervention(
    make_env: EnvFactory, name: str, cases: Sequence[InterventionCase] | None, options: dict[str, Any]
) -> gymnasium.Env:
    with closed_on_error(make_env()) as env:
        return _INTERVENTIONS[name](env, cases=cases, **options)


def _for_evaluation(make_env: EnvFactory) -> gymnasium.Env:
    try:
        return make_env()
    except InputError as error:
        raise InputError(f"for the evaluation (see eval_split and eval_env_kwargs): {error}") from error
