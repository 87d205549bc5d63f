"""PPO's clipped objective, with a KL penalty and an entropy bonus, on rows that stand for several equal steps."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.policy.base import Choice, LanguagePolicy, Sample

# In float32, sampler and trainer agree far better than this. In bf16 they do not.
LARGE_GAP = 1e-3
# As in verl, on which GiGPO runs. Without it, one token that has become very unlikely would take over the update.
_MOST_KL = 10.0


@dataclass(slots=True)
class MergedRow:
    """All of a mini-batch's steps with one choice. Clipping treats the two signs differently, so both sums are kept."""

    choice: Choice
    old: Sequence[float]
    reference: Sequence[float] = ()
    gains: float = 0.0
    losses: float = 0.0
    count: int = 0


def merge(steps: Iterable[tuple[Sample, float]], config: TrainConfig) -> list[MergedRow]:
    """The distinct rows that have a gradient."""
    rows: dict[Choice, MergedRow] = {}
    for (choice, log_probs), advantage in steps:
        row = rows.setdefault(choice, MergedRow(choice, log_probs))
        row.gains += max(advantage, 0.0)
        row.losses += min(advantage, 0.0)
        row.count += 1
    regularized = config.kl_weight or config.entropy_weight
    return [row for row in rows.values() if row.choice.decided and (regularized or row.gains or row.losses)]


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
    for indices, log_probs, entropies in scores:
        scored = [rows[index] for index in indices]
        old, gains, losses, counts = log_probs.new_tensor(
            [(log_prob, row.gains, row.losses, row.count) for row in scored for log_prob in row.old]
        ).T
        gaps = (log_probs.detach() - old).abs()
        if on_policy:
            old = log_probs.detach()
        ratios = (log_probs - old).exp()
        # min(ratio * A, clipped ratio * A) caps the ratio from above for A > 0, and from below for A < 0.
        objective = gains * ratios.clamp(max=1 + config.clip) + losses * ratios.clamp(1 - config.clip, config.dual_clip)
        objective = objective + config.entropy_weight * counts * entropies
        measures = {"tokens": torch.ones_like(old), "gap": gaps, "clipped": (ratios - 1).abs() > config.clip}
        if config.kl_weight:
            log_ratios = log_probs.new_tensor([value for row in scored for value in row.reference]) - log_probs
            # The first cap keeps exp() finite, since infinity would turn the second one's zero gradient into NaN.
            log_ratios = log_ratios.clamp(max=_MOST_KL)
            measures["kl"] = (log_ratios.exp() - log_ratios - 1).clamp(max=_MOST_KL)
            objective = objective - config.kl_weight * counts * measures["kl"]
        loss = -objective.sum() / tokens
        loss.backward()
        sums.update({"loss": loss.item()} | {name: (counts * value).sum().item() for name, value in measures.items()})
    return sums


@torch.no_grad()
def log_probs_of(policy: LanguagePolicy, rows: Sequence[MergedRow]) -> list[list[float]]:
    found: dict[int, list[float]] = {}
    for indices, log_probs, _ in policy.score([row.choice for row in rows]):
        parts = log_probs.cpu().split([rows[index].choice.decided for index in indices])
        found.update(zip(indices, (part.tolist() for part in parts), strict=True))
    return [found[index] for index in range(len(rows))]
