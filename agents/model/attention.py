"""Attention under a 4D mask, where the stock function copies shared keys and a CPU computes even masked scores."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "sdpa_in_blocks"
_BLOCK = 64
_MOST_KEYS = 10 * _BLOCK  # Each block gets a copy of its keys, which the backward pass keeps.


class Blocks(NamedTuple):
    """The queries of a pass in blocks, each with the keys that any of its queries sees."""

    mask: Tensor  # (blocks, 1, queries of a block x heads that share a key, keys of a block)
    keys: Tensor | None  # Columns of all rows end to end. With None, each row is one block.


def blocks_of(mask: Tensor, heads_a_key: int) -> Blocks | None:
    """Cut an additive mask (rows, 1, queries, keys) into blocks, or return None if that would save nothing."""
    rows, _, queries, width = mask.shape
    if queries <= 4 * _BLOCK:
        return Blocks(mask.repeat_interleave(heads_a_key, dim=2), None) if heads_a_key > 1 else None
    if not mask.is_cpu:
        return None
    mask = pad(mask, (0, 0, 0, -queries % _BLOCK), value=torch.finfo(mask.dtype).min).view(rows, -1, _BLOCK, width)
    seen = mask.amax(dim=2) == 0
    if (most := int(seen.sum(dim=2).max())) > min(_MOST_KEYS, 0.75 * width):
        return None
    keys = seen.argsort(dim=2, descending=True, stable=True)[..., :most]
    mask = mask.take_along_dim(keys[:, :, None], dim=3).view(-1, 1, _BLOCK, most)
    return Blocks(
        mask.repeat_interleave(heads_a_key, dim=2), (keys + width * torch.arange(rows)[:, None, None]).flatten()
    )


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, blocks: Blocks | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    if blocks is None:
        return AttentionInterface()["sdpa"](module, query, key, value, *args, **kwargs)
    (rows, heads, length, _), count, key_heads = query.shape, len(blocks.mask), key.shape[1]
    query = query.transpose(1, 2)
    if blocks.keys is not None:
        query = pad(query, (0, 0, 0, 0, 0, -length % _BLOCK)).reshape(count, _BLOCK, heads, -1)
        key, value = (
            part.transpose(1, 2).flatten(0, 1).index_select(0, blocks.keys).unflatten(0, (count, -1)).transpose(1, 2)
            for part in (key, value)
        )
    # Heads that share a key become further queries of one head, so that no key is copied or read twice.
    query = query.unflatten(2, (key_heads, -1)).transpose(1, 2).flatten(2, 3)
    output = scaled_dot_product_attention(query, key, value, blocks.mask, scale=kwargs.get("scaling"))
    output = output.unflatten(2, (-1, heads // key_heads)).transpose(1, 2)
    return output.reshape(rows, -1, heads, output.shape[-1])[:, :length], None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
