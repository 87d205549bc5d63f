"""Reads XSB, .sok and Boxoban files: finds the boards among titles, comments and solutions."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby, pairwise
from pathlib import Path

from tjpo_gym.envs.sokoban.boards import BoardError, Line, UnplayableError, read_board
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
# One wall, or only placed boxes and floor. Away from a board, such a line is a comment or a rule.
_SPARSE_ROW = re.compile(r"\s*#|[-_*| \t0-9]*[-_*]\|?")
_RULE = re.compile(r"-{3,}|_{3,}|\*{3,}")


def read_levels(name: str | os.PathLike[str]) -> dict[str, Level]:
    """The file's levels, in its order, by id. One that cannot be played is left out, with a warning."""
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
    left_out = []
    for number, lines in enumerate(_boards(text), start=1):
        try:
            level = _read_without_rules(lines)
        except BoardError as error:
            report = f"{source}, line {error.line}: level {number} {error}"
            if not isinstance(error, UnplayableError):
                raise InputError(report) from None
            left_out.append(report)
            continue
        copies[name := board_id(level)] += 1
        levels[name if copies[name] == 1 else f"{name} ({copies[name]})"] = level
    if not levels and left_out:
        raise InputError(f"{left_out[0]} The file has no level that can be played.")
    if not levels:
        raise InputError(f"{source} holds no level; a board has # for walls, @ for the player, $ and . for the rest.")
    for report in left_out:
        logging.getLogger(__name__).warning("Warning: %s It is left out.", report)
    return levels


def _read_without_rules(lines: Sequence[Line]) -> Level:
    """Stars that touch a board are a rule, unless they are as wide as its edge or it needs them as a wall."""
    rows = [index for index, line in enumerate(lines) if not _RULE.fullmatch(line.text)]
    widths = {len(lines[index].text) for index in (rows[0], rows[-1]) if not re.search(r"[\d|]", lines[index].text)}
    rows += [index for index, line in enumerate(lines) if line.text.startswith("*") and len(line.text) in widths]
    with suppress(BoardError):
        return read_board(lines[min(rows) : max(rows) + 1])
    return read_board(lines)


def _boards(text: str) -> Iterator[list[Line]]:
    def may_be_a_row(line: Line) -> bool:
        return _is_row(line.text) or _is_sparse(line.text) or _may_be_a_mistyped_row(line.text)

    for lines in (part for _, run in groupby(_lines(text), may_be_a_row) for part in _one_player_each(list(run))):
        rows = [i for i, (_, row) in enumerate(lines) if _is_row(row) or (_is_sparse(row) and re.search("[#*]", row))]
        board = lines[rows[0] : rows[-1] + 1] if rows else []
        full = [line for line in board if not _is_sparse(line.text)]
        if all("|" in line.text and _has_a_player(line.text) for line in full):
            yield from ([line] for line in full)
        elif not _is_ornament([line.text for line in full]):
            yield board


def _one_player_each(lines: list[Line]) -> Iterator[list[Line]]:
    """A sparse line between two players parts their boards."""
    start = 0
    for above, below in pairwise(index for index, line in enumerate(lines) if _has_a_player(line.text)):
        if sparse := [index for index in range(above, below) if _is_sparse(lines[index].text)]:
            cut = min(sparse, key=lambda index: not _RULE.fullmatch(lines[index].text))
            yield lines[start:cut]
            start = cut + 1
    yield lines[start:]


def _has_a_player(text: str) -> bool:
    return bool(re.search("[@+pP]", text))


def _is_sparse(text: str) -> bool:
    return bool(_SPARSE_ROW.fullmatch(text))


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
    for index in [index for index, line in enumerate(lines) if line.rstrip() == "#"]:
        if any(re.match(r"#+ *[^\W\d_]{2}", line) for line in lines[max(index - 1, 0) : index + 2]):
            lines[index] = ""  # The empty line of a comment in the shell's style.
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
