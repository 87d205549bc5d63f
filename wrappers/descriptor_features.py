"""Descriptors of the episode so far, at every step."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from tjpo_gym.conventions import is_success, task_of
from tjpo_gym.descriptors import Descriptor, Frequencies, as_frequencies
from tjpo_gym.errors import InputError
from tjpo_gym.records import Episode, Info, Step


class DescriptorFeatures(gymnasium.Wrapper, RecordConstructorArgs):
    """Adds `info["features"][name]`, this step's vector, and `info["descriptors"][name]`, the episode's so far.

    The features are the step's counts for a `Frequencies` descriptor, and the change in value for any other.

    >>> env = gymnasium.make("tjpo_gym/Sokoban-v0", min_solution_length=4)
    >>> direction = env.get_wrapper_attr("descriptors")["direction"]
    >>> env = DescriptorFeatures(env, {"direction": direction})
    >>> _ = env.reset(seed=0)
    >>> info = [env.step(move) for move in ("up", "up", "left")][-1][4]
    >>> {label: float(share) for label, share in zip(direction.labels, info["descriptors"]["direction"]) if share}
    {'up>up': 0.5, 'up>left': 0.5}
    """

    def __init__(self, env: gymnasium.Env, descriptors: Mapping[str, Descriptor]) -> None:
        RecordConstructorArgs.__init__(self, descriptors=descriptors, _disable_deepcopy=True)
        gymnasium.Wrapper.__init__(self, env)
        for name, descriptor in descriptors.items():
            if not callable(descriptor) or not hasattr(descriptor, "labels"):
                raise InputError(f"descriptor {name!r} must be a callable with `labels`; got {descriptor!r}.")
        self._descriptors = dict(descriptors)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._start = (task_of(observation, info), observation, dict(info))
        self._steps: list[Step] = []
        self._totals = {name: np.zeros(len(descriptor.labels)) for name, descriptor in self._descriptors.items()}
        return observation, info | self._describe(success=False)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps.append(Step(observation, action, float(reward), dict(info)))
        success = is_success(float(reward), terminated, truncated, info)
        return observation, reward, terminated, truncated, info | self._describe(success=success)

    def _describe(self, *, success: bool) -> Info:
        episode = Episode(*self._start, self._steps, success)
        features, values = {}, {}
        for name, descriptor in self._descriptors.items():
            total = self._totals[name]
            if isinstance(descriptor, Frequencies):
                features[name] = descriptor.counts(episode, len(self._steps))
                total += features[name]
                values[name] = as_frequencies(total)
            else:
                values[name] = _checked_value(name, descriptor, episode)
                features[name] = values[name] - total
                total[:] = values[name]
        return {"features": features, "descriptors": values}


def _checked_value(name: str, descriptor: Descriptor, episode: Episode) -> np.ndarray:
    value = np.array(descriptor(episode), dtype=np.float64)
    if value.shape != (len(descriptor.labels),) or not np.isfinite(value).all():
        raise InputError(
            f"descriptor {name!r} must give one finite number for each of its {len(descriptor.labels)} labels; "
            f"at step {len(episode.steps)} of task {episode.task_id!r} it gave {value.tolist()}."
        )
    return value
