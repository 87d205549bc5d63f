"""Turns logits into the log-probabilities of tokens, and entropies, without an fp32 copy of all the logits."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_CPU_LOGITS_AT_ONCE = 2**19  # What stays in its cache.
_GPU_LOGITS_AT_ONCE = 2**25


def token_scores(
    logits: Tensor, rows: Sequence[int], tokens: Sequence[int], *, temperature: float, entropy: bool
) -> tuple[Tensor, Tensor]:
    """Score each token under its row of the logits (rows, vocabulary). Without `entropy`, the entropies are zeros."""
    logprobs, entropies = _Scores.apply(logits, np.array(rows), np.array(tokens), temperature, entropy)
    return logprobs, entropies[list(rows)]


def entropies_of(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).sum(dim=1)


class _Scores(torch.autograd.Function):
    """Works on a few rows at a time, and makes their softmax again in the backward pass."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Any, tokens: Any, temperature: float, entropy: bool) -> Any:
        scores = logits.new_empty(len(rows), dtype=torch.float32)
        entropies = scores.new_zeros(len(logits))
        for part, logprobs, (own, *places) in _parts(logits, rows, tokens, temperature):
            scores[own] = logprobs[tuple(places)]
            if entropy:
                entropies[part] = entropies_of(logprobs)
        context.save_for_backward(logits, entropies)
        context.arguments = rows, tokens, temperature, entropy
        return scores, entropies

    @staticmethod
    @once_differentiable
    def backward(context: Any, for_scores: Any, for_entropies: Any) -> Any:
        """With p the softmax, a token's score has the gradient onehot - p, and the entropy H has -p (log p + H)."""
        logits, entropies = context.saved_tensors
        rows, tokens, temperature, entropy = context.arguments
        for_scores = for_scores / temperature
        for_entropies = for_entropies / temperature
        factors = -(for_entropies * entropies).index_add_(0, logits.new_tensor(rows, dtype=torch.long), for_scores)
        gradient = torch.empty_like(logits)
        for part, logprobs, (own, *places) in _parts(logits, rows, tokens, temperature):
            factor = factors[part, None]
            if entropy:
                factor = torch.addcmul(factor, logprobs, -for_entropies[part, None])
            # In fp32, since the two terms of a likely token all but cancel.
            gradient[part] = logprobs.exp_().mul_(factor).index_put_(tuple(places), for_scores[own], accumulate=True)
        return gradient, None, None, None, None


def _parts(logits: Tensor, rows: Any, tokens: Any, temperature: float) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield a few rows, their log-softmax, and of each token in them its number, its row in the part and its id."""
    size = max(1, (_CPU_LOGITS_AT_ONCE if logits.is_cpu else _GPU_LOGITS_AT_ONCE) // logits.shape[1])
    order = rows.argsort(kind="stable")
    indices = torch.from_numpy(np.stack([order, rows[order] % size, tokens[order]])).to(logits.device)
    starts = range(0, len(logits), size)
    for start, own in zip(starts, indices.tensor_split(rows[order].searchsorted(starts[1:]).tolist(), 1), strict=True):
        part = slice(start, start + size)
        scaled = logits[part].float() if temperature == 1 else logits[part].float() / temperature
        yield part, scaled.log_softmax(dim=1), own
