"""The user's cache folder, and the lists that are kept there because they were slow to make."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from tjpo_gym.hashing import fingerprint

_SECONDS_WORTH_KEEPING = 3


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tjpo-gym"


def kept_list(kind: str, key: object, make: Callable[[], list[Any]]) -> list[Any]:
    """Return the list that is kept under this key, or make it. Its items are JSON values."""
    path = cache_folder() / kind / f"{fingerprint(key)}.json"
    with suppress(OSError, ValueError, TypeError):
        items, checksum = json.loads(path.read_bytes())
        if fingerprint(items) == checksum:
            return items
    started = monotonic()
    items = make()
    if monotonic() - started > _SECONDS_WORTH_KEEPING:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps([items, fingerprint(items)]), encoding="utf-8")
    return items
