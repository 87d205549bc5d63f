"""Success and diversity of played groups."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from tjpo_gym.descriptors import Descriptor
from tjpo_gym.diversity import Determinantal, Pairwise
from tjpo_gym.records import Episode, Group
from tjpo_gym.routes import commands_of, erase_loops

_BOOTSTRAP_SAMPLES = 2000


def summarize(groups: Sequence[Group], descriptors: Mapping[str, Descriptor]) -> dict[str, Any]:
    """The figures of an evaluation. Diversity is taken within a task, among its successes."""
    solved = successes_by_task(groups)
    routes = [[erase_loops(episode) for episode in episodes] for episodes in solved]
    diversity = {}
    for name, descriptor in descriptors.items():
        points = [np.array([descriptor(episode) for episode in episodes]) for episodes in solved]
        diversity[name] = {
            "pairwise": mean_or_none(map(Pairwise().score, points)),
            "determinantal": mean_or_none(map(_relative_volume, points)),
            "routes": mean_or_none(Pairwise().score([descriptor(route) for route in task]) for task in routes),
        }
    return {
        "tasks": len(groups),
        "episodes": sum(len(group.episodes) for group in groups),
        **outcomes(groups),
        "success_ci": _bootstrap_interval([fmean(episode.success for episode in group.episodes) for group in groups]),
        "diversity_tasks": len(solved),
        "distinct_routes": mean_or_none(len(set(map(commands_of, task))) for task in routes),
        "diversity": diversity,
    }


def outcomes(groups: Sequence[Group]) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group.episodes]
    return {
        "success": fmean(episode.success for episode in episodes),
        "mean_return": fmean(sum(step.reward for step in episode.steps) for episode in episodes),
        "mean_length": fmean(len(episode.steps) for episode in episodes),
        "invalid_rate": fmean(not step.valid for episode in episodes for step in episode.steps),
    }


def successes_by_task(groups: Sequence[Group]) -> list[list[Episode]]:
    """The successful episodes of each task that has at least two, the fewest that can differ."""
    successes = ([episode for episode in group.episodes if episode.success] for group in groups)
    return [episodes for episodes in successes if len(episodes) >= 2]


def mean_or_none(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _relative_volume(points: np.ndarray) -> float:
    """The determinantal score for each episode, from 0 for equal ones to about 1 for distant ones.

    Without the floor, two equal successes would outscore eight varied ones.
    """
    volume, floor = (np.exp(Determinantal().score(rows) / len(points)) for rows in (points, np.zeros_like(points)))
    return float((volume - floor) / (1 - floor))


def _bootstrap_interval(task_means: Sequence[float]) -> list[float]:
    """A 95% interval for the mean. Tasks are resampled, not episodes, since those of one task are not independent."""
    rng, values = np.random.default_rng(0), np.array(task_means)
    means = [rng.choice(values, len(values)).mean() for _ in range(_BOOTSTRAP_SAMPLES)]
    return np.quantile(means, [0.025, 0.975]).tolist()
