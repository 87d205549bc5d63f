"""Derives an intervention's cases from an agent's own wins, for an environment that has none written by hand."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import permutations
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from tjpo_gym.attempts import AttemptReader
from tjpo_gym.contract.conventions import is_hindered
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Episode, Group, InterventionCase
from tjpo_gym.replies import as_call
from tjpo_gym.strategies import Strategies
from tjpo_gym.templates import Commands, Tools, Verbs, verb_of

Needs = frozenset[str]  # The tools or commands that one win used, without its padding.
Template = Tools | Verbs | Commands  # Says what can be taken down.

_MAX_TAKEN_DOWN = 16  # In an evaluation.
_MAX_NAMES = 256
_MAX_WINS = 1024
_TASKS_OF_A_NAME = 16


def is_blocked(action: Any, case: InterventionCase) -> bool:
    return is_among(action, case.commands)


def is_among(action: Any, commands: frozenset[str]) -> bool:
    """Say whether an action is one of a case's commands, which may also name a whole tool or verb."""
    if call := as_call(action):
        return not commands.isdisjoint([call.name, call.command, action.strip()])
    return isinstance(action, str) and not commands.isdisjoint([action.strip(), f"{verb_of(action)} ..."])


def case_id(case: InterventionCase) -> str:
    return f"{case.task_id} without {case.blocked}"


def request_to_avoid(name: str) -> str:
    return f"Do not use {name}."


def derive_cases(played: Mapping[int | str, Group], template: Template) -> list[InterventionCase]:
    """Take down each of the commonest tools or commands, in each task where a win has used it."""
    used = [frozenset[str]().union(*wins) for wins in _needs_of_wins(list(played.values()), template)]
    commonest = Counter(name for names in used for name in sorted(names)).most_common(_MAX_TAKEN_DOWN)
    tasks = list(zip(played, used, strict=True))
    return [_case(task, name, template) for name, _ in commonest for task, names in tasks if name in names]


def blocked_metrics(
    groups: Sequence[Group], cases: Sequence[InterventionCase], before: Mapping[int | str, Group]
) -> dict[str, dict[str, Any]]:
    """Say of each blocked thing what the agent turned to. `before` has any rollouts with nothing down."""
    by_id = {case_id(case): case for case in cases}
    found = {}
    for name in dict.fromkeys(by_id[group.task_id].blocked for group in groups):
        own = [(by_id[group.task_id], group) for group in groups if by_id[group.task_id].blocked == name]
        down = [(case, episode) for case, group in own for episode in group.episodes]
        tasks = [(case, before.get(case.task_id if case.seed is None else case.seed)) for case, _ in own]
        up = [(case, episode) for case, group in tasks if group for episode in group.episodes]
        strategies = Counter(episode.strategy for _, episode in down if episode.strategy)
        found[name] = {
            "turned_to": max(strategies, key=strategies.__getitem__, default=None),
            "has_alternative": any(_wins_without(episode, case) for case, episode in [*down, *up]),
            "success_before": sum(episode.success for _, episode in up) / len(up) if up else None,
        }
    return found


@dataclass
class _Memory:
    # Each pair is a win's needs, and those among them that another win of its task did without.
    avoidable: list[tuple[list[str], list[str]]] = field(default_factory=list)
    tasks: dict[str, list[int]] = field(default_factory=dict)  # The latest seeds, by what can be down in them.


class KnownCases:
    """The cases that training has shown to be winnable. Under torchrun, each process sees every group.

    A tool is taken down only where a win that used it is of a kind that is known to have an alternative without it.
    """

    def __init__(self, template: Template, state: Mapping[str, Any]) -> None:
        self._template = template
        self._memory = TypeAdapter(_Memory).validate_python(state)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._memory)

    def learn(self, played: Mapping[int, Group]) -> None:
        plain = {seed: group for seed, group in played.items() if group.episodes and not is_hindered(group.episodes[0])}
        avoidable = {frozenset(needs): set(names) for needs, names in self._memory.avoidable}
        tasks = self._memory.tasks
        for seed, wins in zip(plain, _needs_of_wins(list(plain.values()), self._template), strict=True):
            for one, other in permutations(wins, 2):
                if not (one < other or other < one):  # A part of a win, such as a lucky guess, is no other strategy.
                    avoidable[one] = avoidable.pop(one, set()) | (one - other)
            for name in sorted({name for needs in wins for name in avoidable.get(needs, ())}):
                tasks[name] = [*tasks.pop(name, ()), seed][-_TASKS_OF_A_NAME:]
        self._memory.avoidable = [(sorted(needs), sorted(names)) for needs, names in avoidable.items()][-_MAX_WINS:]
        self._memory.tasks = dict(list(tasks.items())[-_MAX_NAMES:])

    def offers(self, tasks: Sequence[int]) -> dict[int | str, dict[str, Any]]:
        """Give each task the options of a reset with an earlier task's cases, for `SomeInterventions`."""
        names = sorted(self._memory.tasks)
        offers: dict[int | str, dict[str, Any]] = {}
        for task in tasks if names else ():
            rng = np.random.default_rng(derive_seed("case", task))
            name = names[rng.integers(len(names))]
            seeds = self._memory.tasks[name]
            seed = seeds[rng.integers(len(seeds))]
            others = [other for other in names if other != name and seed in self._memory.tasks[other]]
            offers[task] = {"cases": [_case(seed, one, self._template) for one in (name, *others)]}
        return offers


def _needs_of_wins(groups: Sequence[Group], template: Template) -> list[list[Needs]]:
    reader = AttemptReader(template)
    tasks = [list(map(reader.read, group.episodes)) for group in groups]
    strategies = Strategies(tasks, has_arguments=reader.has_arguments)
    found = []
    for attempts, labels in zip(tasks, strategies.labels, strict=True):
        wins = []
        for attempt, label in zip(attempts, labels, strict=True):
            useful = (events or () for events, wasted in zip(attempt.steps, label.wasted, strict=True) if not wasted)
            if label.is_good:
                wins.append(frozenset(name for events in useful for name in strategies.general(events)))
        found.append(list(dict.fromkeys(wins)))
    return found


def _case(task: int | str, name: str, template: Template) -> InterventionCase:
    return InterventionCase(
        task_id=task if isinstance(task, str) else f"seed {task}",
        seed=None if isinstance(task, str) else task,
        blocked=name,
        request=request_to_avoid(name.removesuffix(" ...")),
        commands=frozenset([f"{name} ..." if isinstance(template, Verbs) else name]),
        plan=(),
    )


def _wins_without(episode: Episode, case: InterventionCase) -> bool:
    results = (result for step in episode.steps for result in step.results)
    is_win = episode.success or bool(episode.strategy)
    return is_win and not any(result.valid and is_blocked(result.command, case) for result in results)
