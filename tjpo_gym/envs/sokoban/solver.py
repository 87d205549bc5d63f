"""A bounded breadth-first solver that finds all shortest solutions."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tjpo_gym.envs.sokoban.bitboards import Bitboard, exits_of
from tjpo_gym.envs.sokoban.rules import MOVES, Level, Position

MAX_POSITIONS = 200_000

_State = tuple[int, int]  # The player and the boxes.
_MOVE_BY = {step: move for move, step in MOVES.items()}


@dataclass(frozen=True)
class Solutions:
    """The shortest solutions of a level, in moves."""

    length: int
    count: int
    best_moves: dict[Position, list[str]]  # For every position on one of them, the moves that stay on one.


class Search(NamedTuple):
    length: int
    solutions: int
    goals: list[_State]
    arrivals: dict[_State, list[_State]]  # For each state, those before it on its shortest paths.


@lru_cache(maxsize=1024)
def solve(level: Level, max_positions: int = MAX_POSITIONS) -> Solutions | None:
    """Find the shortest solutions, or return None if there is none within `max_positions` searched positions."""
    board = Bitboard.of(level)
    found = search(board, max_positions)
    return Solutions(found.length, found.solutions, _trace_back(found, board)) if found else None


def search(board: Bitboard, max_positions: int = MAX_POSITIONS) -> Search | None:
    exits = exits_of(board.floor, board.stride)
    useful = _cells_that_reach_a_target(board)
    if board.boxes & ~useful:
        return None
    start = board.player, board.boxes
    arrivals: dict[_State, list[_State]] = {start: []}
    paths_to = {start: 1}  # The last layer of the search, with the number of shortest paths to each position.
    length = 0
    while paths_to:
        if goals := [state for state in paths_to if state[1] == board.targets]:
            return Search(length, sum(paths_to[goal] for goal in goals), goals, arrivals)
        layer: dict[_State, int] = {}
        for state, paths in paths_to.items():
            player, boxes = state
            for ahead, beyond, _ in exits[player]:
                if not ahead & boxes:
                    after = ahead, boxes
                elif beyond & useful & ~boxes:
                    after = ahead, boxes ^ ahead | beyond
                else:
                    continue
                if after not in arrivals:
                    layer[after] = paths
                    arrivals[after] = [state]
                elif after in layer:
                    layer[after] += paths
                    arrivals[after].append(state)
            if len(arrivals) > max_positions:
                return None
        paths_to = layer
        length += 1
    return None


def _trace_back(found: Search, board: Bitboard) -> dict[Position, list[str]]:
    best_moves: dict[Position, list[str]] = {}
    pending = list(found.goals)
    while pending:
        state = pending.pop()
        row, column = board.position(*state).player
        for earlier in found.arrivals[state]:
            before = board.position(*earlier)
            if before not in best_moves:
                pending.append(earlier)
            best_moves.setdefault(before, []).append(_MOVE_BY[row - before.player[0], column - before.player[1]])
    return best_moves


def _cells_that_reach_a_target(board: Bitboard) -> int:
    """Find the cells from which a lone box can still be pushed to a target. A box anywhere else loses the level."""
    floor = board.floor
    cells, known = board.targets, 0
    while cells != known:
        known = cells
        for shift in (1, board.stride):  # The box stands on the floor, and so does the player behind it.
            cells |= floor & (cells << shift & floor >> shift | cells >> shift & floor << shift)
    return cells
