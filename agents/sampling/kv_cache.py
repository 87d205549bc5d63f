"""KV caches for a batch of replies, which the caller names by any keys.

`prefill` and `decode` return each reply's row, and the logits after each token that they ran for it, as (rows, tokens,
vocabulary).
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, DynamicLayer

from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.model.packing import Query, Tokens, common_length
from tjpo_gym.agents.model.prefix_cache import PrefixCache

_COLUMNS_AT_ONCE = 64  # By which the block widens. Few widths are best, since oneDNN compiles a kernel for each.
_MIN_COLUMNS_SAVED = 2048  # By holding a prefix once, over all rows. Fewer take less time than two more products.
_MAX_STORAGE = 8  # Times the block's size, or a server would keep the memory of its largest batch for good.


class SharedKVCache:
    """Has a row for each distinct sequence, so that replies to one prompt are run once for as long as they agree.

    The rows live in one block, which is written in place. The usual cache would be copied whole at each token.
    Its axes are: layer, keys or values, row, head, column, feature. It is kept hardly wider than its longest row,
    since a product would copy a slice of its columns.

    The block leaves out the prefix that all prompts share, such as a system prompt and its tools, where attention can
    read that once for all rows.
    """

    takes_drafts = True

    def __init__(self, packed: PackedModel, prefix: PrefixCache) -> None:
        self._packed = packed
        self._prefix = prefix
        self._prompts: dict[Any, Tokens] = {}
        self._row_of: dict[Any, int] = {}
        self._block: Any = None
        self._storage: Any = None  # Each layer's keys, and its values, begin a row of this.
        self._columns = range(0)  # The positions that the block holds.

    def prefill(self, prompts: Mapping[Any, Tokens], max_tokens: int) -> tuple[list[int], Tensor]:
        """Add replies beside those that are running."""
        taken = set(self._row_of.values())
        free = (row for row in count() if row not in taken)
        row_of = {prompt: next(free) for prompt in dict.fromkeys(prompts.values())}
        logits: dict[Tokens, Tensor] = {}
        for prompt, own, states in _prefill(self._packed, list(row_of), self._prefix):
            if not logits:
                rows = len(self._row_of) + len(prompts)
                start = self._length_held_once(rows)
                stop = max(map(len, row_of)) + min(max_tokens, _COLUMNS_AT_ONCE // 4)
                self._make_room(states, rows, start, max(stop, self._columns.stop if self._row_of else 0))
            logits[prompt] = own
            row = self._block[:, :, row_of[prompt]]
            if (left_out := len(prompt) - states.shape[3]) > start:
                states = torch.cat([self._prefix.shared_part(start, left_out), states], dim=3)
            row[..., : len(prompt) - start, :] = states[..., start - len(prompt) :, :]
            row[..., len(prompt) - start :, :] = 0  # A mask does not hide a NaN.
        self._prompts |= prompts
        self._row_of |= {reply: row_of[prompt] for reply, prompt in prompts.items()}
        places = {prompt: place for place, prompt in enumerate(logits)}
        return [places[prompt] for prompt in prompts.values()], torch.stack(list(logits.values()))[:, None]

    def decode(self, replies: Mapping[Any, Tokens], drafts: Mapping[Any, Tokens]) -> tuple[list[int], Tensor]:
        """Run the last token of each running reply, and the draft after it. Drafts have one length."""
        needed = max(len(self._prompts[i]) + len(tokens) + len(drafts[i]) for i, tokens in replies.items())
        self._make_room(self._block[:, :, 0], len(replies), self._columns.start, needed)
        # The replies of a row differ only in how much of the last draft they took, and in the token after that.
        keys = [
            (self._row_of[i], len(self._prompts[i]) + len(tokens) - 1, tokens[-1], *drafts[i])
            for i, tokens in replies.items()
        ]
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
        inputs = torch.tensor([branch[1:] for branch in branches], device=self._block.device)
        return list(self._row_of.values()), self._read(inputs)

    def release(self, reply: Any, tokens: Tokens = ()) -> None:
        """Free a reply's row. A finished one goes to the prefix cache, since the next prompt is likely to repeat it."""
        read = self._prompts.pop(reply) + tokens[:-1]
        row = self._row_of.pop(reply)
        if tokens and self._prefix.capacity and read not in self._prefix:
            self._prefix.keep(read, self._block[:, :, row, :, : len(read) - self._columns.start].clone())

    def _length_held_once(self, rows: int) -> int:
        """Measure the prefix that the running replies share with the new ones, if the block is to leave it out."""
        shared = self._prefix.shared if self._packed.reads_a_prefix_once else ()
        prompts = shared, *self._prompts.values()
        length = common_length(min(prompts), max(prompts))
        return length if (rows - 1) * length >= _MIN_COLUMNS_SAVED else 0

    def _read(self, inputs: Tensor) -> Tensor:
        """Run a pass. Each row of `inputs` has a position, and the tokens from there."""
        device = inputs.device
        tokens = inputs[:, 1:]
        positions = inputs[:, :1] + torch.arange(tokens.shape[1], device=device)
        mask = self._packed.additive_mask(torch.arange(self._columns.stop, device=device) <= positions[..., None])
        start = self._columns.start
        places = torch.arange(len(tokens), device=device)[:, None], slice(None), positions - start
        cache = Cache(layers=[_InPlace(layer, places) for layer in self._block[:, :, : len(tokens)]])
        more = {"shared_prefix": self._prefix.shared_part(0, start)} if start else {}
        output = self._packed(
            input_ids=tokens, position_ids=positions, attention_mask=mask, cache=cache, use_cache=True, **more
        )
        return output.logits

    def _make_room(self, states: Tensor, rows: int, start: int, stop: int) -> None:
        """Lay the block out anew if it lacks some of these positions, or is far too wide once a long reply has left."""
        old = self._block
        old_rows = 0 if old is None else old.shape[2]
        old_start, old_stop = self._columns.start, self._columns.stop
        stop += (start - stop) % _COLUMNS_AT_ONCE
        taken = 1 + max(self._row_of.values(), default=-1)
        if rows <= old_rows and start == old_start and stop <= old_stop <= stop + _COLUMNS_AT_ONCE * bool(taken):
            return
        if taken:
            # A new block gives up its idle rows, or it would come to have the most rows at the greatest width.
            rows = max(rows, taken, old_rows * 3 // 2 if rows > old_rows else 0)
        else:  # Nothing is to be copied, so the two need not exist at once.
            old = self._block = None
        layers, _, heads, _, features = states.shape
        shape = rows, heads, stop - start, features
        size = math.prod(shape)
        if self._storage is None or not size <= self._storage.shape[2] <= _MAX_STORAGE * size:
            self._storage = None
            # On a CPU, a page costs nothing until it is first written, and then as much as several copies.
            self._storage = states.new_empty(layers, 2, 2 * size if states.is_cpu else size)
        self._block = self._storage[..., :size].unflatten(2, shape)
        self._columns = range(start, stop)
        if not taken:
            return
        first, last = max(start, old_start), min(stop, old_stop)
        for new_layer, old_layer in zip(self._block[:, :, :taken], old[:, :, :taken], strict=True):
            kept = old_layer[..., first - old_start : last - old_start, :].clone()  # The two may overlap.
            new_layer[..., first - start : last - start, :] = kept
        self._block[:, :, :taken, :, last - start :] = 0
        if start < first:  # Less is shared than before.
            self._block[:, :, :taken, :, : first - start] = self._prefix.shared_part(start, first)[:, :, None]


class PaddedKVCache:
    """Uses the model's own cache, with the prompts padded on the left as in `generate`. It suits any model."""

    takes_drafts = False  # Not every kind of cache can be cut back after a wrong guess.

    def __init__(self, packed: PackedModel) -> None:
        self._packed = packed
        self._cache: Cache | None = None

    def prefill(self, prompts: Mapping[Any, Tokens], max_tokens: int) -> tuple[list[int], Tensor]:
        """Start the batch. None can join it later."""
        distinct = list(dict.fromkeys(prompts.values()))
        width = max(map(len, distinct))
        device = self._packed.model.device
        self._unread = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in distinct], device=device)
        self._mask = torch.tensor([[0] * (width - len(one)) + [1] * len(one) for one in distinct], device=device)
        self._row_of = {reply: distinct.index(prompt) for reply, prompt in prompts.items()}
        return list(self._row_of.values()), self._read()

    def decode(self, replies: Mapping[Any, Tokens], drafts: Mapping[Any, Tokens]) -> tuple[list[int], Tensor]:
        rows: Any = self._mask.new_tensor([self._row_of[reply] for reply in replies])
        if self._cache is not None and rows.tolist() != list(range(len(self._mask))):
            self._cache.reorder_cache(rows)  # What beam search uses, so every kind of cache has it.
        self._row_of = {reply: row for row, reply in enumerate(replies)}
        tokens = self._mask.new_tensor([reply[-1:] for reply in replies.values()])
        self._unread = torch.cat([self._unread[rows], tokens], dim=1) if self._cache is None else tokens
        self._mask = pad(self._mask[rows], (0, 1), value=1)
        return list(range(len(replies))), self._read()

    def release(self, reply: Any, tokens: Tokens = ()) -> None:
        """Keep nothing for the next turn."""

    def _read(self) -> Tensor:
        inputs: dict[str, Any] = {} if self._cache is None else {"cache": self._cache}
        # A model without attention has no use for the mask after the prefill, and would apply it to the new token.
        if self._packed.takes_padding and (self._cache is None or hasattr(self._packed.config, "num_attention_heads")):
            inputs["attention_mask"] = self._mask
        if self._packed.takes_positions:
            inputs["position_ids"] = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -self._unread.shape[1] :]
        with self._packed.logits_at((slice(None), slice(-1, None))):
            output = self._packed(input_ids=self._unread, use_cache=True, **inputs)
        self._cache = getattr(output, "cache", None)
        return output.logits[:, -1:]


def _prefill(
    packed: PackedModel, prompts: Sequence[Tokens], prefix: PrefixCache
) -> Iterator[tuple[Tokens, Tensor, Tensor]]:
    """Yield each of the distinct prompts with the logits after it, and its keys and values."""
    for rows in packed.micro_batches([Query(prompt, [()]) for prompt in prompts], prefix):
        ends = {prompt: (i, path[-1]) for i, row in enumerate(rows) for (prompt, _), path in row.paths.items()}
        logits, states = packed.forward(rows, list(ends.values()), prefix, keep_cache=True)
        yield from ((prompt, own, states[prompt]) for prompt, own in zip(ends, logits, strict=True))


class _InPlace(DynamicLayer):
    """A layer's part of the block, of which `places` are still to be written. They index (row, head, column)."""

    def __init__(self, states: Tensor, places: tuple[Any, ...]) -> None:
        super().__init__()
        self._states = states
        self._places = places

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self._states
        # Not by `scatter_`, which in bf16 on a CPU copies the whole cache.
        keys[self._places] = key_states.transpose(1, 2).to(keys.dtype)
        values[self._places] = value_states.transpose(1, 2).to(values.dtype)
        return keys, values
