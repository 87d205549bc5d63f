"""Descriptors: pure functions from an episode to a vector that says how the task was approached."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from tjpo_gym.records import Episode

__all__ = ["Descriptor", "Frequencies"]


class Descriptor(Protocol):
    """A callable from an episode to a vector, with one label for each axis."""

    @property
    def labels(self) -> Sequence[str]: ...

    def __call__(self, episode: Episode, /) -> np.ndarray: ...


class Frequencies(ABC):
    """A descriptor that counts events and divides by their total. Invalid steps count for nothing."""

    labels: Sequence[str]

    @abstractmethod
    def events(self, episode: Episode, time: int) -> Iterable[int]:
        """The axes that are counted at `time`: 0 is the reset, and t is `episode.steps[t - 1]`."""

    def counts(self, episode: Episode, time: int) -> np.ndarray:
        """The features of one moment of the episode."""
        counts = np.zeros(len(self.labels))
        if time == 0 or episode.steps[time - 1].valid:
            for axis in self.events(episode, time):
                counts[axis] += 1
        return counts

    def __call__(self, episode: Episode) -> np.ndarray:
        return as_frequencies(np.sum([self.counts(episode, time) for time in range(len(episode.steps) + 1)], axis=0))


def as_frequencies(counts: np.ndarray) -> np.ndarray:
    return counts / (counts.sum() or 1.0)
