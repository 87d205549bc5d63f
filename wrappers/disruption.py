"""Takes one of the agent's ways away, without telling it."""

import math
from typing import Any, SupportsFloat

from tjpo_gym.contract.conventions import optional_attribute
from tjpo_gym.records import Info
from tjpo_gym.wrappers.intervention import Intervention, is_blocked

REFUSAL = "That is not possible now."


class Disruption(Intervention):
    """Refuses the case's commands, which stay admissible. Trying one costs a step, with `action_valid` false.

    `cases` are by default the environment's `intervention_cases()`.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        observation, self._info = super().reset(seed=seed, options=options)
        # The environment never sees a refused step, so its own count would run late.
        self._steps_left = optional_attribute(self.env, "max_steps") or math.inf
        return observation, self._info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        self._steps_left -= 1
        if is_blocked(action, self.case):
            return REFUSAL, 0.0, False, self._steps_left <= 0, self._info | {"action_valid": False}
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._info = self._labelled(info)
        return observation, reward, terminated, truncated or (self._steps_left <= 0 and not terminated), self._info
