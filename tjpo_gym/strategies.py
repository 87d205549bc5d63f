"""Strategies: what a descriptor counts along a good episode's route, with the padding taken off.

The credit, the metrics, `solve` and the report all use this one definition. `Strategies` tells from the attempts at
some tasks, which `attempts.py` reads from episodes, which strategies there are.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from tjpo_gym.attempts import Attempt, AttemptReader, Events
from tjpo_gym.descriptors import Descriptor
from tjpo_gym.records import Episode, Group
from tjpo_gym.replies import as_call
from tjpo_gym.routes import commands_of
from tjpo_gym.templates import Commands, Tools, verb_of

Bag = frozenset[tuple[str, int]]  # Events without their order: the nth of each name.

NOTHING_COUNTED = "nothing counted"  # The name of a strategy with no events.
GOOD_WITHIN = 0.1  # Of the range of a task's returns, below its best.
_AS_WELL = 0.05  # A short route that pays more than this below a longer one wins by luck, and is not its core.
_RELIABLE = 0.8  # While the policy learns, a route must pay this much to be a core.


class Label(NamedTuple):
    """What an attempt amounts to. A failure has the strategy that it was nearest to, if there is one."""

    strategy: str | None
    is_good: bool
    pay: float  # 1 for the best return of the task, less by the share of the range below that, and 0 for a failure.
    wasted: tuple[bool, ...]  # For each step: whether it was invalid, in a loop or padding.

    @property
    def won_by(self) -> str | None:
        return self.strategy if self.is_good else None


class Strategies:
    """Finds the strategies in the attempts at some tasks. `labels[task][attempt]` says what each one amounts to.

    Args:
        tasks: For each task, the attempts at it.
        has_arguments: Whether events are commands, whose arguments may only repeat the task's own facts.
        scale: The range of all returns, by which costs are judged. By default that of these attempts, and 0.
        is_learning: Whether a route may yet come to pay, so that only a reliable one can show another's padding.
    """

    def __init__(
        self,
        tasks: Sequence[Sequence[Attempt]],
        *,
        has_arguments: bool = False,
        scale: float | None = None,
        is_learning: bool = False,
    ) -> None:
        totals = [0.0, *(attempt.total for task in tasks for attempt in task)]
        self._scale = scale or max(totals) - min(totals) or 1.0
        self._is_learning = is_learning
        # Where nothing ever counts as a success, as with costs alone, the return is all that there is to go by.
        verdicts = {attempt.success for task in tasks for attempt in task}
        self._goes_by_return = None in verdicts and True not in verdicts
        pays = [self._pays(task) for task in tasks]
        exact = [[_route(attempt.steps) for attempt in task] for task in tasks]
        good = [[pay > 1 - GOOD_WITHIN + 1e-6 for pay in of_task] for of_task in pays]
        self._slots = _slots(list(map(_chosen, exact, good))) if has_arguments else frozenset[str]()

        routes = [[self.general(route) for route in of_task] for of_task in exact]
        played = Counter(route for of_task in routes for route in of_task)
        self._order = {_bag(route): route for route, _ in reversed(played.most_common())}  # The commonest of each.
        bags = [list(map(_bag, of_task)) for of_task in routes]
        self._pays_by_route: dict[Bag, list[float]] = defaultdict(list)
        for of_task, paid in zip(bags, pays, strict=True):
            for bag, pay in zip(of_task, paid, strict=True):
                self._pays_by_route[bag].append(pay)
        # These are low for a route that was seldom played, so that a few lucky guesses do not show it to be reliable.
        self._rates = {bag: sum(paid) / (len(paid) + 0.5) for bag, paid in self._pays_by_route.items()}

        winners = [sorted(_chosen(*pair), key=self._shortest_first) for pair in zip(bags, good, strict=True)]
        self._winners = sorted({bag for of_task in winners for bag in of_task}, key=self._shortest_first)
        self._pads = cache(self._is_padded_form)
        portable = self._portable(winners)
        cores = [{bag: self._core(bag, [*of_task, *portable]) for bag in of_task} for of_task in winners]
        shared = _of_the_task([set(of_task.values()) for of_task in cores])
        self._keys = {core: core - shared or core for of_task in cores for core in of_task.values()}
        self._names: dict[Bag, str] = {}
        for core in sorted(self._keys, key=self._shortest_first):
            self._names.setdefault(self._keys[core], _name(self._order[core], self._keys[core]))
        self._owners: dict[str, list[str]] = defaultdict(list)  # The strategies that have each event.
        for key, name in self._names.items():
            for event in sorted({event for event, _ in key}):
                self._owners[event].append(name)
        self._name_of = {bag: self._names[self._keys[core]] for of_task in cores for bag, core in of_task.items()}
        self.events = {event for core in self._keys for event, _ in core}
        self.labels = [
            list(map(partial(self._label, cores[task]), attempts, bags[task], good[task], pays[task]))
            for task, attempts in enumerate(tasks)
        ]

    def general(self, events: Events) -> Events:
        """Leave out the arguments that only repeat a task's facts."""
        return _without_arguments(events, self._slots) if self._slots else events

    def may_be_padded(self, attempt: Attempt, label: Label) -> bool:
        """Say whether a shorter route, which has won only in other tasks, is a part of what the attempt did."""
        useful = [events for events, wasted in zip(attempt.steps, label.wasted, strict=True) if not wasted]
        bag = _bag(self.general(_route(tuple(useful))))
        return bag in self._rates and any(short < bag and self._pads(bag, short) for short in self._winners)

    def _pays(self, task: Sequence[Attempt]) -> list[float]:
        counts = [bool(one.success) or self._goes_by_return for one in task]
        best = max((one.total for one, counted in zip(task, counts, strict=True) if counted), default=0.0)
        scale = best - min(0.0, *(one.total for one in task)) if best > 0 else self._scale
        return [1 - (best - one.total) / scale if counted else 0.0 for one, counted in zip(task, counts, strict=True)]

    def _shortest_first(self, bag: Bag) -> tuple[int, float, Events]:
        return len(bag), -self._rates[bag], self._order[bag]

    def _is_padded_form(self, long: Bag, short: Bag) -> bool:
        if self._is_learning and self._rates[short] < _RELIABLE:
            return False
        long_paid = self._pays_by_route[long]
        short_paid = self._pays_by_route[short]
        mean = max(fmean(long_paid), 0.0)
        error = (mean * (1 - mean) * (1 / len(long_paid) + 1 / len(short_paid))) ** 0.5
        # It takes about ten wins to overturn a usual route. One that leaves out only some of the extra steps counts.
        plays = sum(len(self._pays_by_route[bag]) for bag in self._winners if short <= bag < long)
        return fmean(short_paid) * plays / (plays + 0.5) >= self._rates[long] - _AS_WELL - error

    def _core(self, bag: Bag, known: Sequence[Bag]) -> Bag:
        return min(
            (short for short in known if short < bag and self._pads(bag, short)), key=self._shortest_first, default=bag
        )

    def _portable(self, winners: Sequence[Sequence[Bag]]) -> list[Bag]:
        """Find the routes that are the core of their longer forms also in tasks where they were not played.

        A chain of tools carries over between tasks. One level's short path is no core of another level's long one, and
        that shows when an episode there takes the short path and goes on.
        """
        tasks_of: dict[Bag, set[int]] = defaultdict(set)
        for task, bags in enumerate(winners):
            for bag in bags:
                tasks_of[bag].add(task)
        portable = []
        for short in dict.fromkeys(a for bags in winners for a, b in combinations(bags, 2) if a < b):
            longer = {task for bag, tasks in tasks_of.items() if short < bag for task in tasks}
            wins_beside_them = 2 * len(longer & tasks_of[short]) > len(longer)
            if wins_beside_them or not any(
                short < bag and _bag(route[: len(short)]) == short for bag, route in self._order.items()
            ):
                portable.append(short)
        return portable

    def _label(self, cores: dict[Bag, Bag], attempt: Attempt, bag: Bag, is_good: bool, pay: float) -> Label:
        if not is_good:
            return Label(
                self._name_of.get(bag) or self._nearest(attempt, bag),
                False,
                pay,
                tuple(events is None for events in attempt.steps),
            )
        core = cores[bag]
        if core == bag:
            return Label(self._names[self._keys[core]], True, pay, tuple(events is None for events in attempt.steps))
        needed = Counter(event for event, _ in core)
        wasted = []
        for events in reversed(attempt.steps):  # Of a repeated event, the last is the one that counts.
            own = self.general(events or ())
            wasted.append(events is None or (bool(own) and not any(needed[event] > 0 for event in own)))
            needed.subtract(own)
        return Label(self._names[self._keys[core]], True, pay, tuple(reversed(wasted)))

    def _nearest(self, attempt: Attempt, bag: Bag) -> str | None:
        """Find the strategy that a failure tried: an event speaks for each of those that have it, in equal parts."""
        if attempt.success is False and not attempt.tried:
            # A walk on a board meets the events of every strategy, so it must have stopped on the way of just one.
            begun = {self._names[key] for core, key in self._keys.items() if bag and bag < core}
            return begun.pop() if len(begun) == 1 else None
        events = self.general(attempt.tried or _route(attempt.steps))
        votes: dict[str, float] = defaultdict(float)
        for event in dict.fromkeys(events):
            for name in self._owners.get(event, ()):
                votes[name] += 1 / len(self._owners[event])
        most = max(votes.values(), default=0.0)
        first = [name for name, vote in votes.items() if vote > most - 1e-9]
        return first[0] if len(first) == 1 else None


def label_groups(groups: Sequence[Group], descriptor: Descriptor | None = None, name: str = "") -> list[list[Label]]:
    """Label each episode by the evidence of these groups alone. The default descriptor is tools, or else commands."""
    if descriptor is None:
        results = (
            result for group in groups for one in group.episodes for step in one.steps for result in step.results
        )
        descriptor = Tools() if any(as_call(result.command) for result in results) else Commands()
    reader = AttemptReader(descriptor, name)
    attempts = [list(map(reader.read, group.episodes)) for group in groups]
    return Strategies(attempts, has_arguments=reader.has_arguments).labels


def with_strategies(groups: Sequence[Group], descriptor: Descriptor | None = None, name: str = "") -> list[Group]:
    return with_labels(groups, label_groups(groups, descriptor, name))


def with_labels(groups: Sequence[Group], labels: Sequence[Sequence[Label]]) -> list[Group]:
    """Give each good episode its `strategy` and its `wasted_steps`."""

    def labelled(episode: Episode, label: Label) -> Episode:
        return replace(episode, strategy=label.won_by, wasted_steps=sum(label.wasted) * label.is_good)

    pairs = zip(groups, labels, strict=True)
    return [replace(group, episodes=tuple(map(labelled, group.episodes, own))) for group, own in pairs]


def variety(group: Group) -> tuple[int, int]:
    """Count the strategies of a labelled group, and its good episodes' different lists of commands."""
    good = [episode for episode in group.episodes if episode.strategy]
    return len({episode.strategy for episode in good}), len(set(map(commands_of, good)))


def _chosen(routes: Iterable[Any], good: Iterable[bool]) -> set[Any]:
    return {route for route, is_good in zip(routes, good, strict=True) if is_good}


@lru_cache(maxsize=2**13)
def _route(steps: tuple[Events | None, ...]) -> Events:
    return tuple(event for events in steps for event in events or ())


@lru_cache(maxsize=2**13)
def _bag(events: Events) -> Bag:
    return frozenset((event, nth) for event, times in Counter(events).items() for nth in range(times))


@lru_cache(maxsize=2**13)
def _arguments(route: Events) -> dict[str, frozenset[str]]:
    """Return the commands of a route by their verb."""
    verbs = list(map(verb_of, route))
    return {verb: frozenset(one for one, own in zip(route, verbs, strict=True) if own == verb) for verb in verbs}


@lru_cache(maxsize=2**13)
def _without_arguments(events: Events, slots: frozenset[str]) -> Events:
    return tuple(f"{verb_of(event)} ..." if verb_of(event) in slots else event for event in events)


def _slots(good_routes: Sequence[set[Events]]) -> frozenset[str]:
    """Find the verbs whose arguments vary from task to task, and never between two good routes of one task."""
    forms: dict[str, set[frozenset[str]]] = defaultdict(set)
    choices = set()
    for routes in good_routes:
        of_task: dict[str, set[frozenset[str]]] = defaultdict(set)
        for route in routes:
            for verb, commands in _arguments(route).items():
                of_task[verb].add(commands)
        for verb, seen in of_task.items():
            forms[verb] |= seen
            if len(seen) > 1:
                choices.add(verb)
    return frozenset(verb for verb, seen in forms.items() if len(seen) > 1 and verb not in choices)


def _of_the_task(cores: Sequence[set[Bag]]) -> Bag:
    """Find the events that some tasks need whatever the strategy, and others not at all, as a refund or a booking."""
    common: set[tuple[str, int]] = set()
    choices: set[tuple[str, int]] = set()
    for of_task in cores:
        if len(of_task) > 1:
            shared = frozenset.intersection(*of_task)
            common |= shared
            choices |= frozenset.union(*of_task) - shared
    every = [core for of_task in cores for core in of_task]
    return frozenset(event for event in common - choices if not all(event in core for core in every))


def _name(route: Events, key: Bag) -> str:
    counts = Counter(event for event, _ in key)
    parts = [
        event if counts[event] == 1 else f"{event} x{counts[event]}" for event in dict.fromkeys(route) if counts[event]
    ]
    return ", ".join(parts) or NOTHING_COUNTED
