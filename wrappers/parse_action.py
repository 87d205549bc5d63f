"""Takes the command out of a model's reply."""

from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from tjpo_gym.conventions import command_in, format_reply
from tjpo_gym.errors import require_number
from tjpo_gym.records import Info
from tjpo_gym.spaces import String


class ParseAction(gymnasium.Wrapper, RecordConstructorArgs):
    """Executes the last `<action>...</action>` of a reply that is outside `<think>...</think>`.

    A reply without one is never executed: the observation and `info` repeat, with zero features. Such a reply, and
    a command that the environment rejects, cost `penalty`. `info["action"]` is the executed command, or empty.
    Put a `TimeLimit` outside this wrapper, or the episode of a model that never gives a command will not end.

    >>> env = ParseAction(gymnasium.make("tjpo_gym/Sokoban-v0"))
    >>> _ = env.reset(seed=0)
    >>> [env.step(reply)[4]["action"] for reply in ("<think>Hm.</think><action>up</action>", "up")]
    ['up', '']
    """

    _parses_replies = True

    def __init__(self, env: gymnasium.Env, *, penalty: float = 0.1) -> None:
        RecordConstructorArgs.__init__(self, penalty=penalty)
        gymnasium.Wrapper.__init__(self, env)
        require_number("penalty", penalty, 0)
        self._penalty = float(penalty)
        commands = env.action_space.examples if isinstance(env.action_space, String) else ("",)
        self.action_space = String(examples=[format_reply(command) for command in commands])
        self._last: tuple[Any, Info] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        observation, info = self._last = self.env.reset(seed=seed, options=options)
        return observation, info | {"action": "", "action_valid": True}

    def step(self, action: str) -> tuple[Any, float, bool, bool, Info]:
        if self._last is None:
            raise gymnasium.error.ResetNeeded("call reset() before step().")
        command = command_in(action)
        if command:
            observation, reward, terminated, truncated, info = self.env.step(command)
            self._last = observation, info
        else:
            observation, info = deepcopy(self._last)
            reward, terminated, truncated = 0.0, False, False
            if "features" in info:
                info["features"] = {name: np.zeros_like(vector) for name, vector in info["features"].items()}
        valid = bool(command and info.get("action_valid", True))
        reward = float(reward) if valid else float(reward) - self._penalty
        return observation, reward, terminated, truncated, info | {"action": command, "action_valid": valid}
