"""Lets a share of the training tasks ask the agent to do without one of its strategies."""

import inspect
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Info, InterventionCase
from tjpo_gym.wrappers.constraint import Constraint
from tjpo_gym.wrappers.intervention import is_blocked


class Requests(gymnasium.Wrapper):
    """With probability `rate`, a reset starts one of the `cases` under a `Constraint`, in place of an ordinary task."""

    def __init__(self, env: gymnasium.Env, rate: float, cases: Sequence[InterventionCase]) -> None:
        super().__init__(env)
        self._rate, self._constraint, self._rng = rate, Constraint(env, cases=cases), np.random.default_rng()
        self._playing = env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        if seed is not None:
            self._rng = np.random.default_rng(derive_seed("request", seed))
        asks = self._rng.random() < self._rate and not (options or {}).get("task_id")
        self._playing, self._steps = self._constraint if asks else self.env, 0
        observation, info = self._playing.reset(seed=seed, options=options)
        return observation, self._labelled(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        self._steps += 1
        observation, reward, terminated, truncated, info = self._playing.step(action)
        return observation, reward, terminated, truncated, self._labelled(info)

    def expert_action(self) -> str:
        """Obey the request: by the environment's expert if it takes `avoid`, and else by the case's plan."""
        advise = self.env.get_wrapper_attr("expert_action")
        if self._playing is self.env:
            return advise()
        case = self._constraint.case
        if "avoid" in inspect.signature(advise).parameters:
            return advise(avoid=case.commands)
        return case.plan[min(self._steps, len(case.plan) - 1)]

    def request_matters(self) -> bool:
        """Say whether an expert that had not read the request would now disobey it."""
        asks = self._playing is not self.env
        return asks and is_blocked(self.env.get_wrapper_attr("expert_action")(), self._constraint.case)

    def _labelled(self, info: Info) -> Info:
        """Tell a noisy expert what it must not slip into, since a lost episode would be left out of the warm start."""
        return info if self._playing is self.env else info | {"forbidden_commands": self._constraint.case.commands}
