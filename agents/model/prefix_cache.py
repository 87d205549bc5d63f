"""Prefix caching: keeps the keys and values of prompts, so that later prompts are prefilled from where they differ."""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer

from tjpo_gym.agents.model.packing import Tokens, common_length


class PrefixCache:
    """The KV cache of the prefix that all prompts so far share. It is valid until the weights change.

    It also holds the latest `capacity` sequences that it is given to keep, which a conversation's next prompt extends.
    The keys and values of a sequence are one tensor of the shape (layers, 2, heads, tokens, features). Those of a kept
    one may leave out its start, as far as that was shared.
    """

    def __init__(self, max_tokens: float = math.inf) -> None:
        self.capacity = 0
        self._tokens_left = max_tokens
        self.shared: Tokens = ()
        self.shared_states: Tensor | None = None
        self._kept: dict[Tokens, Tensor] = {}  # The oldest first.
        self._sorted: list[Tokens] = []

    def __contains__(self, sequence: Tokens) -> bool:
        return sequence in self._kept

    def share(self, prefix: Tokens, states: Tensor) -> None:
        """Take the prefix of all prompts. If its states have a graph, their gradient adds up until `backward`."""
        self.shared = prefix
        self.shared_states = states
        self._with_graph = states
        if states.requires_grad:
            self.shared_states = states.detach().float().requires_grad_()

    def shared_part(self, start: int, stop: int) -> Tensor:
        """Return the states of positions that are shared, or were before the prefix was cut back."""
        assert self.shared_states is not None
        return self.shared_states[..., start:stop, :]

    def backward(self) -> None:
        """Run the shared prefix's one backward pass, after those of all that has read it."""
        if self.shared_states is not None and self.shared_states.requires_grad:
            self.shared_states.register_hook(_refuse_late_gradient)
            if self.shared_states.grad is not None:
                self._with_graph.backward(self.shared_states.grad)

    def keep(self, sequence: Tokens, states: Tensor) -> None:
        if sequence in self._kept:
            return
        at = bisect(self._sorted, sequence)
        self._sorted.insert(at, sequence)
        self._kept[sequence] = states
        self._tokens_left -= states.shape[3]
        if at and self._sorted[at - 1] == sequence[: len(self._sorted[at - 1])]:
            self._drop(self._sorted[at - 1])
        while len(self._kept) > self.capacity or self._tokens_left < 0:
            self._drop(next(iter(self._kept)))

    def longest_prefix(self, prompt: Tokens) -> Tokens:
        """Return the longest cached start of a prompt, short of its last token, which must be run for its logits."""
        return prompt[: max(len(self.shared), common_length(self._nearest(prompt), prompt[:-1]))]

    def states_of(self, prefixes: Sequence[Tokens], start: int, *, keep: bool) -> Cache:
        """Return the cache, from a shared position on, for rows that go on from these prefixes, padded on the right."""
        width = max(map(len, prefixes))
        if self.shared_states is not None and set(prefixes) == {self.shared}:
            block = self.shared_states[:, :, None, :, start:width].expand(-1, -1, len(prefixes), -1, -1, -1)
        else:
            parts = [(row, *part) for row, prefix in enumerate(prefixes) for part in self._parts(prefix, start)]
            *_, some = parts[0]
            block = some.new_zeros(len(some), 2, len(prefixes), some.shape[2], width - start, some.shape[4])
            for row, positions, states in parts:
                block[:, :, row, :, positions] = states
        return Cache(layers=[AfterPrefix(past, keep=keep) for past in block])

    def _drop(self, sequence: Tokens) -> None:
        self._sorted.remove(sequence)
        self._tokens_left += self._kept.pop(sequence).shape[3]

    def _parts(self, prefix: Tokens, start: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield a prefix's states from `start`, in parts with their columns: of a kept sequence, and shared ones."""
        own_start = len(prefix)
        if len(prefix) > len(self.shared):
            sequence = self._nearest(prefix)
            states = self._kept[sequence]
            left_out = len(sequence) - states.shape[3]
            own_start = min(max(start, left_out), len(prefix))
            if own_start < len(prefix):
                yield (
                    slice(own_start - start, len(prefix) - start),
                    states[..., own_start - left_out : len(prefix) - left_out, :],
                )
        if own_start > start:
            yield slice(own_start - start), self.shared_part(start, own_start)

    def _nearest(self, prompt: Tokens) -> Tokens:
        at = bisect(self._sorted, prompt)  # What shares the most with it is a neighbour in sorted order.
        return max(self._sorted[max(at - 1, 0) : at + 1], key=partial(common_length, prompt), default=())


class AfterPrefix(DynamicLayer):
    """A layer's cache for one pass. Gradient checkpointing runs the layer twice, and the usual one would grow twice."""

    def __init__(self, past: Tensor | None = None, *, keep: bool = True) -> None:
        super().__init__()
        self._past = past
        self._keep = keep

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._past is not None:
            past_keys, past_values = self._past.to(value_states.dtype)
            key_states = torch.cat([past_keys, key_states], 2)
            value_states = torch.cat([past_values, value_states], 2)
        if self._keep:
            self.keys = key_states
            self.values = value_states
        return key_states, value_states


def stacked(cache: Any, dtype: torch.dtype) -> Tensor:
    """Turn a pass's cache into one tensor of the shape (layers, 2, rows, heads, columns, features)."""
    parts = [part.to(dtype) for layer in cache.layers for part in (layer.keys, layer.values)]
    return torch.stack(parts).unflatten(0, (-1, 2))


def _refuse_late_gradient(_: Tensor) -> None:
    raise RuntimeError("each micro-batch's backward pass must come before the next micro-batch is taken.")
