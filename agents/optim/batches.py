"""PPO's clipped objective, with a KL penalty and an entropy bonus, on rows that stand for several equal steps."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.policy.base import LanguagePolicy, Sample, TokenizedReply

# In float32, sampler and trainer agree far better than this. In bf16 they do not.
LARGE_GAP = 1e-3
# As in verl, on which GiGPO runs. Without it, one token that has become very unlikely would take over the update.
_MOST_KL = 10.0


@dataclass(slots=True)
class MergedRow:
    """All of a mini-batch's steps with one choice. Clipping treats the two signs differently, so both sums are kept."""

    choice: TokenizedReply
    old: Sequence[float]
    reference: Sequence[float] = ()
    positive_advantage: float = 0.0
    negative_advantage: float = 0.0
    count: int = 0


def merge(steps: Iterable[tuple[Sample, float]], config: TrainConfig) -> list[MergedRow]:
    """The distinct rows that have a gradient."""
    rows: dict[TokenizedReply, MergedRow] = {}
    for (choice, logprobs), advantage in steps:
        row = rows.setdefault(choice, MergedRow(choice, logprobs))
        row.positive_advantage += max(advantage, 0.0)
        row.negative_advantage += min(advantage, 0.0)
        row.count += 1
    regularized = config.kl_weight or config.entropy_weight
    return [
        row
        for row in rows.values()
        if row.choice.num_scored_tokens and (regularized or row.positive_advantage or row.negative_advantage)
    ]


def backward_loss(
    policy: LanguagePolicy, rows: Sequence[MergedRow], config: TrainConfig, *, tokens: int, on_policy: bool
) -> Counter[str]:
    """Add the rows' gradient to the model's, and return sums for the metrics.

    Args:
        tokens: The decided tokens of the whole mini-batch. The loss is a mean over them, however they are cut up.
        on_policy: The weights are still the sampler's, so this pass gives the old log-probabilities, free of the
            rounding that the sampler's batches brought.
    """
    sums: Counter[str] = Counter()
    scores = policy.score([row.choice for row in rows], entropy=bool(config.entropy_weight))
    for indices, logprobs, entropies in scores:
        scored = [rows[index] for index in indices]
        old, positive_advantage, negative_advantage, counts = logprobs.new_tensor(
            [
                (logprob, row.positive_advantage, row.negative_advantage, row.count)
                for row in scored
                for logprob in row.old
            ]
        ).T
        gaps = (logprobs.detach() - old).abs()
        if on_policy:
            old = logprobs.detach()
        ratios = (logprobs - old).exp()
        # min(ratio * A, clipped ratio * A) caps the ratio from above for A > 0, and from below for A < 0.
        objective = positive_advantage * ratios.clamp(max=1 + config.clip) + negative_advantage * ratios.clamp(
            1 - config.clip, config.dual_clip
        )
        objective = objective + config.entropy_weight * counts * entropies
        measures = {"tokens": torch.ones_like(old), "gap": gaps, "clipped": (ratios - 1).abs() > config.clip}
        if config.kl_weight:
            log_ratios = logprobs.new_tensor([value for row in scored for value in row.reference]) - logprobs
            # The first cap keeps exp() finite, since infinity would turn the second one's zero gradient into NaN.
            log_ratios = log_ratios.clamp(max=_MOST_KL)
            measures["kl"] = (log_ratios.exp() - log_ratios - 1).clamp(max=_MOST_KL)
            objective = objective - config.kl_weight * counts * measures["kl"]
        loss = -objective.sum() / tokens
        loss.backward()
        sums.update({"loss": loss.item()} | {name: (counts * value).sum().item() for name, value in measures.items()})
    return sums


@torch.no_grad()
def logprobs_of(policy: LanguagePolicy, rows: Sequence[MergedRow]) -> list[list[float]]:
    found: dict[int, list[float]] = {}
    for indices, logprobs, _ in policy.score([row.choice for row in rows]):
        parts = logprobs.cpu().split([rows[index].choice.num_scored_tokens for index in indices])
        found.update(zip(indices, (part.tolist() for part in parts), strict=True))
    return [found[index] for index in range(len(rows))]
