"""Cuts an iteration's steps into mini-batches, merges equal steps, and scores them in micro-batches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.model.reference import Reference
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.policy.base import LanguagePolicy, Sample, TokenizedReply
from tjpo_gym.errors import InputError

_MAX_ADVANTAGE = 1e16  # The gradient's norm squares it, in float32.


@dataclass(slots=True)
class MergedSteps:
    """All steps of a mini-batch with one prompt and reply. Clipping treats the signs apart, so there are two sums."""

    reply: TokenizedReply
    sampler_logprobs: Sequence[float]  # None at all for a replayed step.
    old_logprobs: Sequence[float]
    positive_advantage: float = 0.0
    negative_advantage: float = 0.0
    count: int = 0


class Minibatch(NamedTuple):
    """The steps of one optimizer step."""

    rows: Sequence[MergedSteps]  # This process's shard.
    size: int  # The rows of all processes.
    num_tokens: int  # The scored tokens of all steps, in all processes.
    num_replies: int  # The steps that have such tokens.


class MicroBatch(NamedTuple):
    """The scored tokens of one forward pass, end to end. Each tensor has the shape (tokens,), unless noted."""

    logprobs: Tensor
    entropy: Tensor
    reference_logprobs: Tensor | None
    sampler_logprobs: Tensor
    old_logprobs: Tensor
    counts: Tensor  # The steps that were merged into each token's row.
    advantages: Tensor  # (2, tokens): the positive sums, and the negative ones.
    lengths: list[int]  # The scored tokens of each row.

    def reply_mean(self, values: Tensor) -> Tensor:
        """Give each token the mean of a value over its reply."""
        return torch.cat([part.mean().expand(len(part)) for part in values.split(self.lengths)])

    def reply_lengths(self) -> Tensor:
        """Give each token the length of its reply."""
        return self.counts.new_tensor([length for length in self.lengths for _ in range(length)])

    def total(self, values: Tensor | float) -> float:
        """Sum a value of each token over all the steps that it stands for."""
        return (self.counts * values).sum().item()


def make_minibatches(
    steps: Sequence[tuple[Sample, float]],
    config: TrainConfig,
    parallel: DataParallel,
    *,
    keep_zero_advantages: bool,
    merge: bool = True,
) -> list[Minibatch]:
    """Cut the steps into equal mini-batches. They are not shuffled, since a group's repeats merge only if together."""
    largest = np.abs([advantage for _, advantage in steps]).max(initial=0)
    if not largest < _MAX_ADVANTAGE:
        raise InputError(
            f"an advantage of {largest:.3g} would overflow the gradient; scale the environment's rewards down."
        )
    count = max(config.updates, math.ceil(len(steps) / (config.minibatch_size or len(steps) or 1)))
    minibatches = []
    for start, end in pairwise(len(steps) * cut // count for cut in range(count + 1)):
        merged: dict[tuple[TokenizedReply, bool] | int, MergedSteps] = {}
        for number, ((reply, logprobs), advantage) in enumerate(steps[start:end]):
            row = merged.setdefault((reply, not logprobs) if merge else number, MergedSteps(reply, logprobs, logprobs))
            row.positive_advantage += max(advantage, 0.0)
            row.negative_advantage += min(advantage, 0.0)
            row.count += 1
        rows = [row for row in merged.values() if row.reply.num_scored_tokens]
        sizes = sum(row.count * row.reply.num_scored_tokens for row in rows), sum(row.count for row in rows)
        rows = [row for row in rows if keep_zero_advantages or row.positive_advantage or row.negative_advantage]
        minibatches.append(Minibatch(parallel.shard(rows, [row.reply for row in rows]), len(rows), *sizes))
    return minibatches


def micro_batches(
    policy: LanguagePolicy, reference: Reference | None, minibatch: Minibatch, *, entropy: bool
) -> Iterator[MicroBatch]:
    """Run the policy on the mini-batch, with gradients, in forward passes of about `token_budget` tokens."""
    rows = minibatch.rows
    references = []
    if reference:
        with reference.swapped_in():
            references = _logprobs_of(policy, rows)
    for indices, logprobs, entropies in policy.score([row.reply for row in rows], entropy=entropy):
        columns = logprobs.new_tensor(
            [
                (sampled, old, row.count, row.positive_advantage, row.negative_advantage)
                for row in (rows[index] for index in indices)
                for sampled, old in _logprobs_before(row)
            ]
        ).T
        # A replayed step has the ratio 1, so that its gradient is that of imitation.
        columns[:2] = torch.where(columns[:2].isnan(), logprobs.detach(), columns[:2])
        at_start = logprobs.new_tensor([value for i in indices for value in references[i]]) if reference else None
        lengths = [rows[index].reply.num_scored_tokens for index in indices]
        yield MicroBatch(logprobs, entropies, at_start, columns[0], columns[1], columns[2], columns[3:], lengths)


def _logprobs_before(row: MergedSteps) -> Iterable[tuple[float, float]]:
    if not row.sampler_logprobs:
        return [(math.nan, math.nan)] * row.reply.num_scored_tokens
    return zip(row.sampler_logprobs, row.old_logprobs, strict=True)


def recompute_old_logprobs(policy: LanguagePolicy, minibatches: Sequence[Minibatch]) -> None:
    """Take the old log-probabilities from the trainer's own passes, so that rounding is not clipped as change."""
    for minibatch in minibatches:
        for row, logprobs in zip(minibatch.rows, _logprobs_of(policy, minibatch.rows), strict=True):
            row.old_logprobs = logprobs


@torch.no_grad()
def _logprobs_of(policy: LanguagePolicy, rows: Sequence[MergedSteps]) -> list[list[float]]:
    found: dict[int, list[float]] = {}
    with policy.packed.autocast():  # Around all passes, so that the weights are rounded only once.
        for indices, logprobs, _ in policy.score([row.reply for row in rows]):
            parts = logprobs.cpu().split([rows[index].reply.num_scored_tokens for index in indices])
            found.update(zip(indices, (part.tolist() for part in parts), strict=True))
    return [found[index] for index in range(len(rows))]
