"""The levels that an environment plays, with their ids: generated ones that pass a split and filters, or a file's."""

import logging
import os
import random
from collections.abc import Container
from dataclasses import astuple, dataclass
from functools import cache, lru_cache
from itertools import islice
from time import monotonic

import numpy as np

from tjpo_gym.envs.sokoban.bitboards import Bitboard
from tjpo_gym.envs.sokoban.drawing import board_id, level_from_id, xsb_rows
from tjpo_gym.envs.sokoban.generator import generate
from tjpo_gym.envs.sokoban.level_files import read_levels
from tjpo_gym.envs.sokoban.rules import Level
from tjpo_gym.envs.sokoban.solver import MAX_POSITIONS, search
from tjpo_gym.errors import InputError, require_choice, require_integer
from tjpo_gym.hashing import derive_seed
from tjpo_gym.user_cache import kept_list

_TEST_LEVELS = 512
_MIN_STEPS_FOR_A_FILE = 200  # People design small levels that take many moves.
MAX_SIDE = 30
# The search for one level gives up after this many tries, or sooner on large boards, where tries are slow.
MAX_TRIES = 10_000
MAX_GENERATOR_POSITIONS = 3_000_000
_ONE_TEST_LEVEL_IN = 5
_LIST_VERSION = 1  # Raise it when a seed comes to give other levels.
_SECONDS_BETWEEN_REPORTS = 30  # Levels that pass a narrow filter are rare, and a list of them can take minutes.


@dataclass(frozen=True, kw_only=True)
class LevelSource:
    height: int
    width: int
    boxes: int
    split: str
    min_solution_length: int
    max_solution_length: int | None
    min_solutions: int
    max_solutions: int | None

    def __post_init__(self) -> None:
        require_choice("split", self.split, ("train", "test"))
        for side in (self.height, self.width):
            require_integer("each side of the board size, walls included,", side, 3, MAX_SIDE)
        if max(self.height, self.width) < 5:
            raise InputError(
                f"a board of size {self.height} x {self.width} has no room to push a box; one side must be at least 5."
            )
        # Each box has a target under another cell, and the player starts on neither.
        max_boxes = ((self.height - 2) * (self.width - 2) - 1) // 2
        require_integer(f"boxes on a {self.height} x {self.width} board", self.boxes, 1, max_boxes)
        for name, low, high in (
            ("solution_length", self.min_solution_length, self.max_solution_length),
            ("solutions", self.min_solutions, self.max_solutions),
        ):
            require_integer(f"min_{name}", low, 1)
            if high is not None:
                require_integer(f"max_{name}", high, low)

    @property
    def has_filters(self) -> bool:
        filters = (self.min_solution_length, self.max_solution_length, self.min_solutions, self.max_solutions)
        return filters != (1, None, 1, None)

    def accepts(self, level: Level) -> bool:
        shape = (level.room.height, level.room.width, len(level.position.boxes))
        return (
            shape == (self.height, self.width, self.boxes)
            and split_of(level) == self.split
            and self.passes(Bitboard.of(level))
        )

    def passes(self, board: Bitboard) -> bool:
        if not self.has_filters:
            return True
        found = search(board)
        return (
            found is not None
            and self.min_solution_length <= found.length <= (self.max_solution_length or found.length)
            and self.min_solutions <= found.solutions <= (self.max_solutions or found.solutions)
        )


class GeneratedLevels:
    positions_at_reset = MAX_POSITIONS

    def __init__(self, source: LevelSource, count: int | None) -> None:
        self._source = source
        self._count = count or (_TEST_LEVELS if source.split == "test" else None)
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
        task_id = task_ids[rng.integers(len(task_ids))]
        return task_id, list_levels(self._source, self._count)[task_id]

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
        self._path = path
        self._levels = dict(islice(read_levels(path).items(), count))
        self.task_ids = tuple(self._levels)
        shapes = {(room.height, room.width, len(room.targets)) for room, _ in self._levels.values()}
        self.size = max(height for height, _, _ in shapes), max(width for _, width, _ in shapes)
        self.max_steps = max(_MIN_STEPS_FOR_A_FILE, *(_steps_for(shape[:2], shape[2]) for shape in shapes))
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


def split_of(level: Level) -> str:
    """Assign a level to a split by its content, because other seeds often give the same level.

    A level's rotations, mirror images and shifted copies all fall in its split.
    """
    rows, columns = zip(*level.room.floor, strict=True)
    view = [row[min(columns) : max(columns) + 1] for row in xsb_rows(level)[min(rows) : max(rows) + 1]]
    views = []
    for _ in range(4):
        view = ["".join(column) for column in zip(*reversed(view), strict=True)]
        views += [view, view[::-1]]
    return "test" if derive_seed(min(views)) % _ONE_TEST_LEVEL_IN == 0 else "train"


@lru_cache(maxsize=256)  # Every member of a group asks for the same level.
def draw_level(source: LevelSource, seed: int) -> Level:
    level = _search(source, random.Random(seed), known=())
    if level is None:
        raise _nothing_found(source)
    return level


@lru_cache(maxsize=8)
def list_levels(source: LevelSource, count: int) -> dict[str, Level]:
    """List the first `count` distinct levels of a fixed stream, by id, or fewer if the generator runs out."""
    ids = kept_list("sokoban", [_LIST_VERSION, astuple(source), count], lambda: list(_find_levels(source, count)))
    return {task_id: level for task_id in ids if (level := level_from_id(task_id))}


def _find_levels(source: LevelSource, count: int) -> dict[str, Level]:
    seeds = random.Random(0)
    reported = monotonic()
    levels: dict[str, Level] = {}
    while len(levels) < count and (level := _search(source, seeds, known=levels)):
        levels[board_id(level)] = level
        if monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            logging.getLogger(__name__).warning(f"Found {len(levels):,} of {count:,} {source.split} levels so far.")
            reported = monotonic()
    if not levels:
        raise _nothing_found(source)
    return levels


def _search(source: LevelSource, seeds: random.Random, known: Container[str]) -> Level | None:
    budget = MAX_GENERATOR_POSITIONS
    for _ in range(MAX_TRIES):
        board, searched = generate(source.height, source.width, source.boxes, seeds.getrandbits(32))
        level = board.level(source.height) if board and source.passes(board) else None
        if level and split_of(level) == source.split and board_id(level) not in known:
            return level
        budget -= searched
        if budget < 0:
            break
    return None


def _nothing_found(source: LevelSource) -> InputError:
    return InputError(
        f"found no {source.split} level of size {source.height} x {source.width} with boxes={source.boxes} that "
        "passes the filters; use a larger size, fewer boxes, or looser limits on the solutions."
    )
