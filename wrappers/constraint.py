"""Asks the agent to do without one of its ways."""

from typing import Any, SupportsFloat

from tjpo_gym.contract.conventions import is_success, is_valid
from tjpo_gym.records import Info
from tjpo_gym.wrappers.intervention import Intervention, is_blocked


class Constraint(Intervention):
    """Adds the case's request to the first observation and to `info["task"]`. Nothing stops the agent.

    Once it has given a blocked command, `info["violated"]` is true, and reaching the goal is no success and pays
    nothing. `cases` are by default the environment's `intervention_cases()`.
    """

    reads_rewards = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        self._violated = False
        observation, info = super().reset(seed=seed, options=options)
        return f"{observation} {self.case.request}", info | {"is_success": False}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._violated |= is_blocked(action, self.case) and is_valid(info)
        reached = is_success(float(reward), terminated, info)
        info = self._labelled(info) | {"is_success": reached and not self._violated}
        return observation, 0.0 if reached and self._violated else reward, terminated, truncated, info

    def _labelled(self, info: Info) -> Info:
        task = f"{info.get('task', '')} {self.case.request}".lstrip()
        return super()._labelled(info) | {"task": task, "violated": self._violated}
