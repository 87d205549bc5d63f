"""Reads a dataset's rows, checks them, and splits them by content."""

import glob
import json
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tjpo_gym.errors import InputError, require_choice
from tjpo_gym.hashing import derive_seed

Row = dict[str, Any]

_ONE_TEST_ROW_IN = 5
_ENDINGS = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_SPACE = re.compile(r"\s*")


class Rows(NamedTuple):
    """The rows of a split by task id, and for each column that some of them lack, the first such row."""

    by_id: dict[str, Row]
    lacking: dict[str, str]


def load_rows(data: Any, split: str) -> Rows:
    """Load a file, a name on the Hugging Face hub, or a sequence of dicts."""
    if not isinstance(data, str | os.PathLike):
        return _rows_of(data, "the data", split)
    path = Path(data).expanduser()
    if path.is_file():
        return _from_file(path, split, (path.resolve(), path.stat().st_mtime_ns, path.stat().st_size))
    if path.suffix in _ENDINGS:
        raise InputError(f"there is no file {path}.")
    return _from_hub(str(data), split)


def is_test(text: str) -> bool:
    """Say whether a prompt is held out. That goes by its words, so that a repeated one is always on one side."""
    return derive_seed(text.split()) % _ONE_TEST_ROW_IN == 0


@lru_cache(maxsize=4)  # A runner makes hundreds of environments.
def _from_file(path: Path, split: str, version: object) -> Rows:
    require_choice(f"the ending of {path}", ending := path.suffix.lower(), _ENDINGS)
    if ending.startswith(".json"):
        return _rows_of(_json_rows(path), str(path), split)
    files = glob.escape(str(path))
    if ending == ".parquet":
        return _rows_of(_load_dataset(str(path), "parquet", data_files=files)["train"], str(path), split)
    with path.open(encoding="utf-8", errors="replace") as file:
        separator = max(",;\t", key=file.readline().count)  # A header has no prose that could hold another.
    options = {"sep": separator, "skipinitialspace": True, "keep_default_na": False, "na_values": [""]}  # "NA" is text.
    table = _load_dataset(str(path), "csv", data_files=files, **options)["train"]
    filled = (row for row in table if any(value is not None for value in row.values()))
    return _rows_of(({name.strip(): value for name, value in row.items()} for row in filled), str(path), split)


@lru_cache(maxsize=4)
def _from_hub(name: str, split: str) -> Rows:
    parts = _load_dataset(name, name)
    if split != "all" and {"train", "test"} <= set(parts):
        return _rows_of(parts[split], f"{name} ({split})", "all")
    return _rows_of([row for part in parts.values() for row in part], name, split)


def _load_dataset(source: str, name: str, **options: Any) -> Any:
    import datasets

    datasets.disable_progress_bars()
    try:
        return datasets.load_dataset(name, **options)
    except Exception as error:
        raise InputError(f"{source} cannot be read as a dataset: {error.__cause__ or error!r}.") from error


def _json_rows(path: Path) -> list[Any]:
    """Read JSON as it was written. `datasets` would turn the answer "2024-05-01" into a time, and name no line."""
    try:
        text, rows, at = path.read_text(encoding="utf-8-sig"), [], 0
        while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            value, at = json.JSONDecoder().raw_decode(text, at)
            rows += value if isinstance(value, list) else [value]
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not JSON: {error.msg}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it in that encoding.") from None
    return rows


def _rows_of(rows: Any, source: str, split: str) -> Rows:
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
                    f"`role` and `content` that ends with the user's; this one is {row!r:.200}."
                )
        if split in ("all", "test" if is_test(prompt) else "train"):
            kept[f"row {number}"] = dict(row)
    if not kept:
        raise InputError(f'{source} has no row in the split "{split}"; add rows, or use the split "all".')
    empty = dict.fromkeys(name for row in kept.values() for name in row)
    lacking = {name: f"{source}, {task}" for task, row in reversed(kept.items()) for name in empty.keys() - row}
    return Rows({task: empty | row for task, row in kept.items()}, lacking)


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
