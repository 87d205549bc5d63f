"""Descriptors: pure functions from an episode to a vector that says how the task was approached."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeGuard

import numpy as np

from tjpo_gym.contract.conventions import without_wrappers
from tjpo_gym.errors import InputError
from tjpo_gym.records import Episode

__all__ = ["Descriptor", "Frequencies"]


class Descriptor(Protocol):
    """A callable from an episode to a vector, with one label for each axis."""

    @property
    def labels(self) -> Sequence[str]: ...

    def __call__(self, episode: Episode, /) -> np.ndarray: ...


class Counts(ABC):
    """A descriptor that counts events. Invalid steps count for nothing."""

    labels: Sequence[str]

    @abstractmethod
    def events(self, episode: Episode, time: int) -> Iterable[int]:
        """Yield the axes that are counted at `time`: 0 is the reset, and t is `episode.steps[t - 1]`."""

    def checked_events(self, episode: Episode, time: int) -> Iterator[int]:
        """Yield the `events` of a valid step, and refuse any that is no axis."""
        if time == 0 or episode.steps[time - 1].valid:
            for axis in self.events(episode, time):
                if not isinstance(axis, int | np.integer) or not 0 <= axis < len(self.labels):
                    raise InputError(
                        f"{type(self).__name__}.events must yield positions in `labels`, from 0 to "
                        f"{len(self.labels) - 1}; {_place(episode)} it gave {axis!r}."
                    )
                yield axis

    def counts(self, episode: Episode, time: int) -> np.ndarray:
        """Count the events at one `time` of the episode, by axis."""
        counts = np.zeros(len(self.labels))
        for axis in self.checked_events(episode, time):
            counts[axis] += 1
        return counts

    def value(self, totals: np.ndarray) -> np.ndarray:
        return totals.copy()

    def __call__(self, episode: Episode) -> np.ndarray:
        totals = np.zeros(len(self.labels))
        for time in range(len(episode.steps) + 1):
            totals += self.counts(episode, time)
        return self.value(totals)


class Frequencies(Counts):
    """A descriptor that counts events and divides by their total. Invalid steps count for nothing."""

    def value(self, totals: np.ndarray) -> np.ndarray:
        return totals / (totals.sum() or 1.0)


def is_incremental(descriptor: Descriptor) -> TypeGuard[Counts]:
    """Say whether a running total of each step's counts gives the descriptor's value."""
    return isinstance(descriptor, Counts) and type(descriptor).__call__ is Counts.__call__


def require_descriptor(name: str, descriptor: object) -> None:
    if not callable(descriptor) or not hasattr(descriptor, "labels"):
        raise InputError(
            f"descriptor {name!r} must be a callable with `labels`; got {descriptor!r}. "
            "tjpo_gym.templates.EpisodeFunction makes one of a plain function."
        )


def describe(name: str, descriptor: Descriptor, episode: Episode) -> np.ndarray:
    """Compute an episode's descriptor. Whatever goes wrong is reported with the task and the step."""
    with locating_errors(name, episode):
        given = descriptor(episode)
    value = as_vector(given)
    if value is None or len(value) != len(descriptor.labels) or not np.isfinite(value).all():
        raise InputError(
            f"descriptor {name!r}{_source(descriptor)} must give one finite number for each of its "
            f"{len(descriptor.labels)} labels; {_place(episode)} it gave {given!r}."
        )
    return value


def describe_all(name: str, descriptor: Descriptor, episodes: Iterable[Episode]) -> np.ndarray:
    """Describe played episodes as an array (episodes, axes)."""
    return np.array([describe(name, descriptor, without_wrappers(episode)) for episode in episodes])


def as_vector(given: Any) -> np.ndarray | None:
    if given is None:  # NumPy would make NaN of it.
        return None
    try:
        value = np.array(given, dtype=np.float64, ndmin=1)
    except (TypeError, ValueError):
        return None
    return value if value.ndim == 1 else None


@contextmanager
def locating_errors(name: str, episode: Episode) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"In descriptor {name!r}, {_place(episode)}.")
        raise


def _place(episode: Episode) -> str:
    return f"at step {len(episode.steps)} of task {episode.task_id!r}"


def _source(descriptor: Descriptor) -> str:
    """Say where a descriptor's code stands, since a wrong value has no traceback."""
    function = getattr(descriptor, "function", descriptor)
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    return f' (File "{code.co_filename}", line {code.co_firstlineno}, in {code.co_name})' if code else ""
