"""Turns an iteration's steps into updates of the model."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np
import torch

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.model.reference import Reference
from tjpo_gym.agents.optim.batches import LARGE_GAP, MergedRow, backward_loss, logprobs_of, merge
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.optim.optimizer import Optimizer
from tjpo_gym.agents.policy.base import LanguagePolicy, Sample
from tjpo_gym.errors import InputError

Steps = Sequence[tuple[Sample, float]]  # With their advantages.

_REFERENCE = "reference/"
_LARGEST_ADVANTAGE = 1e16  # The gradient's norm squares it, in float32.


class Learner:
    def __init__(self, policy: LanguagePolicy, config: TrainConfig, parallel: DataParallel) -> None:
        self._policy, self._config, self._parallel = policy, config, parallel
        self._reference = Reference(policy.model) if config.kl_weight else None
        self._optimizer = Optimizer(
            policy.model,
            learning_rate=config.learning_rate,
            updates=config.iterations * config.updates if config.schedule == "linear" else None,
            max_grad_norm=config.max_grad_norm,
        )

    def learn(self, steps: Steps) -> dict[str, Any]:
        """One update for each mini-batch. Every process is given all steps, and computes its part of each update."""
        policy, config, parallel = self._policy, self._config, self._parallel
        if not (largest := np.abs([advantage for _, advantage in steps]).max()) < _LARGEST_ADVANTAGE:
            raise InputError(
                f"an advantage of {largest:.3g} would overflow the gradient; scale the environment's rewards down."
            )
        batches = _minibatches(steps, config)
        merged = [merge(batch, config) for batch in batches]
        mine = [parallel.shard(rows, [row.choice for row in rows]) for rows in merged]
        gap, totals, updates = None, Counter[str](), []
        for index, (batch, rows) in enumerate(zip(batches, mine, strict=True)):
            self._add_reference(rows)
            tokens = sum(sample.choice.num_scored_tokens for sample, _ in batch)
            sums = parallel.all_reduce(backward_loss(policy, rows, config, tokens=tokens, on_policy=gap is None))
            if gap is None and sums["tokens"]:
                gap = sums["gap"] / sums["tokens"]
                if gap > LARGE_GAP:
                    self._rescore(mine[index + 1 :])
            parallel.all_reduce_gradients(policy.model)
            applied = self._optimizer.step(config.updates / len(batches), loss=sums["loss"])
            updates.append({"loss": sums["loss"], "merged_rows": len(merged[index])} | applied)
            totals.update(sums)
        return {
            **{name: fmean(update[name] for update in updates) for name in updates[0]},
            "updates": len(updates),
            "clip_fraction": totals["clipped"] / (totals["tokens"] or 1),
            "sampler_gap": gap,
            **({"kl": totals["kl"] / (totals["tokens"] or 1)} if config.kl_weight else {}),
        }

    def state(self) -> dict[str, torch.Tensor]:
        weights = self._reference.weights if self._reference else {}
        return self._optimizer.state() | {_REFERENCE + name: weight for name, weight in weights.items()}

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        self._optimizer.restore(state)
        if self._reference:
            kept = {key.removeprefix(_REFERENCE): weight for key, weight in state.items() if key.startswith(_REFERENCE)}
            self._reference.restore(kept)

    def _add_reference(self, rows: Sequence[MergedRow]) -> None:
        if self._reference:
            with self._reference.in_place_of_the_model():
                for row, logprobs in zip(rows, logprobs_of(self._policy, rows), strict=True):
                    row.reference = logprobs

    def _rescore(self, batches: Sequence[Sequence[MergedRow]]) -> None:
        """Take the old log-probabilities from the trainer's own passes, so that rounding is not clipped as change."""
        for rows in batches:
            for row, logprobs in zip(rows, logprobs_of(self._policy, rows), strict=True):
                row.old = logprobs


def _minibatches(steps: Steps, config: TrainConfig) -> list[Steps]:
    """Equal cuts of the steps. They are not shuffled: a group's steps repeat each other, and merge if kept together."""
    count = max(config.updates, math.ceil(len(steps) / (config.minibatch_size or len(steps))))
    return [steps[start:end] for start, end in pairwise(len(steps) * cut // count for cut in range(count + 1))]
