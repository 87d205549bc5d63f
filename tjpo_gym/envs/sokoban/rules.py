"""A Sokoban board and how a move changes it."""

from dataclasses import dataclass
from typing import NamedTuple

Cell = tuple[int, int]  # Row and column.

MOVES: dict[str, Cell] = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


class Position(NamedTuple):
    """Where the player and the boxes are."""

    player: Cell
    boxes: frozenset[Cell]


@dataclass(frozen=True)
class Room:
    """The part of a level that never changes. Every cell that is not floor is a wall."""

    height: int
    width: int
    floor: frozenset[Cell]
    targets: frozenset[Cell]

    def move(self, position: Position, move: str) -> Position:
        """Walk, or push one box. A blocked move changes nothing."""
        down, right = MOVES[move]
        (row, column), boxes = position
        ahead = (row + down, column + right)
        if ahead not in self.floor:
            return position
        if ahead not in boxes:
            return Position(ahead, boxes)
        beyond = (row + 2 * down, column + 2 * right)
        if beyond not in self.floor or beyond in boxes:
            return position
        return Position(ahead, boxes - {ahead} | {beyond})

    def is_solved(self, position: Position) -> bool:
        return position.boxes == self.targets


class Level(NamedTuple):
    room: Room
    position: Position


def read_move(command: str) -> str | None:
    """Return the move that a command names, whatever its case and surrounding space."""
    move = command.strip().lower()
    return move if move in MOVES else None
