"""The episodes that the coverage credit keeps for replay: wins of each strategy, and leads to others.

A lead is a step of a failure that is in no known strategy. Keeping it alive lets the policy try what comes after it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from tjpo_gym.attempts import Attempt
from tjpo_gym.cases import is_among
from tjpo_gym.chat.history import Chat
from tjpo_gym.contract.conventions import listed_actions
from tjpo_gym.hashing import fingerprint
from tjpo_gym.records import Episode, Group, Info, Step, decision_points
from tjpo_gym.strategies import Label, Strategies

Attempts = tuple[Attempt, ...]  # Those of one group.

MAX_STRATEGIES = 16
_MAX_LEADS = 16
_WINS_OF_EACH = 16
_LEADS_OF_EACH = 4
_MAX_CHARACTERS = 2**24  # Of all kept prompts.
_REPEATS_WORTH_A_WASTED_STEP = 4
_MAX_UNTRIED = 8  # Commands that are taught in one iteration.
_GIVEN_UP = 0.2  # A command is, if it is taken less than this times as often as by a random player.


class Decision(NamedTuple):
    """What the model read at one step, and what it said."""

    prompt: str
    is_chat: bool
    commands: tuple[str, ...]
    command: str
    reply: str  # Empty for a command that it has not given.
    task_index: int = -1  # That of a `Chat`.


class Kept(NamedTuple):
    """An episode in the archive. Its whole group is kept as attempts, since that shows what it is worth."""

    group: Attempts
    number: int
    way: int | None = None
    decisions: tuple[Decision | None, ...] = ()  # None for a step that was invalid or in a loop.


class Example(NamedTuple):
    """The steps of a kept episode that are worth imitating."""

    kept: Kept
    decisions: list[Decision]


class Replay(NamedTuple):
    """A step to imitate."""

    decision: Decision
    advantage: float
    ways: tuple[int | None, int] | None = None  # Any way under which it was played, and that under which it is taught.


class Archive:
    """`kept` is all that it remembers. `update` sorts that into `wins` by strategy, and `leads` by event."""

    def __init__(self, kept: Sequence[Kept] = ()) -> None:
        self.kept = list(kept)
        self.wins: dict[str, list[Example]] = {}
        self.leads: dict[str, list[Example]] = {}

    def update(
        self,
        played: Mapping[Attempts, Group],
        strategies: Strategies,
        labels: Mapping[Attempts, Sequence[Label]],
        *,
        min_return: float,
        with_leads: bool,
    ) -> None:
        """Add the episodes that were just played, judge the old ones anew, and keep the best of each kind."""
        new = [Kept(attempts, number) for attempts in played for number in range(len(attempts))]
        wins: dict[str, list[tuple[Kept, Sequence[bool]]]] = defaultdict(list)  # Each with the steps to leave out.
        leads: dict[str, list[tuple[Kept, Sequence[bool]]]] = defaultdict(list)
        for one in [*new, *self.kept]:
            attempt = one.group[one.number]
            label = labels[one.group][one.number]
            if label.won_by and attempt.total > min_return and not strategies.may_be_padded(attempt, label):
                wins[label.won_by].append((one, label.wasted))
            elif with_leads and not label.is_good:
                for event, last in _leads_in(attempt, strategies).items():
                    leads[event].append((one, [at > last for at in range(len(attempt.steps))]))

        self.wins = {name: [] for name in sorted(wins, key=lambda name: -len(wins[name]))[:MAX_STRATEGIES]}
        self.leads = {event: [] for event in sorted(leads, key=lambda event: len(leads[event]))[:_MAX_LEADS]}
        queues = [(examples, _best_first(wins[name])) for name, examples in self.wins.items()]
        queues += [(examples, leads[event][:_LEADS_OF_EACH]) for event, examples in self.leads.items()]
        whole: dict[int, Kept] = {}
        room = _MAX_CHARACTERS
        for rank in range(_WINS_OF_EACH):  # In turns, so that a full archive has some of each kind.
            for examples, queue in queues:
                for one, left_out in queue[rank : rank + 1]:
                    if id(one) not in whole:
                        kept = one if one.decisions else _recorded(one, played[one.group].episodes[one.number])
                        size = sum(len(decision.prompt) for decision in kept.decisions if decision)
                        if size > room:
                            continue
                        room -= size
                        whole[id(one)] = kept
                    pairs = zip(whole[id(one)].decisions, left_out, strict=True)
                    examples.append(Example(whole[id(one)], [step for step, out in pairs if step and not out]))
        self.kept = list(whole.values())
        self.wins = {name: examples for name, examples in self.wins.items() if examples}
        self.leads = {event: examples for event, examples in self.leads.items() if examples}


def draw(
    examples: Sequence[Example], count: int, advantage: float, rng: np.random.Generator, way: int | None = None
) -> Iterator[Replay]:
    """Draw so many episodes, with each of their routes equally likely, to be taught under a `way` or their own."""
    routes = [one.kept.group[one.kept.number].steps for one in examples]
    chances = np.array([1 / routes.count(route) for route in routes])
    for index in rng.choice(len(examples), size=count, p=chances / chances.sum()):
        kept, decisions = examples[index]
        ways = None if way is None else (kept.way, way)
        yield from (Replay(decision, advantage, ways) for decision in decisions)


def untried(groups: Sequence[Group], rng: np.random.Generator) -> Iterator[Replay]:
    """Teach a few admissible commands that the policy has all but given up, each at a step where it was offered."""
    offers: dict[str, list[tuple[str, tuple[str, ...]]]] = defaultdict(list)
    taken: Counter[str] = Counter()
    for episode in (episode for group in groups for episode in group.episodes):
        taken.update(step.command for step in episode.steps)
        for prompt, info in decision_points(episode):
            commands = listed_actions(info)
            for command in commands:
                offers[command].append((prompt, commands))
    due = {command: _GIVEN_UP * sum(1 / len(listed) for _, listed in where) for command, where in offers.items()}
    rare = [command for command in offers if taken[command] < due[command]]
    for index in rng.permutation(len(rare))[:_MAX_UNTRIED]:
        command = rare[index]
        prompt, commands = offers[command][rng.integers(len(offers[command]))]
        decision = _decision(prompt, commands, command)
        yield Replay(decision, 1 - taken[command] / due[command])


def spread(commands: Sequence[str], groups: Sequence[Group], advantage: float) -> Iterator[Replay]:
    """In each group, teach the first of a strategy's commands that was offered and never taken.

    Its wins alone would tie a strategy to the kind of task in which it was found.
    """
    for group in groups:
        taken = {step.command for episode in group.episodes for step in episode.steps}
        points = [point for episode in group.episodes for point in decision_points(episode)]
        offers = (
            _decision(prompt, listed_actions(info), command)
            for command in commands
            if command not in taken
            for prompt, info in points
            if command in listed_actions(info)
        )
        yield from (Replay(decision, advantage) for decision in islice(offers, 1))


def corrections(group: Group, advantage: float, rng: np.random.Generator) -> Iterator[Replay]:
    """At each misstep, teach a command by which another episode went on from the same state.

    A misstep is rejected, breaks a constraint, or gives up at an outage.
    """
    ways_on = _ways_on(group)
    for episode in group.episodes:
        tried = set()
        giving_up = episode.steps[-1] if _tries_nothing_else(episode) else None
        for state, (prompt, info), step in zip(
            _states_of(episode), decision_points(episode), episode.steps, strict=False
        ):
            tried.add(step.command)
            is_misstep = not step.valid or step.info.get("violated") or step is giving_up
            if not is_misstep or step is _first_refusal(episode):
                continue
            others = [one for one in ways_on[state].values() if one.command not in tried]
            if allowed := [one for one in others if not _is_blocked(one, info)]:
                chosen = allowed[rng.integers(len(allowed))]
                yield Replay(_decision(prompt, listed_actions(info), str(chosen.command), chosen.action), advantage)


def _ways_on(group: Group) -> dict[str, dict[str, Step]]:
    """Find the steps that are worth imitating, by the state before them and by their command: those of the wins.

    A policy that never turns from an outage has no wins under one. The tries that the outage refused then stand in.
    """
    ways_on: dict[str, dict[str, Step]] = defaultdict(dict)
    is_stuck = all(_tries_nothing_else(episode) for episode in group.episodes if _first_refusal(episode))
    for episode in group.episodes:
        for (before, after), step in zip(pairwise(_states_of(episode)), episode.steps, strict=True):
            leads_to_a_win = episode.success and step.valid and (after != before or step is episode.steps[-1])
            if leads_to_a_win or (is_stuck and step is _first_refusal(episode)):
                ways_on[before][str(step.command)] = step
    return ways_on


def _first_refusal(episode: Episode) -> Step | None:
    """Find the step that first met an outage. It is no mistake, since outages are unannounced."""
    if "forbidden_commands" in episode.initial_info:
        return None
    return next((step for step in episode.steps if "forbidden_commands" in step.info), None)


def _tries_nothing_else(episode: Episode) -> bool:
    """Say whether an episode met an outage, and lost by only repeating what was down, or by ending there."""
    if episode.success or not _first_refusal(episode):
        return False
    *since, last = (step for step in episode.steps if "forbidden_commands" in step.info)
    only_repeats = all(not step.valid and _is_blocked(step, step.info) for step in since)
    return only_repeats and (last.valid or _is_blocked(last, last.info))


def _is_blocked(step: Step, info: Info) -> bool:
    return any(is_among(result.command, info.get("forbidden_commands", frozenset())) for result in step.results)


def _states_of(episode: Episode) -> Iterator[str]:
    """Yield the state at the start and after each step: the environment's key, or else the valid commands so far.

    Equal observations would not do. A command may hold a fact that only its own episode has found out.
    """
    commands: list[str] = []
    yield fingerprint(episode.initial_info.get("state_key", commands))
    for step in episode.steps:
        commands += [str(step.command)] * step.valid
        yield fingerprint(step.info.get("state_key", commands))


def _decision(prompt: str, commands: tuple[str, ...], command: str, reply: str = "") -> Decision:
    is_chat = isinstance(prompt, Chat)
    return Decision(str(prompt), is_chat, commands, command, reply, getattr(prompt, "task_index", -1))


def _best_first(wins: Sequence[tuple[Kept, Sequence[bool]]]) -> list[tuple[Kept, Sequence[bool]]]:
    """Put clean wins first, and different ones. From one route alone, the model would learn its arguments by heart."""
    repeats: Counter[object] = Counter()
    ranks = []
    for one, wasted in wins:
        route = one.group[one.number].steps
        ranks.append(repeats[route] + _REPEATS_WORTH_A_WASTED_STEP * sum(wasted))
        repeats[route] += 1
    return [wins[index] for index in np.argsort(ranks, kind="stable")]


def _leads_in(attempt: Attempt, strategies: Strategies) -> dict[str, int]:
    """Find a failure's events that are in no strategy, and their steps. Its last step is none, since that lost it."""
    found = {event: at for at, events in enumerate(attempt.steps[:-1]) for event in strategies.general(events or ())}
    return {event: at for event, at in found.items() if event not in strategies.events}


def _recorded(one: Kept, episode: Episode) -> Kept:
    steps = zip(decision_points(episode), episode.steps, one.group[one.number].steps, strict=True)
    decisions = [
        _decision(prompt, listed_actions(info), str(step.command), step.action) if events is not None else None
        for (prompt, info), step, events in steps
    ]
    return one._replace(way=episode.initial_info.get("way"), decisions=tuple(decisions))
