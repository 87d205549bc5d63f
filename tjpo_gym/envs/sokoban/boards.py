"""Makes a level of the lines of one board, or says what is wrong with them."""

import re
from collections.abc import Sequence
from textwrap import dedent
from typing import NamedTuple

from tjpo_gym.envs.sokoban.rules import MOVES, Cell, Level, Position, Room

MAX_SIDE = 100  # Also the largest run-length count. Published levels are seldom over 50.

_MOST_CELLS = MAX_SIDE * (MAX_SIDE + 1)
_AS_XSB = str.maketrans("-_pPbB", "  @+$*")
_RUN = re.compile(r"([0-9]*)(.?)")


class Line(NamedTuple):
    number: int
    text: str


class BoardError(ValueError):
    """Its message goes on from "level N"."""

    def __init__(self, line: Line, cause: str) -> None:
        super().__init__(cause)
        self.line = line.number


class UnplayableError(BoardError):
    """The level is well formed, but starts solved or is too large."""


def read_board(lines: Sequence[Line]) -> Level:
    rows = _rows(lines)
    width = max(len(row.text) for row in rows)
    symbols = {(r, c): symbol for r, row in enumerate(rows) for c, symbol in enumerate(row.text.ljust(width))}

    def cells(kinds: str) -> frozenset[Cell]:
        return frozenset(cell for cell, symbol in symbols.items() if symbol in kinds)

    players, boxes, targets, floor = cells("@+"), cells("$*"), cells(".*+"), cells(" .$*@+")
    if len(players) != 1:
        raise BoardError(
            rows[0],
            f"has {len(players)} players (@ or +) up to line {rows[-1].number}; it needs one. "
            "Put a blank line between boards, and none inside one.",
        )
    inside = _reachable(min(players), floor, placed=boxes & targets)
    if gaps := [(r, c) for r, c in inside if r in (0, len(rows) - 1) or c in (0, width - 1)]:
        cure = "mend the wall of #, and leave no blank line or text inside the board"
        raise BoardError(rows[min(gaps)[0]], f"is not closed, so the player could walk out; {cure}.")
    if len(boxes) != len(targets) or not boxes:
        counts = f"{len(boxes)} box{'es' * (len(boxes) != 1)} and {len(targets)} target{'s' * (len(targets) != 1)}"
        raise BoardError(rows[0], f"has {counts}; it needs as many of each, and at least one.")
    if boxes == targets:
        raise UnplayableError(rows[0], "is already solved.")
    if cut_off := (boxes ^ targets) - _reachable(min(players), floor):
        raise BoardError(rows[min(cut_off)[0]], "has a box or a target that walls cut off from the player.")
    return Level(Room(len(rows), width, floor, targets), Position(min(players), boxes))


def _rows(lines: Sequence[Line]) -> list[Line]:
    """In plain XSB, without the margin."""
    rows: list[Line] = []
    for line, text in zip(lines, dedent("\n".join(line.text for line in lines)).split("\n"), strict=True):
        rows += [Line(line.number, row.rstrip()) for row in _expanded(line, text).removesuffix("|").split("|")]
        if len(rows) > MAX_SIDE:
            raise UnplayableError(lines[0], f"has more than {MAX_SIDE} rows, which is the limit.")
    margin = min((len(row.text) - len(row.text.lstrip()) for row in rows if row.text), default=0)
    for row in rows:
        if len(row.text) - margin > MAX_SIDE:
            raise UnplayableError(row, f"has more than {MAX_SIDE} columns, which is the limit.")
    return [Line(row.number, row.text[margin:]) for row in rows]


def _expanded(line: Line, text: str) -> str:
    """A count repeats the symbol after it, or a group in brackets."""
    groups = [(1, "")]  # Those that are open, with their counts and their text so far.
    for run in _RUN.finditer(text.translate(_AS_XSB)):
        digits, symbol = run.groups()
        count = int(digits[:12] or 1)
        if not count or (digits and symbol in ("", ")")):
            raise BoardError(line, f"has the count {digits[:12]}; a count is at least 1, and stands before a symbol.")
        if count > MAX_SIDE:
            raise UnplayableError(line, f"has the count {digits[:12]}; the limit is {MAX_SIDE}.")
        if symbol == "(":
            groups.append((count, ""))
        elif symbol == ")" and len(groups) > 1:
            count, symbol = groups.pop()
        elif symbol not in "#@+$*. |":
            cure = (
                "use spaces, since a tab has no fixed width"
                if symbol == "\t"
                else "a board has only #@+$*.-_, and a note beside it goes after a ;"
            )
            raise BoardError(line, f"has the character {symbol!r}; {cure}.")
        if symbol != "(":
            groups[-1] = (groups[-1][0], groups[-1][1] + symbol * count)
        if len(groups[-1][1]) > _MOST_CELLS or len(groups) > MAX_SIDE:
            raise UnplayableError(line, f"is larger than {MAX_SIDE} x {MAX_SIDE}, which is the limit.")
    if len(groups) > 1:
        raise BoardError(line, "opens a bracket that it does not close.")
    return groups[0][1]


def _reachable(start: Cell, floor: frozenset[Cell], placed: frozenset[Cell] = frozenset()) -> set[Cell]:
    """A `placed` box with no room behind it is as good as a wall, and some published levels use it as one."""
    found, pending, room = {start}, [start], floor - placed
    while pending:
        row, column = pending.pop()
        for down, right in MOVES.values():
            cell, behind = (row + down, column + right), (row + 2 * down, column + 2 * right)
            if cell not in found and (cell in room or (cell in placed and behind in room)):
                found.add(cell)
                pending.append(cell)
    return found
