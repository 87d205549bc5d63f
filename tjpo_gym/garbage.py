"""Spares Python's garbage collector the million objects that importing torch and transformers leaves."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # A batch of episodes makes many objects, and hardly any garbage in cycles.


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Collect less often within this block. That saves a fifth of a start, and of a tiny model's run."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], _OBJECTS_BETWEEN_COLLECTIONS))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
