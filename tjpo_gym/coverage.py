"""The coverage credit: it keeps every strategy that pays about the best, and replays those that have become rare.

A good episode earns a bonus in inverse proportion to its strategy's count in the group. That is the gradient of

    return + barrier * (the mean over strategies of log P(a good episode by that strategy))

under which equally good strategies get equal shares. While the run practises, every strategy counts in full. After
that, one that pays less keeps only the share that `max_drop` can pay for. docs/method.md has all the rules.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from tjpo_gym.archive import MAX_STRATEGIES, Archive, Attempts, Kept, Replay, corrections, draw, spread, untried
from tjpo_gym.attempts import Attempt, AttemptReader
from tjpo_gym.contract.conventions import is_hindered
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Episode, Group
from tjpo_gym.strategies import GOOD_WITHIN, Label, Strategies

# Shares of the run.
EXPLORATION = 0.4  # Until here, steps that are in no strategy are kept alive. From here, ways have their strategies.
PRACTICE = 0.6  # Until here, every strategy counts in full, however often it fails.
LAST_CHANCE = 0.75  # And until here one whose failures the policy could avoid.

_BARRIER_IN_PRACTICE = 2.0
_BARRIER = 1.0
WASTE = 0.75  # Each wasted step leaves this much of the bonus.
_MIN_WEIGHT = 0.3  # A strategy that counts for less is neither replayed nor given to a way.
_RARE = 0.5  # A strategy's wins are replayed if it lacks more than this much of its due share.
_RARE_LEAD = 0.08  # A lead is, in less than this share of the episodes.
_LEAD_ADVANTAGE = 0.5
_CORRECTION_ADVANTAGE = 1.0
_FAITHFUL = 0.9  # A way that takes its strategy less often is taught it again.
_FALLBACK = 0.5  # What a way's win by a spare strategy is worth.
_MASTERED = 0.9  # Until the best strategy pays this, no way loses one that can be learned.
_MAX_REPLAYED = 4  # Strategies in an iteration, and as many leads.
_EPISODES_FOR_A_REPLAY = 16  # Of a rare strategy. A lead gets a quarter as many replays.
_RECENT_GROUPS = 64  # From which strategies are found.
_GROUPS_FOR_A_SHARE = 16
_RECENT_EPISODES = 64  # Where there are no groups.


class Shaped(NamedTuple):
    """For each episode of a group: its rewards, bonuses and penalties by step, and its strategy if it is good."""

    rewards: list[np.ndarray]
    bonuses: list[np.ndarray]
    penalties: list[np.ndarray]
    strategies: list[str | None]


@dataclass
class _Memory:
    recent: list[Attempts] = field(default_factory=list)
    recent_ways: list[tuple[int | None, ...]] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    strategy_of_way: list[str | None] = field(default_factory=list)
    centres: list[list[float]] = field(default_factory=list)
    lowest: float = 0.0  # Of all returns so far.
    highest: float = 0.0


class Coverage:
    """Under torchrun, each process has its own, which sees every group and so makes the same choices.

    Args:
        reader: Reads an episode's route by the run's descriptor.
        max_drop: The share of the range of returns that may be given up for variety.
        penalty: What a wasted step costs, and the last step of a failure.
        ways: The number of ways, each of which is given one strategy.
    """

    def __init__(self, reader: AttemptReader, *, max_drop: float, penalty: float, ways: int = 0) -> None:
        self._reader = reader
        self._max_drop = max_drop
        self._penalty = penalty
        self._memory = _Memory(strategy_of_way=[None] * ways, centres=reader.centres)

    @property
    def strategy_of_way(self) -> tuple[str | None, ...]:
        return tuple(self._memory.strategy_of_way)

    def state_dict(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, list) else value for name, value in vars(self._memory).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._memory = TypeAdapter(_Memory).validate_python(state)
        self._reader.centres = self._memory.centres

    def shape(self, groups: Sequence[Group], progress: float) -> list[Shaped]:
        """Learn from newly played groups, and return their rewards. `progress` is the share of the run that is done."""
        if not groups:
            return []
        memory = self._memory
        new = [tuple(map(self._reader.read, group.episodes)) for group in groups]
        ways = [tuple(episode.initial_info.get("way") for episode in group.episodes) for group in groups]
        length = max(_RECENT_GROUPS, len(new))
        memory.recent = [*memory.recent, *new][-length:]
        memory.recent_ways = [*memory.recent_ways, *ways][-length:]
        totals = [attempt.total for attempts in new for attempt in attempts]
        memory.lowest = min(memory.lowest, *totals)
        memory.highest = max(memory.highest, *totals)
        self._scale = memory.highest - memory.lowest or 1.0
        self._progress = progress

        # The groups of the kept episodes are evidence too, or a strategy would be forgotten when it is needed most.
        recent = set(memory.recent)
        evidence = [*dict.fromkeys(one.group for one in memory.kept if one.group not in recent), *memory.recent]
        options: dict[str, Any] = {"has_arguments": self._reader.has_arguments, "is_learning": progress < PRACTICE}
        self._strategies = Strategies(evidence, scale=self._scale, **options)
        self._labels = dict(zip(evidence, self._strategies.labels, strict=True))
        self._carry_over = _carry_over([self._labels[attempts] for attempts in memory.recent])
        self._pays, self._weights = self._weigh(evidence)

        # The best of a poor group is no longer good once most groups do better.
        usual_best = median(max(one.total for one in attempts) for attempts in memory.recent[-_GROUPS_FOR_A_SHARE:])
        self._archive = Archive(memory.kept)
        self._archive.update(
            dict(zip(new, groups, strict=True)),
            self._strategies,
            self._labels,
            min_return=usual_best - GOOD_WITHIN * self._scale,
            with_leads=progress < EXPLORATION,
        )
        memory.kept = self._archive.kept
        if progress >= EXPLORATION:
            self._assign_ways()
        return [self._shaped(*one) for one in zip(groups, map(self._labels.__getitem__, new), ways, strict=True)]

    def replay(self, groups: Sequence[Group], seed: int) -> list[Replay]:
        """Choose the steps to imitate, beside an iteration's groups."""
        rng = np.random.default_rng(derive_seed("replay", seed))
        hindered = [group for group in groups if is_hindered(group.episodes[0])]
        replays = [replay for group in hindered for replay in corrections(group, _CORRECTION_ADVANTAGE, rng)]
        if not self._carry_over:  # Another level's solution says nothing of what is rare in this one.
            return replays
        count = sum(len(group.episodes) for group in groups) // _EPISODES_FOR_A_REPLAY
        groups = [group for group in groups if not is_hindered(group.episodes[0])]  # Or a blocked step would be taught.
        replays += untried(groups, rng) if self._progress < EXPLORATION else []
        for name, lacking, way in self._lacking_strategies():
            if way is not None or lacking > _RARE:
                replays += draw(self._archive.wins[name], max(count, 2), lacking, rng, way)
            if way is None and self._progress < PRACTICE:
                commands = tuple(decision.command for decision in self._archive.wins[name][0].decisions)
                # The last command, and one with a fact of its task, may be wrong in another.
                own = [one for one in commands[:-1] or commands if self._strategies.general((one,)) == (one,)]
                replays += spread(own, groups, lacking)
        for event, lacking in self._rare_leads(rng):
            replays += draw(self._archive.leads[event], max(count // 4, 2), _LEAD_ADVANTAGE * lacking, rng)
        return replays

    def _shaped(self, group: Group, labels: Sequence[Label], ways: Sequence[Any]) -> Shaped:
        barrier = _BARRIER_IN_PRACTICE if self._progress < PRACTICE else _BARRIER
        won = [label.won_by for label in labels]
        has_ways = self._memory.strategy_of_way and self._progress >= EXPLORATION
        worths = self._worths_by_way(won, ways) if has_ways else self._worths(won)
        shaped = Shaped([], [], [], won)
        for episode, label, worth in zip(group.episodes, labels, worths, strict=True):
            # Over 1 + barrier, a win is worth about 1, and so the penalty keeps its size beside it.
            shaped.rewards.append(np.array([step.env_reward for step in episode.steps]) / self._scale / (1 + barrier))
            bonuses = np.zeros(len(episode.steps))
            bonuses[-1] = barrier * worth * WASTE ** sum(label.wasted) / (1 + barrier)
            shaped.bonuses.append(bonuses)
            # Going round in a loop, or giving up, must be no cheaper than a rejected try.
            charged = np.array(label.wasted)
            charged[-1] |= label.pay == 0
            shaped.penalties.append(np.maximum(self._penalty * charged, [step.penalty for step in episode.steps]))
        return shaped

    def _worths(self, won: Sequence[str | None]) -> list[float]:
        return worths_of(won, self._weights)

    def _worths_by_way(self, won: Sequence[str | None], ways: Sequence[int]) -> list[float]:
        """Pay a way for its own strategy, or in a task where that never wins, for one that no way has.

        A way without a strategy is paid for any that no lower way has found.
        """
        owned = self._memory.strategy_of_way
        played = list(zip(won, ways, strict=True))
        worths = []
        for name, way in played:
            if not name or name == owned[way]:
                worths.append(float(bool(name)))
            elif owned[way]:
                is_fallback = name not in owned and (owned[way], way) not in played
                worths.append(is_fallback * _FALLBACK * self._weights[name])
            else:
                is_first = way == min(other for found, other in played if found == name)
                worths.append(is_first * self._weights[name])
        return worths

    def _weigh(self, evidence: Sequence[Attempts]) -> tuple[dict[str, float], dict[str, float]]:
        """Estimate what each strategy pays, and give it the weight 1, or after the practice less if it pays less."""
        paid = defaultdict(list)
        learnable = set()  # Those that both won and failed at one task, so the policy made the difference, not chance.
        for attempts, labels in zip(evidence, self._strategies.labels, strict=True):
            for label in labels:
                # A strategy that was forbidden or down has lost through no fault of its own.
                if label.strategy and (label.is_good or not attempts[0].is_hindered):
                    paid[label.strategy].append(label.pay)
            learnable |= {one.won_by for one in labels} & {one.strategy for one in labels if not one.is_good}
        pays = {name: (sum(values) + 0.5) / (len(values) + 1) for name, values in paid.items()}
        if self._progress < PRACTICE or not pays:
            return pays, dict.fromkeys(pays, 1.0)
        best = fmean(paid[max(pays, key=pays.__getitem__)])
        is_early = self._progress < LAST_CHANCE or bool(self._memory.strategy_of_way and best < _MASTERED)
        gaps = []
        for name, values in paid.items():
            error = stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0
            gaps.append(0.0 if name in learnable and is_early else best - fmean(values) - error)
        # Half of the drop is left for noise, and for tasks that are held out.
        return pays, dict(zip(paid, weights_within(gaps, self._max_drop / 2).tolist(), strict=True))

    def _sound(self) -> list[str]:
        return [name for name in self._archive.wins if self._weights[name] > _MIN_WEIGHT and self._carry_over]

    def _assign_ways(self) -> None:
        """Let each way keep its strategy while that is sound, and give a free way the best that no way has."""
        free = {_parts(name): name for name in sorted(self._sound(), key=lambda name: -self._pays[name])}
        held = [free.pop(_parts(name), None) if name else None for name in self._memory.strategy_of_way]
        for way, name in enumerate(self._memory.strategy_of_way):
            # A name gets shorter once a step turns out to be padding, or to belong to the task.
            shorter = [parts for parts in free if name and not held[way] and parts < _parts(name)]
            held[way] = free.pop(shorter[0]) if shorter else held[way]
        others = iter(free.values())
        self._memory.strategy_of_way = [name or next(others, None) for name in held]

    def _lacking_strategies(self) -> Iterator[tuple[str, float, int | None]]:
        """Yield each strategy that is below its share, the part that it lacks, and the way that is to take it."""
        memory = self._memory
        labels = [label for attempts in memory.recent[-_GROUPS_FOR_A_SHARE:] for label in self._labels[attempts]]
        if any(memory.strategy_of_way):
            ways = [way for of_group in memory.recent_ways[-_GROUPS_FOR_A_SHARE:] for way in of_group]
            for way, name in enumerate(memory.strategy_of_way):
                # A failure counts too. It is for RL to mend, and imitating a few kinds of wins would hold that up.
                tried = [label.strategy for label, played in zip(labels, ways, strict=True) if played == way]
                if name and tried and (share := tried.count(name) / len(tried)) < _FAITHFUL:
                    yield name, 1 - share, way
            return
        counts = Counter(label.won_by for label in labels)
        sound = sorted(self._sound(), key=counts.__getitem__)
        for name in sound[:_MAX_REPLAYED]:
            due = sum(counts[one] for one in sound) * self._weights[name] / sum(self._weights[one] for one in sound)
            if counts[name] < due:
                yield name, 1 - counts[name] / due, None

    def _rare_leads(self, rng: np.random.Generator) -> list[tuple[str, float]]:
        attempts = [attempt for of_group in self._memory.recent[-_GROUPS_FOR_A_SHARE:] for attempt in of_group]
        counts: Counter[str] = Counter()
        for attempt in attempts:
            counts.update({event for events in attempt.steps for event in self._strategies.general(events or ())})
        due = _RARE_LEAD * len(attempts)
        rare = [(event, 1 - counts[event] / due) for event in self._archive.leads if counts[event] < due]
        return [rare[index] for index in rng.permutation(len(rare))[:_MAX_REPLAYED]]


class RunningCoverage:
    """The bonus alone, for episodes that come one by one. The latest ones stand in for a group."""

    def __init__(self, reader: AttemptReader) -> None:
        self._reader = reader
        self._recent: deque[tuple[str, Attempt]] = deque(maxlen=_RECENT_EPISODES)  # Each with its task.
        self._lowest = 0.0
        self._highest = 0.0

    def bonus(self, episode: Episode) -> float:
        attempt = self._reader.read(episode)
        self._recent.append((episode.task_id, attempt))
        self._lowest = min(self._lowest, attempt.total)
        self._highest = max(self._highest, attempt.total)
        if not any(step.valid for step in episode.steps):
            return 0.0
        by_task = defaultdict(list)
        for task, one in self._recent:
            by_task[task].append(one)
        tasks = [by_task.pop(episode.task_id), *by_task.values()]
        scale = self._highest - self._lowest
        own, *others = Strategies(tasks, has_arguments=self._reader.has_arguments, scale=scale).labels
        won = [label.won_by for labels in [*others, own] for label in labels]
        return scale * worths_of(won)[-1] * WASTE ** sum(own[-1].wasted)


def worths_of(won: Sequence[str | None], weights: Mapping[str, float] | None = None) -> list[float]:
    """Give each good episode its strategy's due share over its share among `won`, which is 1 in an even mix."""
    counts = Counter(filter(None, won))
    weights = weights or dict.fromkeys(counts, 1.0)
    total = max(sum(weights[name] for name in counts), 1.0)
    return [weights[name] / total * counts.total() / counts[name] if name else 0.0 for name in won]


def weights_within(gaps: Sequence[float], drop: float) -> np.ndarray:
    """Weigh strategies that pay so much less than the best, as evenly as a mean gap of `drop` allows.

    >>> weights_within([0, 0.01, 0.3], drop=0.015).round(2).tolist()
    [1.0, 1.0, 0.07]
    """
    positive = np.maximum(gaps, 1e-9)
    for cap in np.geomspace(1, 1e-4, 81):
        weights = np.minimum(cap / positive, 1) ** 2
        if np.average(positive, weights=weights) <= drop:
            break
    return weights


def _parts(name: str) -> frozenset[str]:
    """A name lists the steps in the order of one episode, which may change from iteration to iteration."""
    return frozenset(name.split(", "))


def _carry_over(labels: Sequence[Sequence[Label]]) -> bool:
    """Say whether tasks have their strategies in common: whether a few of those make up most of what they find."""
    counts = Counter(name for of_group in labels for name in {label.won_by for label in of_group} if name)
    return 2 * sum(count for _, count in counts.most_common(MAX_STRATEGIES)) >= counts.total()
