"""Reads XSB, .sok and Boxoban files: finds the boards among titles, comments and solutions."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from tjpo_gym.envs.sokoban.boards import BoardError, Line, read_board
from tjpo_gym.envs.sokoban.drawing import board_id
from tjpo_gym.envs.sokoban.rules import Level
from tjpo_gym.errors import InputError

MAX_FILE_BYTES = 10_000_000  # A Boxoban file of 1,000 levels has 0.12 MB.

_INVISIBLE = str.maketrans("\xa0", " ", "\ufeff\u200b\f\x1a")
_BOARD_SYMBOLS = re.compile(r"[-_#@+$*.pPbB0-9()|\s]+")
_TRAILING_FLOOR = re.compile(r"(?:[-_ ][0-9]*|[)|])*")  # Backwards, which keeps the search linear.
_NUMBER_IN_A_TITLE = re.compile(r"\d \D|\d $")
_WORD = re.compile(r"[^\W\d_]{2}")
_PIECE = re.compile(r"\$|(?<![a-zA-Z])@")  # Not the @ of an address.
# A player or a box between two walls, both beside one wall, or the end of a run-length row.
_PART_OF_A_BOARD = re.compile(r"#~[@$]~#|#~[@$]~[@$]|[@$]~[@$]~#|#\|[-_0-9(]{0,9}#".replace("~", r"[-_ +*.0-9]{0,100}"))
_OBSERVED_PLAYER = re.compile(r"\s*#[-_ #*.XObB]*[PSp][-_ #*.XObB]*")  # People copy boards from our observations.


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
    for _, run in groupby(_lines(text), key=lambda line: _is_row(line.text) or _may_be_a_mistyped_row(line.text)):
        lines = list(run)
        rows = [index for index, line in enumerate(lines) if _is_row(line.text)]
        board = lines[rows[0] : rows[-1] + 1] if rows else []
        if all("|" in line.text and re.search("[@+pP]", line.text) for line in board):
            yield from ([line] for line in board)
        elif not _is_ornament([line.text for line in board]):
            yield board


def _is_ornament(rows: Sequence[str]) -> bool:
    """A rule between sections, or a box around a title."""
    if any(_PIECE.search(row) or _OBSERVED_PLAYER.fullmatch(row) or re.search("[+|]", row) for row in rows):
        return False
    return len(rows) <= 2 or not all(map(_is_row, rows))


def _lines(text: str) -> Iterator[Line]:
    """With comments blanked. Only real line ends count, so that the numbers are those of an editor."""
    lines = re.split(r"\r\r?\n|[\r\n]", text.translate(_INVISIBLE))
    opened = None
    for index, line in enumerate(lines):
        key = line.strip().lower().replace("_", "-")
        if key.startswith(("comment:", "title:")):  # A comment that has no end stops before the next level's title.
            opened = index if key.startswith("comment:") else None
        elif key.startswith("comment-end") and opened is not None:
            lines[opened:index], opened = [""] * (index - opened), None
    return (Line(number, line.partition(";")[0].rstrip()) for number, line in enumerate(lines, start=1))


def _is_row(text: str) -> bool:
    """Also one with text beside it or a mistake in it, which must be reported and not taken for a title."""
    if not _BOARD_SYMBOLS.fullmatch(text):
        is_walled_piece = _is_walled(text) and _PIECE.search(text)
        return bool(is_walled_piece or _PART_OF_A_BOARD.search(text) or _OBSERVED_PLAYER.fullmatch(text))
    if "$" in text or "@" in text:
        return True
    # A title such as "#12" or "# 1." has a wall's symbol too, but does not end in one.
    ends_in_a_wall = _TRAILING_FLOOR.sub("", text[::-1], count=1).startswith(("#", "*"))
    return "#" in text and ends_in_a_wall and text.strip() != "#" and not _NUMBER_IN_A_TITLE.search(text)


def _may_be_a_mistyped_row(text: str) -> bool:
    """It counts as one between other rows."""
    return _is_walled(text) and not _WORD.search(text)


def _is_walled(text: str) -> bool:
    core = text.strip("-_ \t")
    return core.startswith("#") and core.endswith("#")
