"""A dataset with tools, for the `smol` preset. As a script, this prints the rows."""

import json
import re
import zlib
from typing import Any

QUESTIONS = {"room": "Which room does {} work in?", "phone": "What number do I dial for {}?", "age": "How old is {}?"}
STARTS = ("Al", "Ber", "Cor", "Dan", "El", "Fer", "Gil", "Hal", "Is", "Jor", "Kar", "Lor", "Mar", "Nor", "Ros", "Val")
NAMES = [start + end for start in STARTS for end in ("a", "an", "ia", "ina", "o", "on", "ton", "win")]


def room(name: str) -> int:
    """Look up a person's room."""
    return _fact(name, "room")


def phone(name: str) -> int:
    """Look up a person's phone number."""
    return _fact(name, "phone")


def age(name: str) -> int:
    """Look up a person's age."""
    return _fact(name, "age")


TOOLS = [room, phone, age]


def score(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [float(re.findall(r"\d+", text) == [wanted]) for text, wanted in zip(completions, answer, strict=True)]


def _fact(name: str, kind: str) -> int:
    if name not in NAMES:
        raise LookupError("No such person.")
    return 18 + zlib.crc32(f"{name} {kind}".encode()) % 80


if __name__ == "__main__":
    for name in NAMES:
        for kind, question in QUESTIONS.items():
            print(json.dumps({"prompt": question.format(name), "answer": str(_fact(name, kind))}))
