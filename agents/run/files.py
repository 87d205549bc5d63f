"""Reading and writing that leaves no half-written file, and says what went wrong."""

import errno
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tjpo_gym.errors import InputError

PARTIAL = ".partial"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or not as tjpo wrote it: {error!r}.") from error


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. What was saved before is whole; "
            f"{'make room' if error.errno in (None, *_NO_ROOM) else 'mend that'} and go on with --resume, "
            "or give --out another place."
        ) from error


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Where to write the file or folder that then becomes `path`, in one step and only once it is on the disk."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with writing(path):
        remove(partial)
        try:
            yield partial
            for written in [*partial.rglob("*"), partial]:
                flush(written)
            remove(earlier := path.with_name(f".{path.name}.earlier{PARTIAL}"))
            if partial.is_dir() and os.path.lexists(path):  # A folder cannot be replaced in one step.
                path.rename(earlier)
            partial.replace(path)
            flush(path.parent)
            remove(earlier)
        finally:
            remove(partial)


def flush(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows cannot open a folder.
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return {**json.loads(path.read_bytes())}


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with atomically(path) as partial:
        partial.write_text(as_json(content, indent=2) + "\n", encoding="utf-8")


def as_json(content: Any, indent: int | None = None) -> str:
    return json.dumps(content, indent=indent, default=_plain, skipkeys=True)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
