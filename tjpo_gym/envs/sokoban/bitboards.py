"""Levels as bitboards, for searching: a set of cells is one integer, with a bit for each cell, row after row."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from tjpo_gym.envs.sokoban.rules import Cell, Level, Position, Room


class Bitboard(NamedTuple):
    """A move shifts a cell by 1 or by `stride` bits. Each row has a spare bit, so that no move wraps around."""

    stride: int
    floor: int
    targets: int
    player: int
    boxes: int

    @classmethod
    def of(cls, level: Level) -> "Bitboard":
        room, (player, boxes) = level
        stride = room.width + 1
        return cls(stride, *(_bits(cells, stride) for cells in (room.floor, room.targets, [player], boxes)))

    def cells(self, bits: int) -> frozenset[Cell]:
        return frozenset(divmod(bit.bit_length() - 1, self.stride) for bit in each_bit(bits))

    def position(self, player: int, boxes: int) -> Position:
        return Position(divmod(player.bit_length() - 1, self.stride), self.cells(boxes))

    def level(self, height: int) -> Level:
        room = Room(height, self.stride - 1, floor=self.cells(self.floor), targets=self.cells(self.targets))
        return Level(room, self.position(self.player, self.boxes))


def each_bit(bits: int) -> Iterator[int]:
    """Yield the cells of a set, in reading order."""
    while bits:
        lowest = bits & -bits
        yield lowest
        bits ^= lowest


@lru_cache(maxsize=1)  # The generator and then the solver ask for the same room.
def exits_of(floor: int, stride: int) -> dict[int, list[tuple[int, int, int]]]:
    """For each cell and each move onto the floor, in the order of MOVES: the cells ahead, beyond and behind."""
    around = 1 | 5 << stride - 1 | 1 << 2 * stride  # The neighbours of the cell at bit `stride`.
    return {cell: _exits(cell, floor & cell * around >> stride, stride) for cell in each_bit(floor)}


@lru_cache(maxsize=2**14)
def _exits(cell: int, neighbours: int, stride: int) -> list[tuple[int, int, int]]:
    up, down, left, right = cell >> stride, cell << stride, cell >> 1, cell << 1
    moves = (up, up >> stride, down), (down, down << stride, up), (left, left >> 1, right), (right, right << 1, left)
    return [move for move in moves if move[0] & neighbours]


def _bits(cells: Iterable[Cell], stride: int) -> int:
    return sum(1 << row * stride + column for row, column in cells)
