"""Success and diversity of played groups."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from math import comb
from statistics import fmean, median_low, stdev
from typing import Any

import numpy as np

from tjpo_gym.advantages import grpo
from tjpo_gym.attempts import BY_COMMAND
from tjpo_gym.contract.conventions import identity_of_task
from tjpo_gym.descriptors import Descriptor, describe_all
from tjpo_gym.diversity import Determinantal, Pairwise
from tjpo_gym.errors import InputError
from tjpo_gym.fallbacks import tool_metrics
from tjpo_gym.records import Episode, Group, Info
from tjpo_gym.routes import erase_loops, route_of
from tjpo_gym.strategies import Label, label_groups
from tjpo_gym.templates import Named

__all__ = ["summarize"]

SCORES = ("pairwise", "determinantal", "routes")

_BOOTSTRAP_SAMPLES = 2000


def summarize(
    groups: Sequence[Group],
    descriptors: Mapping[str, Descriptor],
    *,
    categories: Sequence[str] = (),
    labels: Sequence[Sequence[Label]] | None = None,
) -> dict[str, Any]:
    """Compute an evaluation's metrics: overall, and by the value of each of the `categories` in the first `info`.

    Strategies are told apart by the first descriptor, unless each episode's `labels` are given.
    """
    groups = [group for group in groups if group.episodes]
    name = next(iter(descriptors), "")
    labels = labels or label_groups(groups, descriptors.get(name), name)
    tasks = [_Task(group, own, descriptors) for group, own in zip(groups, labels, strict=True)]
    metrics = _metrics(tasks, descriptors)
    metrics["strategies"] = _strategies(tasks)
    metrics |= reward_metrics(groups) | tool_metrics(groups)
    for category in categories:
        parts = defaultdict(list)
        for task in tasks:
            info = task.group.episodes[0].initial_info
            if category not in info:
                raise InputError(
                    f"categories must be a list of keys of the first info, {list(info)}; got {categories!r}."
                )
            parts[info[category]].append(task)
        by_value = {str(value): _metrics(parts[value], descriptors) for value in sorted(parts)}
        metrics.setdefault("by_category", {})[category] = by_value
    metrics["descriptors"] = _mean_descriptors(tasks, descriptors)
    by_way: dict[str, list[_Task]] = defaultdict(list)
    for task in tasks:
        ways = [episode.initial_info.get("way") for episode in task.group.episodes]
        for way in dict.fromkeys(way for way in ways if way is not None):
            own = [one == way for one in ways]
            part = Group(task.group.task_id, list(compress(task.group.episodes, own)))
            by_way[str(way)].append(_Task(part, list(compress(task.labels, own)), descriptors))
    for way, played in by_way.items():
        usual = {"strategy": next((one["name"] for one in _strategies(played)), None)}
        means = {"descriptors": _mean_descriptors(played, descriptors)}
        metrics.setdefault("by_way", {})[way] = outcomes([task.group for task in played]) | usual | means
    return metrics


def _strategies(tasks: Sequence["_Task"]) -> list[dict[str, Any]]:
    """Describe each strategy by the episodes that took it, won or lost. The commonest comes first."""
    taken = defaultdict(list)
    for task in tasks:
        for episode, label in zip(task.group.episodes, task.labels, strict=True):
            taken[label.strategy].append((episode, label))
    played = sum(map(len, taken.values()))
    return [
        {
            "name": name,
            "share": len(own) / played,
            "success": fmean(episode.success or label.is_good for episode, label in own),
            "mean_length": fmean(len(episode.steps) for episode, _ in own),
            "mean_return": fmean(total_reward(episode) for episode, _ in own),
        }
        for name, own in sorted(taken.items(), key=lambda item: -len(item[1]))
        if name is not None
    ]


def _mean_descriptors(tasks: Sequence["_Task"], descriptors: Mapping[str, Descriptor]) -> dict[str, Any]:
    solved = [task for task in tasks if task.successes]
    successes = [episode for task in solved for episode in task.successes]
    return {
        name: {
            "labels": one.labels_for(successes) if isinstance(one, Named) else list(one.labels),
            "mean": np.mean([task.points[name].mean(axis=0) for task in solved], axis=0).tolist(),
        }
        for name, one in descriptors.items()
        if solved
    }


def largest_axes(way: Mapping[str, Any], descriptor: str, limit: int = 4) -> str:
    """Say what one entry of `by_way` does, by the largest axes of its mean descriptor."""
    found = way["descriptors"].get(descriptor, {"labels": (), "mean": ()})
    axes = sorted(zip(found["labels"], found["mean"], strict=True), key=lambda axis: -abs(axis[1]))
    return ", ".join(f"{label} {value:.2f}" for label, value in axes[:limit] if abs(value) >= 0.005)


class _Task:
    """One task's group, with the diversity of its successes."""

    def __init__(self, group: Group, labels: Sequence[Label], descriptors: Mapping[str, Descriptor]) -> None:
        self.group = group
        self.labels = labels
        self.successes = [episode for episode in group.episodes if episode.success]
        self.identity = identity_of_task(group.episodes[0])
        self.distinct_routes = len(set(map(route_of, self.successes)))
        routes = list(map(erase_loops, self.successes))
        unpadded = [
            replace(
                episode, steps=[step for step, wasted in zip(episode.steps, label.wasted, strict=True) if not wasted]
            )
            for episode, label in zip(group.episodes, labels, strict=True)
            if episode.success
        ]
        self.points = {name: describe_all(name, one, self.successes) for name, one in descriptors.items()}
        self.scores = {
            name: {
                "pairwise": Pairwise().score(self.points[name]),
                "determinantal": _relative_volume(self.points[name]),
                # Other descriptors would read the steps around a gap as if one followed the other.
                "routes": Pairwise().score(
                    describe_all(name, descriptor, unpadded if isinstance(descriptor, BY_COMMAND) else routes)
                ),
            }
            for name, descriptor in descriptors.items()
            if len(routes) >= 2
        }

    def pass_at(self, tries: int) -> float:
        """Return the chance that so many of the rollouts, drawn without replacement, include a success."""
        played = len(self.group.episodes)
        return 1 - comb(played - len(self.successes), tries) / comb(played, tries)

    def pass_hat(self, tries: int) -> float:
        """Return the chance that so many of the rollouts all succeed."""
        return comb(len(self.successes), tries) / comb(len(self.group.episodes), tries)


def _metrics(tasks: Sequence[_Task], descriptors: Iterable[str]) -> dict[str, Any]:
    groups = [task.group for task in tasks]
    solved = [task for task in tasks if len(task.successes) >= 2]
    rollouts = median_low(len(group.episodes) for group in groups)
    tries = sorted({rollouts, min(3, rollouts), *(2**power for power in range(rollouts.bit_length()))})
    with_enough = {count: [task for task in tasks if len(task.group.episodes) >= count] for count in tries}
    scores = {name: {kind: [task.scores[name][kind] for task in solved] for kind in SCORES} for name in descriptors}
    return {
        "tasks": len({task.identity for task in tasks}),
        "episodes": sum(len(group.episodes) for group in groups),
        **outcomes(groups),
        "success_ci": _bootstrap_interval(tasks, [[float(one.success) for one in group.episodes] for group in groups]),
        "pass_at_k": {str(count): fmean(task.pass_at(count) for task in with_enough[count]) for count in tries},
        "pass_hat_k": {str(count): fmean(task.pass_hat(count) for task in with_enough[count]) for count in tries},
        "distinct_strategies": fmean(len({label.won_by for label in task.labels} - {None}) for task in tasks),
        "wasted_steps": mean_or_none(sum(label.wasted) for task in tasks for label in task.labels if label.is_good),
        "diversity_tasks": len({task.identity for task in solved}),
        "distinct_routes": mean_or_none(task.distinct_routes for task in solved),
        "diversity": {name: {kind: mean_or_none(scores[name][kind]) for kind in SCORES} for name in scores},
        "pairwise_ci": {
            name: _bootstrap_interval(solved, [[score] for score in scores[name]["pairwise"]])
            for name in scores
            if solved
        },
    }


def outcomes(groups: Sequence[Group]) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group.episodes]
    return {
        "success": fmean(episode.success for episode in episodes),
        "mean_return": fmean(map(total_reward, episodes)),
        "mean_length": fmean(len(episode.steps) for episode in episodes),
        "invalid_rate": fmean(not step.valid for episode in episodes for step in episode.steps),
    }


def left_out(groups: Sequence[Group], group_size: int) -> dict[str, float]:
    """Give the shares of the episodes that are in no other metric: the failed ones, and those with no reward."""
    started = len(groups) * group_size
    unscored = sum(group.unscored for group in groups)
    ended = sum(len(group.episodes) for group in groups) + unscored
    return {"env_error_rate": 1 - ended / started, "unscored_rate": unscored / started}


def reward_metrics(groups: Sequence[Group]) -> dict[str, float | None]:
    """Give each reward function's mean and deviation under TRL's names, and the mean of what the functions logged."""
    last_infos: list[Info] = [episode.steps[-1].info for group in groups for episode in group.episodes]
    values: dict[str, list[float]] = defaultdict(list)
    logged: dict[str, list[float]] = defaultdict(list)
    for info in last_infos:
        for name, value in info.get("reward_by_function", {}).items():
            values[name] += [] if value is None else [value]
        for name, value in info.get("reward_metrics", {}).items():
            logged[name] += [value] if math.isfinite(value) else []
    found = {f"logged/{name}": mean_or_none(given) for name, given in logged.items()}
    if any("requests_answered" in info for info in last_infos):
        found["program_error_rate"] = fmean(bool(info.get("program_error")) for info in last_infos)
    for name, given in values.items():
        found[f"rewards/{name}/mean"] = mean_or_none(given)
        found[f"rewards/{name}/std"] = stdev(given) if len(given) > 1 else None
    return found


def total_reward(episode: Episode) -> float:
    return sum(step.reward for step in episode.steps)


def is_tied(group: Group) -> bool:
    """Say whether all episodes of a group got the same return, up to rounding."""
    return not any(map(np.any, grpo([[step.reward for step in episode.steps] for episode in group.episodes])))


def mean_or_none(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _relative_volume(points: np.ndarray) -> float:
    """Scale the determinantal score per episode, from 0 for equal episodes to about 1 for distant ones.

    Without the floor, two equal successes would outscore eight varied ones.
    """
    volume, floor = (np.exp(Determinantal().score(rows) / len(points)) for rows in (points, np.zeros_like(points)))
    return float((volume - floor) / (1 - floor))


def _bootstrap_interval(tasks: Sequence[_Task], values: Sequence[Sequence[float]]) -> list[float]:
    """Give a 95% interval for the mean of all values, of which each group has a list.

    Different tasks are resampled, since the episodes of one are not independent. Where all groups look like one task,
    its seeds may still hide something, so the groups are resampled. Of a single group, the values are.
    """
    by_task: dict[tuple[str, ...], list[float]] = defaultdict(list)
    for task, own in zip(tasks, values, strict=True):
        by_task[task.identity] += own
    units = list(by_task.values()) if len(by_task) > 1 else values
    if len(units) == 1:
        units = [[value] for value in units[0]]
    sums = np.array(list(map(sum, units)))
    counts = np.array(list(map(len, units)))
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(units), size=len(units)) for _ in range(_BOOTSTRAP_SAMPLES))
    means = [sums[drawn].sum() / counts[drawn].sum() for drawn in draws]
    return np.quantile(means, [0.025, 0.975]).tolist()


def evenly_spaced(tasks: Sequence[Any], limit: int) -> list[Any]:
    """Take at most so many tasks from all over a list, which may be sorted by the kind of task."""
    count = min(limit, len(tasks))
    return [tasks[index * len(tasks) // count] for index in range(count)]


def evenly_spaced_by_kind(kinds: Mapping[Any, str], limit: int) -> list[Any]:
    """Take so many tasks, with each kind in its share of them. Every kind is kept, even if that takes more."""
    by_kind = defaultdict(list)
    for task, kind in kinds.items():
        by_kind[kind].append(task)
    counts = dict.fromkeys(by_kind, 1)
    for _ in range(min(limit, len(kinds)) - len(counts)):
        furthest_behind = max(counts, key=lambda kind: len(by_kind[kind]) / (counts[kind] + 0.5))
        counts[furthest_behind] += 1
    chosen = {task for kind, tasks in by_kind.items() for task in evenly_spaced(tasks, counts[kind])}
    return [task for task in kinds if task in chosen]
