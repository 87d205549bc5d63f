"""The levels that an environment plays, with their ids: generated ones, or a file's."""

import logging
import os
from functools import cache
from itertools import islice

import numpy as np

from tjpo_gym.envs.sokoban.drawing import board_id, level_from_id
from tjpo_gym.envs.sokoban.level_files import read_levels
from tjpo_gym.envs.sokoban.levels import LevelSource, draw_level, list_levels
from tjpo_gym.envs.sokoban.rules import Level
from tjpo_gym.envs.sokoban.solver import MAX_POSITIONS
from tjpo_gym.errors import InputError

_TEST_LEVELS = 512
_FEWEST_STEPS_FOR_A_FILE = 200  # People design small levels that take many moves.


class GeneratedLevels:
    positions_at_reset = MAX_POSITIONS

    def __init__(self, source: LevelSource, count: int | None) -> None:
        self._source, self._count = source, count or (_TEST_LEVELS if source.split == "test" else None)
        self.size = source.height, source.width
        self.max_steps = _steps_for(self.size, source.boxes)

    @property
    def task_ids(self) -> tuple[str, ...]:
        if self._count is None:
            raise AttributeError("the train split is endless and has no task_ids; pass num_levels to fix a list.")
        return tuple(list_levels(self._source, self._count))

    def draw(self, rng: np.random.Generator) -> tuple[str, Level]:
        if self._count is None:
            level = draw_level(self._source, int(rng.integers(2**63)))
            return board_id(level), level
        task_ids = self.task_ids
        return (task_id := task_ids[rng.integers(len(task_ids))]), list_levels(self._source, self._count)[task_id]

    def find(self, task_id: str) -> tuple[str, Level]:
        level = level_from_id(str(task_id))
        if level is None or not self._source.accepts(level):
            raise InputError(
                f"task_id {task_id!r} is not a {self._source.split} level with these settings; "
                'take one from task_ids or from info["task_id"].'
            )
        return task_id, level


class FileLevels:
    # Most published levels are beyond the solver, and a full search would cost each reset seconds.
    positions_at_reset = 10_000

    def __init__(self, path: str | os.PathLike[str], unused: LevelSource, count: int | None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"levels must be the name of one file; got {path!r}.")
        self._path, self._levels = path, dict(islice(read_levels(path).items(), count))
        self.task_ids = tuple(self._levels)
        shapes = {(room.height, room.width, len(room.targets)) for room, _ in self._levels.values()}
        self.size = max(height for height, _, _ in shapes), max(width for _, width, _ in shapes)
        self.max_steps = max(_FEWEST_STEPS_FOR_A_FILE, *(_steps_for(shape[:2], shape[2]) for shape in shapes))
        if unused.has_filters:
            _warn_once(f"The limits on solutions apply only to generated levels, so they leave out none of {path}.")

    def draw(self, rng: np.random.Generator) -> tuple[str, Level]:
        return self.find(self.task_ids[rng.integers(len(self.task_ids))])

    def find(self, task_id: str) -> tuple[str, Level]:
        if task_id not in self._levels:
            raise InputError(f"task_id {task_id!r} is not a level of {self._path}; take one from task_ids.")
        return task_id, self._levels[task_id]


def _steps_for(size: tuple[int, int], boxes: int) -> int:
    return 3 * (max(size) - 1) * boxes


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
