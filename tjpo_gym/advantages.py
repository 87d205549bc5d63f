"""GRPO, GiGPO and TJPO advantages for one group of episodes.

`rewards[i][t]` is the reward of step t of episode i, and `anchors[i][t]` names the state in which that step was
taken. Each estimator returns one float64 array of step advantages for each episode.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tjpo_gym.diversity import Functional, Pairwise, as_matrix
from tjpo_gym.errors import InputError, require_choice, require_number

__all__ = ["gigpo", "grpo", "tjpo"]

Rewards = Sequence[Sequence[float] | np.ndarray]
Anchors = Sequence[Sequence[Hashable]]
Advantages = list[np.ndarray]
Normalize = Literal["mean", "mean_std"]
EpisodeStats = Literal["episodes", "steps"]

_TIE_TOLERANCE = 1e-8
_DEVIATION_FLOOR = 1e-6
# Two episodes are equally far from each other, so it takes three for one to stand out.
_FEWEST_FOR_CREDIT = 3
_PAIRWISE = Pairwise()


def grpo(
    rewards: Rewards, *, normalize: Normalize = "mean_std", episode_stats: EpisodeStats = "episodes"
) -> Advantages:
    """Each episode's total reward, normalised within the group.

    >>> grpo([[0, 3], [1]], normalize="mean")
    [array([1., 1.]), array([-1.])]
    """
    require_choice("normalize", normalize, ("mean", "mean_std"))
    require_choice("episode_stats", episode_stats, ("episodes", "steps"))
    episodes = _as_arrays(rewards)
    totals = np.array([episode.sum() for episode in episodes])
    lengths = [len(episode) for episode in episodes]
    population = np.repeat(totals, lengths) if episode_stats == "steps" else totals
    return _spread(_normalized(totals, population, normalize), lengths)


def gigpo(
    rewards: Rewards,
    anchors: Anchors,
    *,
    gamma: float = 0.95,
    step_weight: float = 1.0,
    normalize: Normalize = "mean_std",
    episode_stats: EpisodeStats = "steps",
) -> Advantages:
    """GRPO, plus each step's discounted return normalised among the steps taken in the same anchor state."""
    return add_terms(
        grpo(rewards, normalize=normalize, episode_stats=episode_stats),
        step_term(rewards, anchors, gamma=gamma, weight=step_weight, normalize=normalize),
    )


def tjpo(
    rewards: Rewards,
    anchors: Anchors,
    descriptors: ArrayLike,
    *,
    diversity_weight: float = 0.5,
    functional: Functional = _PAIRWISE,
    eligible: Sequence[bool] | np.ndarray | None = None,
    gamma: float = 0.95,
    step_weight: float = 1.0,
    normalize: Normalize = "mean_std",
    episode_stats: EpisodeStats = "steps",
) -> Advantages:
    """GiGPO, plus each episode's standardised contribution to the diversity of the group.

    An episode that is not `eligible` gets no credit and is left out of the others' credit.
    """
    return add_terms(
        gigpo(rewards, anchors, gamma=gamma, step_weight=step_weight, normalize=normalize, episode_stats=episode_stats),
        diversity_term(rewards, descriptors, weight=diversity_weight, functional=functional, eligible=eligible),
    )


def step_term(rewards: Rewards, anchors: Anchors, *, gamma: float, weight: float, normalize: Normalize) -> Advantages:
    require_number("gamma", gamma, 0, 1)
    require_number("step_weight", weight, 0)
    episodes = _as_arrays(rewards)
    lengths, anchor_lengths = [len(episode) for episode in episodes], [len(keys) for keys in anchors]
    if lengths != anchor_lengths:
        raise InputError(f"anchors needs one key for each reward, so lengths {lengths}; got {anchor_lengths}.")

    steps_by_anchor = defaultdict(list)
    for index, anchor in enumerate(anchor for keys in anchors for anchor in keys):
        steps_by_anchor[anchor].append(index)
    returns = np.array([value for episode in episodes for value in _discounted_returns(episode, gamma)])
    term = np.zeros(len(returns))
    for steps in steps_by_anchor.values():
        term[steps] = weight * _normalized(returns[steps], returns[steps], normalize)
    return [term[end - length : end] for length, end in zip(lengths, accumulate(lengths), strict=True)]


def diversity_term(
    rewards: Rewards,
    descriptors: ArrayLike,
    *,
    weight: float,
    functional: Functional,
    eligible: Sequence[bool] | np.ndarray | None,
) -> Advantages:
    require_number("diversity_weight", weight, 0)
    lengths = [len(episode) for episode in rewards]
    points = as_matrix(descriptors)
    included = np.ones(len(lengths), dtype=bool) if eligible is None else np.asarray(eligible, dtype=bool)
    for name, rows in (("descriptors", len(points)), ("eligible", len(included))):
        if rows != len(lengths):
            raise InputError(f"{name} needs one entry for each of the {len(lengths)} episodes; got {rows}.")

    term = np.zeros(len(lengths))
    if included.sum() >= _FEWEST_FOR_CREDIT:
        credit = functional.credit(points[included])
        term[included] = weight * _normalized(credit, credit, "mean_std")
    return _spread(term, lengths)


def add_terms(*terms: Advantages) -> Advantages:
    return [sum(parts[1:], start=parts[0]) for parts in zip(*terms, strict=True)]


def _normalized(values: np.ndarray, population: np.ndarray, normalize: Normalize) -> np.ndarray:
    if len(population) < 2:
        return np.zeros(len(values))
    low, high = population.min(), population.max()
    # Rounding noise in a tie would otherwise be blown up to the size of a real advantage.
    if high - low <= _TIE_TOLERANCE * max(1.0, abs(low), abs(high)):
        return np.zeros(len(values))
    centred = values - population.mean()
    return centred / (population.std(ddof=1) + _DEVIATION_FLOOR) if normalize == "mean_std" else centred


def _discounted_returns(rewards: np.ndarray, gamma: float) -> list[float]:
    return list(accumulate(reversed(rewards.tolist()), lambda later, reward: reward + gamma * later))[::-1]


def _spread(values: np.ndarray, lengths: Sequence[int]) -> Advantages:
    return [np.full(length, value) for value, length in zip(values, lengths, strict=True)]


def _as_arrays(rewards: Rewards) -> list[np.ndarray]:
    episodes = [np.asarray(episode, dtype=np.float64) for episode in rewards]
    for index, episode in enumerate(episodes):
        if episode.ndim != 1 or not np.isfinite(episode).all():
            raise InputError(f"rewards[{index}] must be a list of finite step rewards; got {episode.tolist()}.")
    return episodes
