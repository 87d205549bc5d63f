"""What the wrappers that describe episodes have in common: they record the one that is being played."""

from typing import Any, SupportsFloat

import gymnasium

from tjpo_gym.contract.conventions import is_success, snapshot, task_of
from tjpo_gym.records import Episode, Info, Step


class Recording(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._takes_replies = env.has_wrapper_attr("_parses_replies")
        self.last_reply = ("", "")  # The whole reply and its thought, which a `ParseAction` outside sets.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._start = (task_of(observation, info), _kept(observation), self._kept_info(info))
        self._steps: list[Step] = []
        self._success = False
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reply, thought = (action, info["reply_thought"]) if self._takes_replies else self.last_reply
        kept = _kept(observation), _kept(action), float(reward), self._kept_info(info)
        self._steps.append(Step(*kept, reply=reply, thought=thought))
        self._success = is_success(float(reward), terminated, info)
        return observation, reward, terminated, truncated, info

    def _kept_info(self, info: Info) -> Info:
        kept = snapshot(info)
        if not self._takes_replies:  # An environment's own info["action"] is not the command.
            kept.pop("action", None)
        return kept

    def _episode_so_far(self) -> Episode:
        return Episode(*self._start, self._steps, self._success)


def _kept(value: Any) -> Any:
    """Copy a value, since environments and algorithms may refill one array at every step."""
    return value.copy() if hasattr(value, "copy") else value
