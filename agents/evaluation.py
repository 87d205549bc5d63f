"""Plays each evaluation task once for each rollout, and says what came of it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any

from gymnasium.wrappers import TimeLimit
from tqdm import tqdm

from tjpo_gym import metrics
from tjpo_gym.agents.agent import load_agent
from tjpo_gym.agents.config import PROMPTING, TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.model.devices import choose_device, memory_advice
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.run.monitor import count_cut
from tjpo_gym.agents.run.run import Evaluation
from tjpo_gym.agents.sampling.engine import Decoding
from tjpo_gym.cases import blocked_metrics, derive_cases
from tjpo_gym.contract.conventions import raw_observation
from tjpo_gym.errors import InputError
from tjpo_gym.hashing import fingerprint
from tjpo_gym.records import Group, Policy, Step
from tjpo_gym.rollout.players import Expert, ExpertActions, random_player
from tjpo_gym.store.sharing import shareable
from tjpo_gym.strategies import label_groups, with_labels, with_strategies

_SECONDS_ON_A_TERMINAL = 1.0
_SECONDS_IN_A_LOG = 20.0

SCRIPTED: dict[str, Policy] = {"expert": Expert(), "random": random_player}


class _Progress(tqdm):
    """Counts episodes, and steps too, since long episodes end together. Off a terminal, it prints a line at times."""

    def __init__(self, episodes: int, *, hidden: bool) -> None:
        self._steps = 0
        pause = _SECONDS_ON_A_TERMINAL if sys.stderr.isatty() else _SECONDS_IN_A_LOG
        options: dict[str, Any] = {"delay": pause, "mininterval": pause, "maxinterval": pause, "miniters": 0}
        super().__init__(total=episodes, desc="Evaluation", unit="episode", leave=False, disable=hidden, **options)

    def count(self, steps: int, ended: int) -> None:
        self._steps += steps
        self.set_postfix_str(f"{self._steps} steps", refresh=False)
        self.update(ended)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if sys.stderr.isatty():
            super().display(msg, pos)
        elif msg is None:
            print(f"Evaluation: {self.n} of {self.total} episodes, {self.postfix}", file=sys.stderr, flush=True)


def evaluate(player: Policy, config: TrainConfig, environments: Environments, parallel: DataParallel) -> Evaluation:
    """Play the evaluation's tasks, and return the metrics and the episodes."""
    return _summarized(_play(player, config, environments, parallel), config, environments)


def _play(player: Any, config: TrainConfig, environments: Environments, parallel: DataParallel) -> list[Group]:
    make_env = environments.for_evaluation
    if isinstance(player, Expert):
        make_env = partial(make_env, ExpertActions)
    episodes = len(environments.eval_tasks[:: parallel.size]) * config.eval_rollouts
    with (
        environments.runner(make_env, config.eval_rollouts) as runner,
        memory_advice("sampling"),
        _Progress(episodes, hidden=parallel.rank > 0) as progress,
    ):
        runner.on_steps = progress.count
        return parallel.all_groups(
            runner.collect(player, parallel.own_tasks(environments.eval_tasks), seed=config.seed)
        )


def _summarized(played: list[Group], config: TrainConfig, environments: Environments) -> Evaluation:
    groups = [group for group in played if group.episodes]
    if not groups:
        raise InputError(
            f"{config.scorer} gave None for all {len(played)} tasks of the evaluation; check what they read, "
            "or evaluate on more tasks."
        )
    name = environments.descriptor
    descriptors = environments.eval_descriptors
    labels = label_groups(groups, descriptors[name], name)
    summary = metrics.summarize(groups, descriptors, categories=environments.categories, labels=labels)
    summary |= count_cut(groups, config) | metrics.left_out(played, config.eval_rollouts)
    return summary, with_labels(groups, labels)


def evaluate_by_name(
    name: str,
    environments: Environments,
    *,
    endpoint: str | None = None,
    intervention: str | None = None,
    **outage: Any,
) -> Evaluation:
    """Evaluate a scripted player, a run, a checkpoint, a Hugging Face model, or a model at an `endpoint`."""
    config = environments.config
    parallel = DataParallel(choose_device(config))
    if intervention and environments.has_own_cases:  # Before a model loads, since it may have none.
        environments.use_intervention(intervention, None, **outage)
    elif intervention:
        environments.what_can_be_down()
    with _player(name, environments, endpoint) as player:
        if intervention:
            summary, groups = _evaluate_hindered(player, environments, parallel, intervention, outage)
        else:
            summary, groups = evaluate(player, config, environments, parallel)
    return summary | (dict(player.counts) if endpoint else {}), groups


def _evaluate_hindered(
    player: Policy, environments: Environments, parallel: DataParallel, intervention: str, outage: dict[str, Any]
) -> Evaluation:
    """Play an intervention's cases. An environment that has none is first played as it is, to derive them."""
    config = environments.config
    before: dict[int | str, Group] = {}
    if not environments.eval_cases:
        played = zip(environments.eval_tasks, _play(player, config, environments, parallel), strict=True)
        before = {task: group for task, group in played if group.episodes}
        descriptor = environments.eval_descriptors[environments.descriptor]
        before = dict(zip(before, with_strategies(list(before.values()), descriptor), strict=True))
        if not (cases := derive_cases(before, environments.what_can_be_down())):
            raise InputError("the agent has won no task with a tool or a command, so there is nothing to take down.")
        environments.use_intervention(intervention, cases, **outage)
    summary, groups = evaluate(player, config, environments, parallel)
    for blocked, figures in blocked_metrics(groups, environments.eval_cases, before).items():
        summary["by_category"]["blocked"][str(blocked)] |= figures
    if intervention == "constraint":
        summary["violation_rate"] = fmean(one.steps[-1].info["violated"] for group in groups for one in group.episodes)
    return summary, groups


@contextmanager
def _player(name: str, environments: Environments, endpoint: str | None) -> Iterator[Any]:
    config = environments.config
    if endpoint:
        from tjpo_gym.chat.client import Endpoint  # The client is slow to import.

        options: dict[str, Any] = {"system_prompt": config.system_prompt, "timeout": config.worker_timeout}
        options["concurrency"] = config.decode_batch_size
        with Endpoint(endpoint, _request_parameters(name, config), environments.reply_format, **options) as server:
            yield server
    elif name in SCRIPTED:
        yield SCRIPTED[name]
    else:
        policy = load_agent(name, config).policy
        environments.use_renderer(policy.renderer)
        yield policy.streaming_sampler()


def _request_parameters(model: str, config: TrainConfig) -> dict[str, Any]:
    """Send only what is set, since servers refuse what they do not know."""
    parameters = {"model": model, "max_tokens": config.max_reply_tokens, "temperature": config.eval_temperature}
    more: dict[str, Any] = {"presence_penalty": config.eval_presence_penalty} if config.eval_presence_penalty else {}
    if config.eval_repetition_penalty != 1:
        more["repetition_penalty"] = config.eval_repetition_penalty
    if config.chat_template_kwargs:
        more["chat_template_kwargs"] = config.chat_template_kwargs
    return parameters | {"extra_body": more}


def try_model(config: TrainConfig) -> tuple[str, list[Step]]:
    """Return the first prompt as the model reads it, and the first step of a few episodes. No tool is called."""
    environments = Environments(config, None, None)
    policy = load_agent(str(config.model), environments.config).policy
    first_prompt = environments.use_renderer(policy.renderer)
    sampler = policy.decoded_with(Decoding(config.temperature)).sampler()
    with environments.runner(lambda: TimeLimit(environments.for_warm_start(), 1), group_size=4) as runner:
        groups = runner.collect(sampler, range(4))
    return first_prompt, [episode.steps[0] for group in groups for episode in group.episodes]


def conditions(config: TrainConfig, environments: Environments, groups: list[Group]) -> dict[str, Any]:
    """Record where and how an evaluation was played, which says whether two can be compared."""
    firsts = (group.episodes[0] for group in groups)
    tasks = [
        (episode.task_id, str(raw_observation(episode.initial_observation, episode.initial_info))) for episode in firsts
    ]
    return {
        "env": config.env,
        "env_kwargs": shareable(environments.eval_kwargs),
        "split": environments.eval_split.name,
        "held_out": environments.held_out,
        "intervention": environments.intervention,
        "tasks_not_played": environments.tasks_not_played,
        "tasks_hash": fingerprint(tasks),
        "rollouts": config.eval_rollouts,
        "seed": config.seed,
        "replies": config.replies,
        "max_reply_tokens": config.max_reply_tokens,
        "prompting": {name: environments.config.stored()[name] for name in PROMPTING},
        "temperature": config.eval_temperature,
        "presence_penalty": config.eval_presence_penalty,
        "repetition_penalty": config.eval_repetition_penalty,
    }
