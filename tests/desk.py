"""A user's module: tools, a reward function and rows for a dataset."""

from typing import Literal

CITIES = {"Ada": "Lima", "Ben": "Oslo", "Chen": "Pune", "Dara": "Rome"}
ROWS = [{"prompt": f"Where is {name}? ({n})", "city": city} for name, city in CITIES.items() for n in range(5)]


def locate(name: str) -> str:
    """Say where a customer is."""
    return CITIES[name]


def add(a: int, b: int = 1, sign: Literal["+", "-"] = "+") -> dict:
    """Add two numbers."""
    return {"sum": a + b}


TOOLS = [locate, add]


def score(prompts, completions, city, **kwargs):
    return [float(wanted in completion) for completion, wanted in zip(completions, city, strict=True)]


def by_length(completion_ids, **kwargs):
    return [float(sum(ids) % 7) for ids in completion_ids]


def shouted(reply):
    return reply.partition("!")[0] if "!" in reply else None
