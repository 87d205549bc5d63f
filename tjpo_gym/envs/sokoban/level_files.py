"""Reads XSB, .sok and Boxoban files: finds the boards among titles, comments and solutions."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from tjpo_gym.envs.sokoban.boards import BoardError, Line, read_board
from tjpo_gym.envs.sokoban.drawing import board_id
from tjpo_gym.envs.sokoban.rules import Level
from tjpo_gym.errors import InputError

MAX_FILE_BYTES = 10_000_000  # A Boxoban file of 1,000 levels has 0.12 MB.

_BOARD_SYMBOLS = re.compile(r"[-_#@+$*.pPbB\d()|\s]+")
_TRAILING_FLOOR = re.compile(r"(?:[-_ ][0-9]*|[)|])*")  # Backwards, which keeps the search linear.
_WORD = re.compile(r"[^\W\d_]{2}")
_OTHER_PIECES = str.maketrans("PXOS", "@$.+")  # As in our observations, from which people copy boards.
_ONLY_WALLS = re.compile(r"[-_#\d()\s]*")


def read_levels(name: str | os.PathLike[str]) -> dict[str, Level]:
    """All of the file's levels, in its order, by id."""
    path = Path(name).expanduser()
    try:
        status = path.stat()
        return _read_levels(path, (path.resolve(), status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise InputError(f"the level file {path} cannot be read: {error.strerror}.") from error


@lru_cache(maxsize=4)  # A runner makes hundreds of environments.
def _read_levels(path: Path, version: object) -> dict[str, Level]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes; split it into several files.")
    # Boards are ASCII, so titles in another encoding do no harm.
    return parse_levels(data.decode("utf-8-sig", errors="replace"), str(path))


def parse_levels(text: str, source: str) -> dict[str, Level]:
    if "\0" in text:
        raise InputError(f"{source} is not UTF-8 text; save it as that, and not as UTF-16 or in a document format.")
    levels: dict[str, Level] = {}
    copies: Counter[str] = Counter()
    for number, lines in enumerate(_boards(text), start=1):
        try:
            level = read_board(lines)
        except BoardError as error:
            raise InputError(f"{source}, line {error.line}: level {number} {error}") from None
        copies[name := board_id(level)] += 1
        levels[name if copies[name] == 1 else f"{name} ({copies[name]})"] = level
    if not levels:
        raise InputError(f"{source} holds no level; a board has # for walls, @ for the player, $ and . for the rest.")
    return levels


def _boards(text: str) -> Iterator[list[Line]]:
    for _, run in groupby(_lines(text), key=lambda line: _may_be_in_a_board(line.text)):
        lines = list(run)
        rows = [index for index, line in enumerate(lines) if _is_row(line.text)]
        board = lines[rows[0] : rows[-1] + 1] if rows else []
        # One or two lines of walls are a rule between sections. Anything more that is no level is a mistake.
        if len(board) > 2 or not all(_ONLY_WALLS.fullmatch(line.text) for line in board):
            yield board


def _lines(text: str) -> Iterator[Line]:
    """With comments blanked. Only real line ends count, so that the numbers are those of an editor."""
    lines = re.split(r"\r*\n|\r", text.replace("\xa0", " ").replace("\ufeff", ""))
    opened = None
    for index, line in enumerate(lines):
        if (key := line.strip().lower().replace("_", "-")) == "comment:":
            opened = index
        elif key.startswith("comment-end") and opened is not None:
            lines[opened:index], opened = [""] * (index - opened), None
    return (Line(number, line.partition(";")[0].rstrip()) for number, line in enumerate(lines, start=1))


def _may_be_in_a_board(text: str) -> bool:
    return _is_row(text) or bool(_BOARD_SYMBOLS.fullmatch(text))


def _is_row(text: str) -> bool:
    """Also a row with a mistake in it, which must be reported, not taken for a title."""
    if not _BOARD_SYMBOLS.fullmatch(text):
        core = text.strip("-_ \t")
        return len(core) > 1 and core[0] == core[-1] == "#" and not _WORD.search(core.translate(_OTHER_PIECES))
    # A title such as "#12" or "# 1." has a wall's symbol too, but does not end in one.
    ends_in_a_wall = "#" in text and _TRAILING_FLOOR.sub("", text[::-1], count=1).startswith(("#", "*"))
    return ends_in_a_wall or "$" in text or "@" in text
