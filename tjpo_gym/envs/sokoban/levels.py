"""Which generated levels belong to a split and pass the filters."""

import random
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache

from tjpo_gym.envs.sokoban.drawing import board_id, xsb_rows
from tjpo_gym.envs.sokoban.generator import generate
from tjpo_gym.envs.sokoban.rules import Level
from tjpo_gym.envs.sokoban.solver import MAX_POSITIONS, solve
from tjpo_gym.errors import InputError, require_choice, require_integer
from tjpo_gym.hashing import derive_seed

MAX_SIDE = 30
# The search for one level gives up after this many tries, or sooner on large boards, where tries are slow.
MAX_TRIES = 10_000
MAX_GENERATOR_POSITIONS = 3_000_000
_ONE_TEST_LEVEL_IN = 5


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
        most_boxes = ((self.height - 2) * (self.width - 2) - 1) // 2
        require_integer(f"boxes on a {self.height} x {self.width} board", self.boxes, 1, most_boxes)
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
        return shape == (self.height, self.width, self.boxes) and split_of(level) == self.split and self._passes(level)

    def _passes(self, level: Level) -> bool:
        if not self.has_filters:
            return True
        found = solve(level, MAX_POSITIONS)
        return (
            found is not None
            and self.min_solution_length <= found.length <= (self.max_solution_length or found.length)
            and self.min_solutions <= found.count <= (self.max_solutions or found.count)
        )


def split_of(level: Level) -> str:
    """Decided by content, because other seeds often give the same level.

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
    """The first `count` distinct levels of a fixed stream, by id; fewer if the generator runs out of new ones."""
    seeds = random.Random(0)
    levels: dict[str, Level] = {}
    while len(levels) < count and (level := _search(source, seeds, known=levels)):
        levels[board_id(level)] = level
    if not levels:
        raise _nothing_found(source)
    return levels


def _search(source: LevelSource, seeds: random.Random, known: Container[str]) -> Level | None:
    budget = MAX_GENERATOR_POSITIONS
    for _ in range(MAX_TRIES):
        level, searched = generate(source.height, source.width, source.boxes, seeds.getrandbits(32))
        if level is not None and board_id(level) not in known and source.accepts(level):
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
