"""KV caches for a batch of replies. Making one runs the prefill, and `decode` runs the next tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import Cache, DynamicLayer

from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.model.packing import Query, Tokens
from tjpo_gym.agents.model.prefix_cache import PrefixCache


class SharedKVCache:
    """Has a row for each distinct sequence, so that replies to one prompt are run once for as long as they agree.

    The rows live in one block, which is written in place. The usual cache would be copied whole at each token.
    """

    takes_drafts = True

    def __init__(self, packed: PackedModel, prompts: Sequence[Tokens], prefix: PrefixCache, max_tokens: int) -> None:
        self._packed, self._prefix, self._prompts = packed, prefix, prompts
        row_of = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        self._row_of = {reply: row_of[prompt] for reply, prompt in enumerate(prompts)}
        self._most = max(map(len, prompts)) + max_tokens

        prefill_logits: dict[Tokens, torch.Tensor] = {}
        self._block: Any = None
        for rows in packed.micro_batches([Query(prompt, [()]) for prompt in row_of], prefix):
            ends = {prompt: (i, path[-1]) for i, row in enumerate(rows) for (prompt, _), path in row.paths.items()}
            logits, states = packed.forward(rows, list(ends.values()), prefix, keep_cache=True)
            for prompt, own in states.items():
                if self._block is None:  # Axes: layer, keys or values, row, head, column, feature.
                    layers, _, heads, _, features = own.shape
                    self._block = own.new_empty(layers, 2, len(prompts), heads, self._most, features)
                row = self._block[:, :, row_of[prompt]]
                row[..., : len(prompt), :], row[..., len(prompt) :, :] = own, 0
            prefill_logits.update(zip(ends, logits, strict=True))
        self.prefill_logits = torch.stack([prefill_logits[prompt] for prompt in prompts])

    def decode(self, replies: Mapping[int, Tokens], drafts: Mapping[int, Tokens]) -> tuple[list[int], torch.Tensor]:
        """Run the last token of each reply that goes on, and the draft after it. Drafts have one length.

        Return each reply's row, and the logits after each of those tokens, as (rows, tokens, vocabulary).
        """
        keys = [(self._row_of[i], self._prompts[i] + tokens, drafts[i]) for i, tokens in replies.items()]
        branches = list(dict.fromkeys(keys))
        # A branch stays in its row if it can, so that few rows are copied.
        stays = {branch[0]: branch for branch in branches if branch[0] < len(branches)}
        movers = iter([branch for branch in branches if stays.get(branch[0]) is not branch])
        branches = [stays.get(row) or next(movers) for row in range(len(branches))]
        for row, (source, *_) in enumerate(branches):
            if source != row:
                self._block[:, :, row] = self._block[:, :, source]
        row_of = {branch: row for row, branch in enumerate(branches)}
        self._row_of = dict(zip(replies, map(row_of.__getitem__, keys), strict=True))

        device = self._block.device
        tokens = torch.tensor([(sequence[-1], *draft) for _, sequence, draft in branches], device=device)
        starts = [len(sequence) - 1 for _, sequence, _ in branches]
        positions = torch.tensor(starts, device=device)[:, None] + torch.arange(tokens.shape[1], device=device)
        width = max(starts) + tokens.shape[1]
        output = self._packed(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=self._packed.additive_mask(torch.arange(width, device=device) <= positions[..., None]),
            cache=Cache(layers=[_InPlace(part, positions) for part in self._block[:, :, : len(branches), :, :width]]),
            use_cache=True,
        )
        return list(self._row_of.values()), output.logits

    def finish(self, reply: int, tokens: Tokens) -> None:
        """Hand a finished reply to the prefix cache, since the next turn's prompt is likely to repeat it."""
        if self._prefix.keeps_turns and (read := self._prompts[reply] + tokens[:-1]) not in self._prefix:
            self._prefix.keep({read: self._block[:, :, self._row_of[reply], :, : len(read)].clone()})


class _InPlace(DynamicLayer):
    """A layer's part of the block, of which the columns `positions` (rows, tokens) are still to be written."""

    def __init__(self, states: torch.Tensor, positions: torch.Tensor) -> None:
        super().__init__()
        self._states, self._positions = states, positions

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self._states[0], self._states[1]
        index = self._positions[:, None, :, None].expand_as(key_states)
        return keys.scatter_(2, index, key_states.to(keys.dtype)), values.scatter_(
            2, index, value_states.to(keys.dtype)
        )


class ModelKVCache:
    """Uses the model's own cache, for the replies to one prompt, which need no padding. It suits any model."""

    takes_drafts = False

    def __init__(self, packed: PackedModel, prompt: Tokens, count: int) -> None:
        self._packed = packed
        self._cache: Cache | None = None
        self._unread = torch.tensor([prompt], device=packed.model.device)
        copies = self._unread.new_zeros(count)
        self.prefill_logits, self._unread = self._read()[copies], self._unread[copies]
        if self._cache is not None:
            self._cache.reorder_cache(copies)  # What beam search uses, so every kind of cache has it.

    def decode(self, replies: Mapping[int, Tokens], drafts: Mapping[int, Tokens]) -> tuple[list[int], torch.Tensor]:
        # Not every kind of cache can drop a row, so finished replies get a filler.
        new = self._unread.new_tensor([replies.get(reply, (0,))[-1:] for reply in range(len(self._unread))])
        self._unread = torch.cat([self._unread, new], dim=1) if self._cache is None else new
        return list(replies), self._read()[:, None]

    def finish(self, reply: int, tokens: Tokens) -> None:
        """Keep nothing, as not every kind of cache can be cut back to a prefix."""

    def _read(self) -> torch.Tensor:
        past: dict[str, Any] = {} if self._cache is None else {"cache": self._cache}
        with self._packed.logits_at((slice(None), slice(-1, None))):
            output = self._packed(input_ids=self._unread, use_cache=True, **past)
        self._cache = getattr(output, "cache", None)
        return output.logits[:, -1]
