"""The tool-use workload of the throughput benchmark. TRL and we take the same rows, tools and reward function."""

import json
import zlib
from typing import Any

import numpy as np

ITEMS = ("lamp", "desk", "chair", "shelf", "rug", "sofa", "mirror", "clock")
ROWS = [{"prompt": f"A customer wants {n} of our {item}s. Can we deliver?"} for n in range(2, 10) for item in ITEMS]
CALLS = 3  # In an episode, before its answer.


def stock(item: str) -> str:
    """Look up how many of an item are in each warehouse.

    Args:
        item: The item's name.
    """
    return _record(item, "north", "south", "east")


def price(item: str) -> str:
    """Look up what an item costs.

    Args:
        item: The item's name.
    """
    return _record(item, "net", "tax", "shipping")


def orders(item: str) -> str:
    """Look up the open orders of an item.

    Args:
        item: The item's name.
    """
    return _record(item, "paid", "unpaid", "returned")


TOOLS = [stock, price, orders]


def random_call(rng: np.random.Generator) -> str:
    """Write one of 24 calls, so that the episodes of a group soon part."""
    call = {"name": TOOLS[rng.integers(len(TOOLS))].__name__, "arguments": {"item": str(rng.choice(ITEMS))}}
    return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"


def score(completions: list[Any], **_: Any) -> list[float]:
    return [0.0] * len(completions)  # The benchmark has a reward of its own, which does not tie.


def _record(item: str, *fields: str) -> str:
    return json.dumps({field: zlib.crc32(f"{item} {field}".encode()) % 90 for field in fields})
