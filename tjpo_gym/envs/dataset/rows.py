"""Reads a dataset's rows, checks them, and splits them by content."""

import csv
import glob
import io
import json
import os
import re
from collections.abc import Mapping, Sized
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tjpo_gym.errors import InputError, require_choice
from tjpo_gym.files import read_json_lines, read_text
from tjpo_gym.hashing import derive_seed

Row = dict[str, Any]

_ONE_TEST_ROW_IN = 5
_ENDINGS = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?")


class Rows(NamedTuple):
    """The rows of a split by task id, and for each column that some of them lack, the first such row."""

    by_id: dict[str, Row]
    lacking: dict[str, str]


def load_rows(data: Any, split: str) -> Rows:
    """Load a file, a name on the Hugging Face hub, or a sequence of dicts."""
    if isinstance(data, Mapping) and "train" in data:
        return _from_parts(data, "the data", split)
    if not isinstance(data, str | os.PathLike):
        if isinstance(data, Mapping) or not isinstance(data, Sized) or hasattr(data, "iloc"):
            raise InputError(
                f"data must be a file, a name on the hub or a sequence of dicts; got a {type(data).__name__}."
            )
        return _rows_of(data, "the data", split)
    path = Path(data).expanduser()
    if path.is_file():
        return _from_file(path, split, (path.resolve(), path.stat().st_mtime_ns, path.stat().st_size))
    if path.suffix in _ENDINGS or not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", str(data)):
        raise InputError(f"there is no file {path}; give the rows as --dataset FILE, or --env-kwargs data=FILE.")
    return _from_hub(str(data), split)


def is_test(text: str) -> bool:
    """Say whether a prompt is held out. That goes by its words, so that a repeated one is always on one side."""
    return derive_seed(text.split()) % _ONE_TEST_ROW_IN == 0


@lru_cache(maxsize=4)  # A runner makes hundreds of environments.
def _from_file(path: Path, split: str, version: object) -> Rows:
    require_choice(f"the ending of {path}", ending := path.suffix.lower(), _ENDINGS)
    if ending.startswith(".json"):  # `datasets` would turn the answer "2024-05-01" into a time, and name no line.
        return _rows_of(read_json_lines(path), str(path), split)
    if ending == ".parquet":
        return _from_parts(_load_dataset(str(path), "parquet", data_files=glob.escape(str(path))), str(path), split)
    return _rows_of(_table(path), str(path), split)


@lru_cache(maxsize=4)
def _from_hub(name: str, split: str) -> Rows:
    return _from_parts(_load_dataset(name, name), name, split)


def _from_parts(parts: Mapping[str, Any], source: str, split: str) -> Rows:
    if split != "all" and {"train", "test"} <= set(parts):
        return _rows_of(parts[split], f"{source} ({split})", "all", prefix=f"{split} row")
    return _rows_of([row for part in parts.values() for row in part], source, split)


def _table(path: Path) -> list[Row]:
    """Read a CSV file. A column becomes numbers only if JSON would read all of it so, which keeps "007" as it is."""
    text = read_text(path)
    separator = max(",;\t", key=text.partition("\n")[0].count)  # A header has no prose that could hold another.
    lines = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    header, *body = [cells for cells in lines if any(cells)] or [[]]
    for number, cells in enumerate(body, start=1):
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, row {number} has more cells than the header; quote a text that has {separator!r}."
            )
    rows: list[Row] = [
        {name.strip(): cell for name, cell in zip(header, cells, strict=False) if cell} for cells in body
    ]
    for name in set(map(str.strip, header)) - {"prompt"}:
        filled = [row for row in rows if name in row]
        for row in filled if all(_NUMBER.fullmatch(row[name]) for row in filled) else ():
            row[name] = json.loads(row[name])
    return rows


def _load_dataset(source: str, name: str, **options: Any) -> Any:
    import datasets

    datasets.disable_progress_bars()
    try:
        return datasets.load_dataset(name, **options)
    except Exception as error:
        raise InputError(f"{source} cannot be read as a dataset: {error.__cause__ or error!r}.") from error


def _rows_of(rows: Any, source: str, split: str, prefix: str = "row") -> Rows:
    kept = {}
    for number, row in enumerate(rows, start=1):
        match row:
            case {"prompt": str(prompt)} if prompt.strip():
                pass
            case {"prompt": [*_, {"role": "user"}] as messages} if all(map(_is_message, messages)):
                prompt = "\n".join(message["content"] for message in messages)
            case _:
                raise InputError(
                    f"{source}, row {number}: a row needs a `prompt`, which is a string or a list of messages with "
                    f"`role` and a string as `content` that ends with the user's; this one is {row!r:.200}."
                )
        if split in ("all", "test" if is_test(prompt) else "train"):
            kept[f"{prefix} {number}"] = dict(row)
    if not kept:
        raise InputError(
            f'{source} has no row in the split "{split}"; add rows, or pass --env-kwargs split=all --eval-split all.'
        )
    empty = dict.fromkeys(name for row in kept.values() for name in row)
    lacking = {name: f"{source}, {task}" for task, row in reversed(kept.items()) for name in empty.keys() - row}
    return Rows({task: empty | row for task, row in kept.items()}, lacking)


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
