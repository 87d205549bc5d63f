"""Finds the evaluation's held-out prompts in demonstrations, so that the warm start does not teach their answers."""

import re
from collections import defaultdict
from collections.abc import Iterable

_MIN_WORDS_IN_A_LONGER_TEXT = 5  # Fewer may stand in another prompt by chance, so they count only as a whole line.

Words = tuple[str, ...]


class HeldOutPrompts:
    """Says whether a text holds one of the prompts, whatever its spacing, letter case or the instruction around it.

    >>> prompts = HeldOutPrompts(["How many lamps are in stock?", "Why?"])
    >>> [text in prompts for text in ("Q: how many lamps are in stock? Be brief.", "Why?", "Why not?")]
    [True, True, False]
    """

    def __init__(self, prompts: Iterable[str]) -> None:
        self._whole = set(filter(None, map(_words_of, prompts)))
        self._by_start: dict[Words, list[Words]] = defaultdict(list)
        for words in self._whole:
            if sum(word.isalnum() for word in words) >= _MIN_WORDS_IN_A_LONGER_TEXT:
                self._by_start[words[:_MIN_WORDS_IN_A_LONGER_TEXT]].append(words)

    def __contains__(self, text: str) -> bool:
        if not self._whole.isdisjoint(map(_words_of, [text, *text.splitlines()])):
            return True
        words = _words_of(text)
        for start in range(len(words)):
            for prompt in self._by_start.get(words[start : start + _MIN_WORDS_IN_A_LONGER_TEXT], ()):
                if words[start : start + len(prompt)] == prompt:
                    return True
        return False


def _words_of(text: str) -> Words:
    return tuple(re.findall(r"\w+|\S", text.casefold()))
