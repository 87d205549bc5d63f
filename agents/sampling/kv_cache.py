"""KV caches for a batch of replies. Making one runs the prefill, and `decode` runs one more token."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import Cache, DynamicLayer

from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.model.packing import Query, Tokens
from tjpo_gym.agents.model.prefix_cache import PrefixCache

_FEW_ROWS = range(4, 49)  # For so many rows, MKL computes W @ x.T up to 1.7 times as fast as the usual x @ W.T.


class SharedKVCache:
    """Prefills each distinct prompt once, and gives its keys and values to all of its replies.

    They live in one block, with the prompts aligned at their ends. The usual cache would be copied whole at each token.
    """

    def __init__(self, packed: PackedModel, prompts: Sequence[Tokens], prefix: PrefixCache, max_tokens: int) -> None:
        self._packed, self._replies = packed, list(range(len(prompts)))
        uses_mkl = (
            torch.backends.mkl.is_available() and packed.model.device.type == "cpu" and packed.dtype == torch.float32
        )
        self._linear = [layer for layer in packed.model.modules() if uses_mkl and type(layer) is torch.nn.Linear]
        self._filled = max(map(len, prompts))
        self._starts = [self._filled - len(prompt) for prompt in prompts]
        replies_to = defaultdict(list)
        for reply, prompt in enumerate(prompts):
            replies_to[prompt].append(reply)

        prefill_logits: dict[Tokens, torch.Tensor] = {}
        self._block: Any = None
        for rows in packed.micro_batches([Query(prompt, [()]) for prompt in replies_to], prefix):
            paths = {prompt: (i, path) for i, row in enumerate(rows) for (prompt, _), path in row.paths.items()}
            logits, states = packed.forward(
                rows, [(i, path[-1]) for i, path in paths.values()], prefix, keep_cache=True
            )
            for prompt, own in states.items():
                if self._block is None:  # Axes: layer, keys or values, row, head, column, feature.
                    layers, _, heads, _, features = own.shape
                    self._block = own.new_zeros(layers, 2, len(prompts), heads, self._filled + max_tokens, features)
                self._block[:, :, replies_to[prompt], :, self._filled - len(prompt) : self._filled] = own[:, :, None]
            prefill_logits.update(zip(paths, logits, strict=True))
        self.prefill_logits = torch.stack([prefill_logits[prompt] for prompt in prompts])

    def decode(self, tokens: Mapping[int, int]) -> tuple[list[int], torch.Tensor]:
        """Append a token to each reply that goes on. Return those, in any order, and logits (rows, vocabulary)."""
        # The last row takes the place of a finished one, so that the others need not move.
        for row in reversed(range(len(self._replies))):
            if self._replies[row] not in tokens:
                last = self._replies.pop()
                if row < len(self._replies):
                    self._replies[row] = last
                    self._block[:, :, row] = self._block[:, :, len(self._replies)]

        self._filled += 1
        device = self._block.device
        starts = torch.tensor([[self._starts[reply]] for reply in self._replies], device=device)
        visible = torch.arange(self._filled, device=device) >= starts
        with _transposed_products(self._linear if len(tokens) in _FEW_ROWS else ()):
            output = self._packed(
                input_ids=torch.tensor([[tokens[reply]] for reply in self._replies], device=device),
                position_ids=self._filled - 1 - starts,
                attention_mask=self._packed.additive_mask(visible[:, None]),
                cache=Cache(layers=[_InPlace(part) for part in self._block[:, :, : len(tokens), :, : self._filled]]),
                use_cache=True,
            )
        return list(self._replies), output.logits[:, -1]


@contextmanager
def _transposed_products(layers: Sequence[torch.nn.Linear]) -> Iterator[None]:
    def forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        outputs = (layer.weight @ inputs.flatten(end_dim=-2).T).T.contiguous().view(*inputs.shape[:-1], -1)
        return outputs if layer.bias is None else outputs + layer.bias

    layers = [layer for layer in layers if "forward" not in vars(layer)]
    for layer in layers:
        vars(layer)["forward"] = partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


class _InPlace(DynamicLayer):
    """A layer's part of the block, of which the last column is still to be written."""

    def __init__(self, states: torch.Tensor) -> None:
        super().__init__()
        self._states = states

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self._states[0], self._states[1]
        keys[:, :, -1:], values[:, :, -1:] = key_states, value_states
        return keys, values


class ModelKVCache:
    """Uses the model's own cache, for the replies to one prompt, which need no padding. It suits any model."""

    def __init__(self, packed: PackedModel, prompt: Tokens, count: int) -> None:
        self._packed = packed
        self._cache: Cache | None = None
        self._unread = torch.tensor([prompt], device=packed.model.device)
        copies = self._unread.new_zeros(count)
        self.prefill_logits, self._unread = self._read()[copies], self._unread[copies]
        if self._cache is not None:
            self._cache.reorder_cache(copies)  # What beam search uses, so every kind of cache has it.

    def decode(self, tokens: Mapping[int, int]) -> tuple[list[int], torch.Tensor]:
        # Not every kind of cache can drop a row, so finished replies get a filler.
        new = self._unread.new_tensor([[tokens.get(reply, 0)] for reply in range(len(self._unread))])
        self._unread = torch.cat([self._unread, new], dim=1) if self._cache is None else new
        return list(tokens), self._read()[list(tokens)]

    def _read(self) -> torch.Tensor:
        past: dict[str, Any] = {} if self._cache is None else {"cache": self._cache}
        with self._packed.logits_at((slice(None), slice(-1, None))):
            output = self._packed(input_ids=self._unread, use_cache=True, **past)
        self._cache = getattr(output, "cache", None)
        return output.logits[:, -1]
