"""Hashes that are the same in every process, which Python's own `hash` is not."""

import hashlib
import json
from typing import Any

import numpy as np


def fingerprint(value: Any) -> str:
    """Hash text, numbers, arrays and containers of them to sixteen hexadecimal digits."""
    return hashlib.blake2b(_serialize(value).encode(), digest_size=8).hexdigest()


def derive_seed(*parts: Any) -> int:
    """Make a seed that depends on `parts` alone. It has 32 bits, the most that every environment accepts."""
    return int(fingerprint(parts)[:8], 16)


def _serialize(value: Any) -> str:
    return _ENCODER.encode(value)


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(_serialize, value))
    if isinstance(value, bytes):
        return value.hex()
    raise TypeError(f"cannot hash a {type(value).__name__} stably; use text, numbers, arrays or containers of them.")


_ENCODER = json.JSONEncoder(sort_keys=True, default=_as_json)
