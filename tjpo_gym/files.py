"""Reads the text files of rows that users bring."""

import json
import re
from pathlib import Path
from typing import Any

from tjpo_gym.errors import InputError

_NO_SPACE = re.compile(r"\S")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it in that encoding.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def read_json_lines(path: Path) -> list[Any]:
    """Read a file of JSON values, one after another or in an array."""
    text, rows, at = read_text(path), [], 0
    try:
        while start := _NO_SPACE.search(text, at):
            value, at = json.JSONDecoder().raw_decode(text, start.start())
            rows += value if isinstance(value, list) else [value]
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not JSON: {error.msg}.") from None
    return rows
