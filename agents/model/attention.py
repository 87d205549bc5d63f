"""Attention under a 4D mask, where the stock function copies shared keys and a CPU computes even masked scores."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "sdpa_in_blocks"
_BLOCK = 64
SHORT_ROW = 4 * _BLOCK  # So many queries of a row are not cut into blocks.
_BUCKETS = 4  # More would pad less, but leave each call too few blocks for its threads.
_MAX_KEYS = 32 * _BLOCK  # Each block gets a copy of its keys and of its mask.


class Bucket(NamedTuple):
    """Blocks of queries that see about as many keys, each with the keys that any of its queries sees."""

    mask: Tensor  # (blocks, 1, queries of a block x heads that share a key, keys of a block)
    keys: Tensor  # (blocks, keys of a block), as columns of all rows end to end.


class Blocks(NamedTuple):
    """The queries of a pass in blocks, bucket after bucket. Queries are numbered by row, column and head."""

    queries: Tensor  # (blocks, key heads, queries of a block x heads that share a key)
    places: Tensor  # Where each query is among those.
    buckets: list[Bucket]


def blocks_of(mask: Tensor, heads: int, key_heads: int) -> Blocks | Tensor | None:
    """Cut an additive mask (rows, 1, queries, keys) into blocks, or return None if that would save nothing.

    Heads that share a key become further queries of one head, so that no key is copied or read twice. A short row is
    one block with all its keys, and only the mask of such blocks is returned.
    """
    (rows, _, length, width) = mask.shape
    shared_by = heads // key_heads
    if length <= SHORT_ROW:
        return mask.repeat_interleave(shared_by, dim=2) if shared_by > 1 else None
    if not mask.is_cpu:
        return None
    padding = 0, 0, 0, -length % _BLOCK
    mask = pad(mask, padding, value=torch.finfo(mask.dtype).min).view(-1, _BLOCK, width)
    seen = mask.amax(dim=1) == 0
    counts, order = seen.sum(dim=1).sort(stable=True)
    if counts[-1] > _MAX_KEYS:
        return None
    buckets = []
    for blocks, own_counts in zip(order.chunk(_BUCKETS), counts.chunk(_BUCKETS), strict=True):
        keys = seen[blocks].argsort(dim=1, descending=True, stable=True)[:, : own_counts[-1]]
        own_mask = mask[blocks].take_along_dim(keys[:, None], dim=2).repeat_interleave(shared_by, dim=1)
        buckets.append(Bucket(own_mask[:, None], keys + blocks[:, None] // (len(mask) // rows) * width))
    count = rows * length * heads
    queries = pad(torch.arange(count).view(rows, length, heads), padding, value=count).view(-1, _BLOCK, heads)
    queries = _by_key_head(queries[order], key_heads)
    return Blocks(queries % count, queries.flatten().argsort()[:count], buckets)  # Padding sorts last.


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Take `blocks` from `blocks_of`, and as `shared_prefix` the states (layers, 2, heads, columns, features) that come
    before the keys and values of every row."""
    blocks = kwargs.pop("blocks", None)
    shared_prefix = kwargs.pop("shared_prefix", None)
    if blocks is None and shared_prefix is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **kwargs)
    query = query.transpose(1, 2)
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    has_fast_products = value.is_cpu and value.dtype == torch.bfloat16
    if not isinstance(blocks, Blocks):
        attend: Any = _by_products if has_fast_products else scaled_dot_product_attention
        if shared_prefix is not None:
            attend = partial(_after_prefix, prefix=shared_prefix[module.layer_idx])
        output = attend(_by_key_head(query, key.shape[1]), key, value, mask if blocks is None else blocks, scale=scale)
        return output.unflatten(2, (query.shape[1], -1)).transpose(1, 2).flatten(2, 3), None
    query, key = query.to(value.dtype), key.to(value.dtype)  # Autocast leaves rotated ones in fp32.
    key, value = (part.transpose(1, 2).flatten(0, 1) for part in (key, value))
    pairs = zip(embedding(blocks.queries, query.flatten(0, 2)).chunk(_BUCKETS), blocks.buckets, strict=True)
    attend = (
        partial(checkpoint, _bucket_by_products, use_reentrant=False) if has_fast_products else _BucketAttention.apply
    )
    output = torch.cat([attend(own, key, value, bucket, scale) for own, bucket in pairs])
    return embedding(blocks.places, output.flatten(0, 2)).view(query.shape), None


def _by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attend without the CPU's fused kernel, which takes twice as long as these products do in bf16."""
    scores = (query * scale) @ key.mT
    return scores.add_(mask).softmax(dim=-1) @ value


def _after_prefix(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, prefix: Tensor) -> Tensor:
    """Attend to a prefix (2, heads, columns, features) and each row's own keys. The prefix is read once for all."""

    def times_shared(rows: Tensor, shared: Tensor) -> Tensor:
        return (rows.transpose(0, 1).flatten(1, 2) @ shared).unflatten(1, (len(rows), -1)).transpose(0, 1)

    shared_key, shared_value = prefix
    query = query * scale
    scores = torch.cat([times_shared(query, shared_key.mT), query @ key.mT], dim=3)
    of_shared, of_own = scores.add_(mask).softmax(dim=3).tensor_split([prefix.shape[2]], dim=3)
    return (of_own @ value).add_(times_shared(of_shared, shared_value))


def _bucket_by_products(query: Tensor, key: Tensor, value: Tensor, bucket: Bucket, scale: float) -> Tensor:
    return _by_products(query, _gathered(key, bucket), _gathered(value, bucket), bucket.mask, scale)


def _by_key_head(queries: Tensor, key_heads: int) -> Tensor:
    """Turn (blocks, queries, heads, ...) into (blocks, key heads, queries x heads that share a key, ...)."""
    return queries.unflatten(2, (key_heads, -1)).transpose(1, 2).flatten(2, 3)


class _BucketAttention(torch.autograd.Function):
    """Gathers the keys and values again in the backward pass. Their copies would be a quarter of all activations."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, bucket: Bucket, scale: float) -> Tensor:
        output, normalizers = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, _gathered(key, bucket), _gathered(value, bucket), attn_mask=bucket.mask, scale=scale
        )
        context.save_for_backward(query, key, value, output, normalizers)
        context.bucket = bucket
        context.scale = scale
        return output

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        (query, key, value, *results) = context.saved_tensors
        bucket = context.bucket
        inputs = query, _gathered(key, bucket), _gathered(value, bucket)
        for_query, *for_copies = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, *inputs, *results, dropout_p=0.0, is_causal=False, attn_mask=bucket.mask, scale=context.scale
        )
        for_key, for_value = (
            key.new_zeros(key.shape).index_add_(0, bucket.keys.flatten(), part.transpose(1, 2).flatten(0, 1))
            for part in for_copies
        )
        return for_query, for_key, for_value, None, None


def _gathered(states: Tensor, bucket: Bucket) -> Tensor:
    """Turn the states of all columns (columns, heads, features) into (blocks, heads, keys of a block, features)."""
    return states.index_select(0, bucket.keys.flatten()).unflatten(0, bucket.keys.shape).transpose(1, 2)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
