"""Pays for solving a task in another way than lately."""

from collections import deque
from typing import Any, Literal, SupportsFloat

import gymnasium
import numpy as np

from tjpo_gym.attempts import AttemptReader
from tjpo_gym.contract.conventions import optional_attribute
from tjpo_gym.coverage import RunningCoverage
from tjpo_gym.credits import is_eligible
from tjpo_gym.descriptors import Descriptor, describe_all, require_descriptor
from tjpo_gym.errors import InputError, require_choice, require_integer, require_number
from tjpo_gym.records import Episode, Info
from tjpo_gym.routes import erase_loops
from tjpo_gym.wrappers.descriptor_features import Recording


class DiversityBonus(Recording):
    """Pays a bonus for solving a task in another way than lately, for algorithms without groups.

    Under coverage, a good episode's last reward gains `weight` times the range of the returns, times an even share over
    its strategy's share of the latest good episodes, in any task. Under pairwise, it gains `weight` times the mean
    Euclidean distance from its descriptor to those of the last `recent` episodes of the same task.

    It adds `info["diversity_bonus"]`, and `info["is_success"]`, since the reward no longer tells that. A `TimeLimit`
    must be inside it. An episode with no valid step earns nothing. The arguments from `recent` on are for pairwise.

    Args:
        descriptor: A descriptor, or the name of one that the environment or a `DescriptorFeatures` inside has.
        weight: By default 1, for coverage.
        functional: "coverage" or "pairwise". By default coverage, unless a `weight` is given.
        on_routes: Describe each episode with its loops erased, so that wasted moves earn nothing.
        among_successes: Pay and remember only successes, so that a new way to fail earns nothing.
        max_tasks: Beyond so many tasks, the one that was played longest ago is forgotten.

    >>> from tjpo_gym.templates import Commands
    >>> env = DiversityBonus(gymnasium.make("FrozenLake-v1", max_episode_steps=1), Commands(range(4)), 0.5)
    >>> [(env.reset(), round(env.step(action)[1], 2))[1] for action in (0, 0, 3)]
    [0.0, 0.0, 0.71]
    """

    reads_rewards = True

    def __init__(
        self,
        env: gymnasium.Env,
        descriptor: Descriptor | str,
        weight: float | None = None,
        *,
        functional: Literal["coverage", "pairwise"] | None = None,
        recent: int = 16,
        on_routes: bool = False,
        among_successes: bool = False,
        max_tasks: int = 4096,
    ) -> None:
        super().__init__(env)
        functional = functional or ("coverage" if weight is None else "pairwise")
        require_choice("functional", functional, ("coverage", "pairwise"))
        weight = 1.0 if weight is None else weight
        require_number("weight", weight, 0)
        require_integer("recent", recent, 1)
        require_integer("max_tasks", max_tasks, 1)
        self._name = descriptor if isinstance(descriptor, str) else "of the bonus"
        self._descriptor = _named(env, descriptor) if isinstance(descriptor, str) else descriptor
        require_descriptor(self._name, self._descriptor)
        self._weight = float(weight)
        self._recent = recent
        self._max_tasks = max_tasks
        self._on_routes = on_routes
        self._among_successes = among_successes
        self._coverage = (
            RunningCoverage(AttemptReader(self._descriptor, self._name)) if functional == "coverage" else None
        )
        self._memory: dict[str, deque[np.ndarray]] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        observation, info = super().reset(seed=seed, options=options)
        return observation, info | {"diversity_bonus": 0.0, "is_success": False}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = super().step(action)
        bonus = self._bonus(self._episode_so_far()) if terminated or truncated else 0.0
        info = info | {"diversity_bonus": bonus, "is_success": self._success}
        return observation, float(reward) + bonus, terminated, truncated, info

    def _bonus(self, episode: Episode) -> float:
        if self._coverage:
            return self._weight * self._coverage.bonus(episode)
        episode = erase_loops(episode) if self._on_routes else episode
        if not is_eligible(episode, among_successes=self._among_successes):
            return 0.0
        (point,) = describe_all(self._name, self._descriptor, [episode])
        # Taken out and put back, which keeps the tasks in the order of their last use.
        others = self._memory[episode.task_id] = self._memory.pop(episode.task_id, deque(maxlen=self._recent))
        if len(self._memory) > self._max_tasks:
            del self._memory[next(iter(self._memory))]
        distance = np.linalg.norm(np.array(others) - point, axis=1).mean() if others else 0.0
        others.append(point)
        return self._weight * float(distance)


def _named(env: gymnasium.Env, name: str) -> Descriptor:
    offered = optional_attribute(env, "descriptors") or {}
    if name not in offered:
        raise InputError(
            f"descriptor must be a descriptor, as from tjpo_gym.templates, or one of {list(offered)}; got {name!r}."
        )
    return offered[name]
