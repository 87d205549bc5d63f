"""PPO's clipped objective, with equal rows merged."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from tjpo_gym.agents.policy import LanguagePolicy, Sample


def backward_policy_loss(
    policy: LanguagePolicy, batch: Sequence[tuple[Sample, float]], *, clip: float, entropy_weight: float
) -> dict[str, float]:
    """Add the gradient of a mini-batch of (sample, advantage) to the model's, and return its metrics.

    The loss is a mean over the tokens that had an alternative, however the batch is cut into passes.
    """
    tokens = sum(len(sample.log_probs) for sample, _ in batch)
    rows = {sample: sums for sample, sums in _merge(batch).items() if entropy_weight or any(sums[:2])}
    samples = list(rows)
    total_loss = 0.0
    for indices, log_probs, entropies in policy.score([sample.choice for sample in samples]):
        old, gains, losses, counts = torch.tensor(
            [(log_prob, *rows[samples[index]]) for index in indices for log_prob in samples[index].log_probs],
            device=log_probs.device,
        ).T
        ratios = (log_probs - old).exp()
        # min(ratio * A, clipped ratio * A) caps the ratio from above for A > 0, and from below for A < 0.
        objective = gains * ratios.clamp(max=1 + clip) + losses * ratios.clamp(min=1 - clip)
        loss = -(objective + entropy_weight * counts * entropies).sum() / tokens
        loss.backward()
        total_loss += loss.item()
    return {"loss": total_loss, "merged_rows": len(rows)}


def _merge(batch: Iterable[tuple[Sample, float]]) -> dict[Sample, list[float]]:
    """For each distinct sample: the sum of its positive advantages, that of its negative ones, and its count.

    Clipping treats the two signs differently, so one sum would not be exact.
    """
    rows: dict[Sample, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for sample, advantage in batch:
        row = rows[sample]
        row[0] += max(advantage, 0.0)
        row[1] += min(advantage, 0.0)
        row[2] += 1
    return rows
