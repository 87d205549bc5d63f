"""Reads the text files of rows that users bring: JSON, JSON lines, CSV and TSV. No value changes its type."""

import csv
import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any, TextIO

from tjpo_gym.errors import InputError

TEXT_ENDINGS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 64

_CHUNK = 2**20
_TOO_LONG = f"a row may have {MAX_ROW_CHARACTERS:,} characters, and this one has more"
_TOO_DEEP = f"a row may be nested {MAX_NESTING} deep, and this one is deeper"
_NO_SPACE = re.compile(r"\S")
_NO_HEADER = re.compile(r"[\s,;]*|sep=.\s*")  # An empty row, or Excel's note of the separator.


def ending_of(name: str | Path) -> str:
    """Return the ending that names a file's format, which is the one before any `.gz`."""
    return Path(str(name).lower().removesuffix(".gz")).suffix


def read_rows(path: Path) -> list[Any]:
    """Read a table or JSON values, as the file's ending says."""
    return _read_table(path) if ending_of(path) in (".csv", ".tsv") else read_json_lines(path)


def read_json_lines(path: Path) -> list[Any]:
    return within_limits((row for _, row in json_rows(path)), str(path))


def json_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each value of a file, one after another or in an array, with its line. Only one is in memory at a time."""
    with _opened(path) as file:
        stream = _JsonStream(file, path)
        while first := stream.peek():
            if first != "[":
                yield stream.value()
                continue
            stream.take("[")
            if stream.peek() != "]":
                yield stream.value()
            while stream.take(",", "]") == ",":
                yield stream.value()


class _JsonStream:
    """A window on a file of JSON, which Python's own parser could read only whole."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._decoder = json.JSONDecoder(object_pairs_hook=_object_of)
        self._text = ""
        self._at = 0
        self._line = 1  # Of that place.

    def peek(self) -> str:
        """Return the next character that is no space, or nothing at the end."""
        while not (found := _NO_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, *expected: str) -> str:
        character = self.peek()
        if character not in expected:
            raise self._fault(f"this is not JSON: Expecting {' or '.join(map(repr, expected))}", self._at)
        self._at += 1
        return character

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = self._text.find("\n", error.pos) < 0  # No token spans a line.
                if may_go_on and self._read_more():
                    continue
                raise self._fault(f"this is not JSON: {error.msg}", error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._fault(_TOO_DEEP if isinstance(error, RecursionError) else str(error), self._at) from None
            if end + 2 < len(self._text) or not self._read_more():  # A number may go on, as 1e+ does.
                if end - self._at > MAX_ROW_CHARACTERS:
                    raise self._fault(_TOO_LONG, self._at)
                line = self._line
                self._move_to(end)
                return line, value

    def _read_more(self) -> bool:
        rest = len(self._text) - self._at
        if rest > MAX_ROW_CHARACTERS:
            raise self._fault(_TOO_LONG, self._at)
        more = self._file.read(max(rest, _CHUNK))
        if more:
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._at, place)
        self._at = place

    def _fault(self, cause: str, place: int) -> InputError:
        self._move_to(place)
        return InputError(f"{self._path}, line {self._line}: {cause}.")


def within_limits(rows: Iterable[Any], source: str) -> list[Any]:
    """List the rows, and refuse one that is too long or too deep."""
    checked: list[Any] = []
    for row in rows:
        try:
            _room_after(row, MAX_ROW_CHARACTERS, MAX_NESTING)
        except ValueError as error:
            raise InputError(f"{source}, row {len(checked) + 1}: {error}.") from None
        checked.append(row)
    return checked


def _room_after(value: Any, room: int, depth: int) -> int:
    """Take a value's size off `room`. Anything but text counts as one character."""
    if isinstance(value, str | bytes):
        room -= len(value)
    elif isinstance(value, list | tuple | Mapping):
        if not depth:
            raise ValueError(_TOO_DEEP)
        for part in value.values() if isinstance(value, Mapping) else value:
            room = _room_after(part, room - 1, depth - 1)
    if room < 0:
        raise ValueError(_TOO_LONG)
    return room


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"the key {_repeated(name for name, _ in pairs)!r} stands twice in one object; remove one")
    return found


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _lines(path: Path) -> Iterator[str]:
    """Yield a text file's lines. One that is too long is refused before all of it has been read."""
    with _opened(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(f"{path}, line {number}: {_TOO_LONG}.")
            yield line


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it in that encoding.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _read_table(path: Path) -> list[dict[str, str]]:
    records = _records(path)
    header = [name.strip() for name in next(records, (0, []))[1]]
    if twice := _repeated(filter(None, header)):
        raise InputError(f"{path} has two columns named {twice!r}; rename one.")
    rows = []
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cells, and the header {header!r:.200} has {len(header)}. "
                "The header must be the first line, and a text that has the separator needs quotes."
            )
        row = {}
        for number, (name, cell) in enumerate(zip(header, cells, strict=False), start=1):
            if name or cell:  # A spreadsheet saves empty columns, and pandas an index with no name.
                row[name or f"column {number}"] = cell
        rows.append(row)
    return within_limits(rows, str(path))


def _records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each record that is not empty, with the line on which it starts."""
    with closing(_lines(path)) as lines:  # type: ignore[type-var]
        numbered = dropwhile(lambda item: _NO_HEADER.fullmatch(item[1]), enumerate(lines, start=1))
        first, header = next(numbered, (1, ""))
        dialect = _dialect_of(header, ending_of(path))
        reader = csv.reader(chain([header], lines), strict=True, **dialect)
        start = first
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        try:
            for cells in reader:
                if first + reader.line_num - start > 2 and _looks_like_rows(cells, dialect["delimiter"]):
                    raise InputError(
                        f"{path}, line {start}: a quote opens a cell that holds what look like further rows. Close "
                        "the quote or, if they do belong in that cell, save the data as JSON lines."
                    )
                if any(cell.strip() for cell in cells):
                    yield start, cells
                start = first + reader.line_num
        except csv.Error as error:
            raise InputError(
                f"{path}, line {start}: a cell starts with a quote, and does not end with one ({error}). "
                'Put such a cell in quotes, and write each quote inside it twice, as in """5 inches".'
            ) from None


def _looks_like_rows(cells: list[str], separator: str) -> bool:
    """Say whether each line of a record has a row's cells, as when a later inch mark has closed an open quote."""
    return len(cells) > 1 and all(line.count(separator) == len(cells) - 1 for line in separator.join(cells).split("\n"))


def _dialect_of(header: str, ending: str) -> dict[str, Any]:
    """Ask for the separator on the header alone, which has no prose that could hold another."""
    with suppress(csv.Error):  # A header of one column has none.
        dialect = csv.Sniffer().sniff(header[:10_000], delimiters="\t" if "\t" in header else ",;")
        return {"delimiter": dialect.delimiter, "skipinitialspace": dialect.skipinitialspace}
    return {"delimiter": "\t" if ending == ".tsv" else ","}
