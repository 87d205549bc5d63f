"""Chooses the tasks that the report shows, and groups their rollouts by route."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tjpo_gym.agents.environments import evenly_spaced
from tjpo_gym.agents.run.stored_evaluation import read_groups, read_groups_with_sketches
from tjpo_gym.records import Episode, Group
from tjpo_gym.routes import commands_of, erase_loops, variety

MOST_TASKS = 24


class Rollout(NamedTuple):
    episode: Episode
    wasted: int
    sketch: dict[str, Any]


class Route(NamedTuple):
    number: int | None  # The same in every run. None for the failures.
    rollouts: list[Rollout]


class Task(NamedTuple):
    title: str
    most_varied: bool
    routes: list[list[Route] | None]  # For each folder.


def tasks_to_show(folders: Sequence[Path]) -> list[Task]:
    """Half are the most varied, and half are evenly spaced, since those alone would flatter."""
    varieties = [{group.task_id: variety(group) for group in read_groups(folder)} for folder in folders]
    every = list(dict.fromkeys(task for found in varieties for task in found))
    ids = [task for task in every if all(task in found for found in varieties)] or every
    ranked = sorted(ids, key=lambda task: max(found.get(task, (0, 0)) for found in varieties), reverse=True)
    varied = ranked[: MOST_TASKS // 2]
    chosen = varied + evenly_spaced([task for task in ids if task not in varied], MOST_TASKS // 2)

    played = [
        {group.task_id: (group, s) for group, s in read_groups_with_sketches(folder) if group.task_id in chosen}
        for folder in folders
    ]
    tasks = []
    for task in chosen:
        numbers: dict[tuple[str, ...], int] = {}
        routes = [_routes(*groups[task], numbers) if task in groups else None for groups in played]
        tasks.append(Task(task, task in varied, routes))
    return tasks


def _routes(group: Group, sketches: Sequence[Any], numbers: dict[tuple[str, ...], int]) -> list[Route]:
    by_route = defaultdict(list)
    for episode, sketch in zip(group.episodes, sketches, strict=True):
        route = commands_of(erase_loops(episode))
        number = numbers.setdefault(route, len(numbers) + 1) if episode.success else None
        by_route[number].append(Rollout(episode, len(episode.steps) - len(route), _drawable(sketch or {})))
    return [Route(number, by_route[number]) for number in sorted(by_route, key=lambda number: (not number, number))]


def _drawable(sketch: dict[str, Any]) -> dict[str, Any]:
    """Adds a path's points. Each return to a cell is moved a little, so that going back and forth shows."""
    visits: dict[tuple[float, float], int] = defaultdict(int)
    points = []
    for row, column in sketch.get("path", ()):
        shift = (0, 0.16, -0.16, 0.3, -0.3)[visits[row, column] % 5]
        visits[row, column] += 1
        points.append((round(column + 0.5 + shift, 2), round(row + 0.5 + shift, 2)))
    return sketch | {"points": points}
