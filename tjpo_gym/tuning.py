"""Tunes the diversity weight: the most credit under which success stays close to that of a run without it."""

import math
from dataclasses import dataclass

LOWEST, HIGHEST = 0.01, 16.0
_AIM = 0.5  # The share of the allowed drop to aim at. The rest is for noise, and for tasks that are held out.
_MEMORY = 0.1  # The share of the run over which the drop is averaged.
_SPEED = 10.0  # At no drop, the weight's logarithm rises by this much in a whole run.
_FASTEST_FALL = 2.0  # As a multiple of that speed.


@dataclass(frozen=True)
class TunedWeight:
    weight: float
    drop: float = 0.0  # A running mean of the baseline's success less ours, on the same tasks.

    def after(self, drop: float, *, allowed: float, iterations: int) -> "TunedWeight":
        """Take one iteration's drop in success into the mean, and move the weight's logarithm by the slack."""
        mean = self.drop + (drop - self.drop) / max(_MEMORY * iterations, 1)
        slack = min(max(1 - mean / (_AIM * allowed), -_FASTEST_FALL), 1)
        return TunedWeight(min(max(self.weight * math.exp(_SPEED * slack / iterations), LOWEST), HIGHEST), mean)
