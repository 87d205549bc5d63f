"""How diverse a group of episodes is, and how much of that each episode contributes."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from tjpo_gym.errors import InputError, require_choice, require_positive

__all__ = ["Determinantal", "Pairwise"]


class Functional(Protocol):
    def credit(self, descriptors: ArrayLike, /) -> np.ndarray: ...


@dataclass(frozen=True, kw_only=True)
class Pairwise:
    """The mean distance between two episodes of the group.

    >>> round(Pairwise().score([[0, 0], [3, 4], [3, 4]]), 2)
    3.33
    >>> Pairwise().credit([[0, 0], [3, 4], [3, 4]]).tolist()
    [5.0, 2.5, 2.5]
    """

    distance: Literal["euclidean", "cosine"] = "euclidean"

    def __post_init__(self) -> None:
        require_choice("distance", self.distance, ("euclidean", "cosine"))

    def score(self, descriptors: ArrayLike) -> float:
        """Return the mean distance over all pairs of rows of (episodes, axes), or 0 if there is no pair."""
        credit = self.credit(descriptors)
        return float(credit.mean()) if len(credit) else 0.0

    def credit(self, descriptors: ArrayLike) -> np.ndarray:
        """Return each row's mean distance to the others. Standardised, it is the score's leave-one-out change."""
        points = as_matrix(descriptors)
        distances = cdist(points, points) if self.distance == "euclidean" else _cosine_distances(points)
        return distances.sum(axis=1) / max(len(points) - 1, 1)


@dataclass(frozen=True, kw_only=True)
class Determinantal:
    """The log-volume that the group spans: log det(K + eps I), with K = exp(-distance² / (2 bandwidth²))."""

    bandwidth: float = 1.0
    eps: float = 1e-6

    def __post_init__(self) -> None:
        require_positive("bandwidth", self.bandwidth)
        require_positive("eps", self.eps)

    def score(self, descriptors: ArrayLike) -> float:
        return float(np.linalg.slogdet(self._kernel(descriptors)).logabsdet)

    def credit(self, descriptors: ArrayLike) -> np.ndarray:
        """Return the score less the score without each row, which by Cramer's rule needs only one inverse."""
        return -np.log(np.diag(np.linalg.inv(self._kernel(descriptors))))

    def _kernel(self, descriptors: ArrayLike) -> np.ndarray:
        points = as_matrix(descriptors)
        return np.exp(-cdist(points, points, "sqeuclidean") / (2 * self.bandwidth**2)) + self.eps * np.eye(len(points))


def as_matrix(descriptors: ArrayLike) -> np.ndarray:
    points = np.asarray(descriptors, dtype=np.float64)
    if points.ndim != 2:
        raise InputError(f"descriptors must have the shape (episodes, axes); got {points.shape}.")
    if not np.isfinite(points).all():
        raise InputError("descriptors must be finite; got NaN or infinity.")
    return points


def _cosine_distances(points: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(points, axis=1)
    is_zero = norms == 0
    units = points / np.where(is_zero, 1.0, norms)[:, None]
    # Equal to 1 - cos for unit vectors, and exactly 0 for equal ones.
    distances = cdist(units, units, "sqeuclidean") / 2
    distances[is_zero[:, None] != is_zero] = 1.0
    return distances
