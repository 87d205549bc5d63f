"""Sokoban's descriptors. A move into a wall counts as a move."""

from collections.abc import Iterator
from functools import lru_cache

from tjpo_gym.descriptors import Frequencies
from tjpo_gym.envs.sokoban.rules import MOVES, read_move
from tjpo_gym.errors import InputError
from tjpo_gym.records import Episode

_PAIR_AXES = {pair: axis for axis, pair in enumerate((first, second) for first in MOVES for second in MOVES)}


class Direction(Frequencies):
    """How often each direction follows each other."""

    labels = tuple(f"{first}>{second}" for first, second in _PAIR_AXES)

    def events(self, episode: Episode, time: int) -> Iterator[int]:
        latest_first = (episode.steps[index] for index in reversed(range(time)))
        moves = (read_move(step.command) for step in latest_first if step.valid)
        second, first = next(moves, None), next(moves, None)
        if first and second:
            yield _PAIR_AXES[first, second]


class Spatial(Frequencies):
    """How often the player stands on each cell of a window that is centred on the start and covers any board."""

    def __init__(self, height: int, width: int) -> None:
        # Inside the walls, the player gets at most side - 3 cells away from the start.
        offsets = [(down, right) for down in range(3 - height, height - 2) for right in range(3 - width, width - 2)]
        self._axes = {offset: axis for axis, offset in enumerate(offsets)}
        self.labels = tuple(f"{down:+d},{right:+d}" for down, right in offsets)

    def events(self, episode: Episode, time: int) -> Iterator[int]:
        start = episode.initial_info["player"]
        row, column = episode.steps[time - 1].info["player"] if time else start
        offset = (row - start[0], column - start[1])
        if offset not in self._axes:
            raise InputError(f"the offset {offset} is outside this descriptor's window; use that of a larger board.")
        yield self._axes[offset]


spatial = lru_cache(maxsize=8)(Spatial)  # A large board's window has tens of thousands of axes.
