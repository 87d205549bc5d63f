"""Prefix caching: keeps the keys and values of prompts, so that later prompts are prefilled from where they differ."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import DynamicCache

from tjpo_gym.agents.model.packing import Tokens, common_length


class PrefixCache:
    """The KV cache of the prefix that all prompts so far share. It is valid until the weights change.

    With `keeps_turns`, it also holds each sequence of the last turn, which a conversation's next prompt extends.
    The keys and values of a sequence are one tensor of the shape (layers, 2, heads, tokens, features).
    """

    def __init__(self, *, keeps_turns: bool = False) -> None:
        self.keeps_turns = keeps_turns
        self.shared: Tokens = ()
        self.shared_states: Tensor | None = None
        self._this_turn: dict[Tokens, Tensor] = {}
        self.next_turn()

    def __contains__(self, sequence: Tokens) -> bool:
        return sequence in self._this_turn

    def keep(self, states: Mapping[Tokens, Tensor]) -> None:
        if self.keeps_turns:
            self._this_turn |= states

    def next_turn(self) -> None:
        self._last_turn, self._sorted, self._this_turn = self._this_turn, sorted(self._this_turn), {}

    def longest_prefix(self, prompt: Tokens) -> Tokens:
        """Return the longest cached start of a prompt, short of its last token, which must be run for its logits."""
        return prompt[: max(len(self.shared), common_length(self._nearest(prompt), prompt[:-1]))]

    def states_of(self, prefixes: Sequence[Tokens]) -> DynamicCache:
        """Return the cache for a pass whose rows go on from these prefixes, padded on the right."""
        width = max(map(len, prefixes))
        if self.shared_states is not None and set(prefixes) == {self.shared}:
            block = self.shared_states[:, :, None, :, :width].expand(-1, -1, len(prefixes), -1, -1, -1)
        else:
            sources = [self.shared_states if len(one) <= len(self.shared) else self._states(one) for one in prefixes]
            some = next(source for source in sources if source is not None)
            block = some.new_zeros(len(some), 2, len(prefixes), some.shape[2], width, some.shape[4])
            for row, (prefix, source) in enumerate(zip(prefixes, sources, strict=True)):
                if source is not None:
                    block[:, :, row, :, : len(prefix)] = source[..., : len(prefix), :]
        return DynamicCache(map(tuple, block))

    def _states(self, prefix: Tokens) -> Tensor:
        return self._last_turn[self._nearest(prefix)]

    def _nearest(self, prompt: Tokens) -> Tokens:
        at = bisect(self._sorted, prompt)  # What shares the most with it is a neighbour in sorted order.
        return max(self._sorted[max(at - 1, 0) : at + 1], key=partial(common_length, prompt), default=())


def stacked(cache: DynamicCache, dtype: torch.dtype) -> Tensor:
    """Turn a pass's cache into one tensor of the shape (layers, 2, rows, heads, columns, features)."""
    return torch.stack([torch.stack([part.to(dtype) for part in layer[:2]]) for layer in cache])
