"""The levels of gym-sokoban's generator, from a seed alone.

A random walk carves the room, and the player and the targets are placed at random. A search then pulls the boxes off
their targets. The draws and the search are in gym-sokoban's order, so a seed gives the level of its `generate_room`.
"""

import random
import threading
from dataclasses import dataclass
from functools import cache

import numpy as np

from tjpo_gym.envs.sokoban.bitboards import Bitboard, each_bit, exits_of

_STEP_OF_A_HEADING = ((1, 0), (0, 1), (-1, 0), (0, -1))
_HEADINGS = tuple(range(len(_STEP_OF_A_HEADING)))
# What a step of the walk clears beside its own cell.
_BRUSHES = (
    ((0, -1), (0, 1)),
    ((-1, 0), (1, 0)),
    ((0, -1), (1, 0)),
    ((0, -1), (1, -1), (1, 0)),
    ((0, 1), (1, 0)),
)
_CHANCE_TO_TURN = 0.35
_STEPS_FOR_A_SIDE = 1.7
_MAX_DEPTH = 299
_MAX_POSITIONS = 300_000
_PLACING = np.random.RandomState()  # Seeding one takes far less time than making one.
_LOCK = threading.Lock()


@dataclass(slots=True)
class _Layout:
    """Where the boxes are. One that has never moved differs from one that is back on a target."""

    occupied: int
    unmoved: int
    closed: int  # The boxes, and the cells on which the search has had the player.


def generate(height: int, width: int, boxes: int, seed: int) -> tuple[Bitboard | None, int]:
    """Try once. Return a level, or None if the drawn room has none, and the number of positions searched."""
    floor = _carve(height, width, random.Random(seed))
    free = list(exits_of(floor, width + 1))
    if len(free) <= boxes + 1:
        return None, 0
    with _LOCK:
        _PLACING.seed(seed)
        player, *targets = (free.pop(_PLACING.randint(len(free))) for _ in range(1 + boxes))
    return _pull_boxes_away(Bitboard(width + 1, floor, sum(targets), player, sum(targets)))


def _carve(height: int, width: int, rng: random.Random) -> int:
    heading = rng.choice(_HEADINGS)
    cell = rng.randint(1, height - 1), rng.randint(1, width - 1)
    steps = _steps_of_a_walk(height, width)
    floor = 0
    # `rng.choice` makes these same draws from 4 or 5 options, in three times as long.
    for _ in range(int(_STEPS_FOR_A_SIDE * (height + width))):
        if rng.random() < _CHANCE_TO_TURN:
            while (heading := rng.getrandbits(3)) >= len(_HEADINGS):
                pass
        while (brush := rng.getrandbits(3)) >= len(_BRUSHES):
            pass
        cell, cleared = steps[cell][heading]
        floor |= cleared[brush]
    return floor


@cache
def _steps_of_a_walk(height: int, width: int) -> dict[tuple[int, int], list[tuple[tuple[int, int], list[int]]]]:
    """For each cell and heading: the next cell, which is inside the outer wall, and what each brush clears there."""

    def step(row: int, column: int) -> tuple[tuple[int, int], list[int]]:
        row = min(max(row, 1), height - 2)
        column = min(max(column, 1), width - 2)
        brushed = ([(row + down, column + right) for down, right in ((0, 0), *brush)] for brush in _BRUSHES)
        inside = ([(y, x) for y, x in cells if 0 < y < height - 1 and 0 < x < width - 1] for cells in brushed)
        return (row, column), [sum(1 << y * (width + 1) + x for y, x in cells) for cells in inside]

    return {
        (y, x): [step(y + down, x + right) for down, right in _STEP_OF_A_HEADING] for y, x in np.ndindex(height, width)
    }


def _pull_boxes_away(solved: Bitboard) -> tuple[Bitboard | None, int]:
    """Play backwards, depth first, to the position that leaves all targets bare and scores highest.

    The score is the boxes' distance from their targets, times the pulls that it took to get there.
    """
    stride, floor, targets, *_ = solved
    exits = exits_of(floor, stride)
    layouts: dict[tuple[int, int], _Layout] = {}
    searched = best_score = 0
    best = None

    def visit(player: int, layout: _Layout, boxes: dict[int, int], pulls: int, score: int, depth: int) -> None:
        """`boxes` has each box's cell, and the target that it came from."""
        nonlocal searched, best, best_score
        if depth > _MAX_DEPTH or searched >= _MAX_POSITIONS:
            return
        searched += 1
        layout.closed |= player
        occupied = layout.occupied
        if score > best_score and not player & targets:
            best = player, occupied
            best_score = score
        put_off: tuple[int, ...] = ()
        for ahead, _, behind in exits[player]:
            if not behind & occupied:
                if not ahead & layout.closed:
                    visit(ahead, layout, boxes, pulls, score, depth + 1)
            elif not ahead & occupied:
                put_off += (ahead,)
                key = occupied ^ behind | player, layout.unmoved & ~behind
                after = layouts.get(key) or layouts.setdefault(key, _Layout(*key, closed=key[0]))
                if not ahead & after.closed:
                    pulled = boxes.copy()
                    pulled[player] = pulled.pop(behind)
                    distance = (
                        0 if after.occupied & targets else sum([_distance(*box, stride) for box in pulled.items()])
                    )
                    visit(ahead, after, pulled, pulls + 1, (pulls + 1) * distance, depth + 1)
        for ahead in put_off:
            if not ahead & layout.closed:
                visit(ahead, layout, boxes, pulls, score, depth + 1)

    homes = {target: target for target in each_bit(targets)}
    visit(solved.player, _Layout(targets, targets, closed=targets), homes, pulls=0, score=0, depth=1)
    layouts.clear()  # `visit` refers to itself, so they would otherwise wait for the garbage collector.
    return Bitboard(stride, floor, targets, *best) if best else None, searched


@cache
def _distance(one: int, other: int, stride: int) -> int:
    row, column = divmod(one.bit_length() - 1, stride)
    other_row, other_column = divmod(other.bit_length() - 1, stride)
    return abs(row - other_row) + abs(column - other_column)
