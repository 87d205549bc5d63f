"""Drafts for speculative decoding, from the n-grams of the replies so far.

Tool calls and tags repeat, and on a CPU a pass over a few tokens costs what a pass over one does. Every token is still
drawn from the model's own distribution; a draft only saves passes where it guesses the draw.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import median_low
from typing import Any

from tjpo_gym.agents.model.packing import Tokens

_CONTEXT = 2
_MAX_DRAFT_TOKENS = 6
_FREE_TOKENS = 16  # A pass over so many is bound by reading the weights.
_MIN_SIGHTINGS = 4
_MIN_SHARE = 0.6
_MAX_CONTEXTS = 2**17  # A server samples for ever.


class Drafter:
    def __init__(self) -> None:
        self._seen: dict[Tokens, Counter[int]] = defaultdict(Counter)
        self._likely: dict[Tokens, int | None] = {}

    def observe(self, reply: Tokens) -> None:
        """Count a reply's last token after the ones before it."""
        if len(self._seen) > _MAX_CONTEXTS:
            self._seen.clear()
            self._likely.clear()
        context = reply[-_CONTEXT - 1 : -1]
        seen = self._seen[context]
        seen[reply[-1]] += 1
        token, count = seen.most_common(1)[0]
        self._likely[context] = token if count >= max(_MIN_SIGHTINGS, _MIN_SHARE * seen.total()) else None

    def drafts(self, replies: Mapping[Any, Tokens], limit: int) -> dict[Any, Tokens]:
        """Guess how each reply goes on. All drafts are cut or padded to one length, to fill one pass."""
        drafts = {index: self._guess(reply, min(limit, _MAX_DRAFT_TOKENS)) for index, reply in replies.items()}
        lengths = list(map(len, drafts.values()))
        length = max(median_low(lengths), min(max(lengths), _FREE_TOKENS // len(drafts) - 1))
        return {index: (*draft, *[0] * length)[:length] for index, draft in drafts.items()}

    def _guess(self, reply: Tokens, limit: int) -> Tokens:
        draft: Tokens = ()
        for _ in range(limit):
            token = self._likely.get((reply[-_CONTEXT:] + draft)[-_CONTEXT:])
            if token is None:
                break
            draft += (token,)
        return draft
