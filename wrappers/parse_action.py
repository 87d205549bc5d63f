"""Takes the command out of a model's reply."""

from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from tjpo_gym.contract.conventions import command_in, format_reply, is_valid
from tjpo_gym.errors import require_number
from tjpo_gym.records import Info
from tjpo_gym.spaces import String


class ParseAction(gymnasium.Wrapper, RecordConstructorArgs):
    """Executes the last `<action>...</action>` of a reply that is outside `<think>...</think>`.

    A reply without one is never executed: the observation and `info` repeat, with zero features. Such a reply, and
    a command that the environment rejects, cost `penalty`. `info["action"]` is the executed command, or empty, and
    `info["action_penalty"]` the penalty that was taken off the reward.
    Put a `TimeLimit` outside this wrapper, or the episode of a model that never gives a command will not end.

    Args:
        penalize_rejected: Whether a well-formed reply whose command is rejected costs the penalty.
        require_thought: A reply without a thought costs the penalty too, though its command is executed.
        lowercase: Execute commands in lower case.
        no_action_cost: What a reply without a command pays besides the penalty, in place of the environment's step.

    >>> env = ParseAction(gymnasium.make("tjpo_gym/Sokoban-v0"))
    >>> _ = env.reset(seed=0)
    >>> [env.step(reply)[4]["action"] for reply in ("<think>Hm.</think><action>up</action>", "up")]
    ['up', '']
    """

    _parses_replies = True

    def __init__(
        self,
        env: gymnasium.Env,
        *,
        penalty: float = 0.1,
        penalize_rejected: bool = True,
        require_thought: bool = False,
        lowercase: bool = False,
        no_action_cost: float = 0.0,
    ) -> None:
        switches = {"penalize_rejected": penalize_rejected, "require_thought": require_thought, "lowercase": lowercase}
        RecordConstructorArgs.__init__(self, penalty=penalty, no_action_cost=no_action_cost, **switches)
        gymnasium.Wrapper.__init__(self, env)
        require_number("penalty", penalty, 0)
        require_number("no_action_cost", no_action_cost, 0)
        self._penalty, self._no_action_cost = float(penalty), float(no_action_cost)
        self._penalize_rejected, self._require_thought, self._lowercase = penalize_rejected, require_thought, lowercase
        commands = env.action_space.examples if isinstance(env.action_space, String) else ("",)
        self.action_space = String(examples=[format_reply(command) for command in commands])
        self._last: tuple[Any, Info] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        observation, info = self._last = self.env.reset(seed=seed, options=options)
        return observation, info | {"action": "", "action_valid": True, "action_penalty": 0.0}

    def step(self, action: str) -> tuple[Any, float, bool, bool, Info]:
        if self._last is None:
            raise gymnasium.error.ResetNeeded("call reset() before step().")
        command = command_in(action).lower() if self._lowercase else command_in(action)
        if command:
            observation, reward, terminated, truncated, info = self.env.step(command)
            self._last = observation, info
        else:
            observation, info = deepcopy(self._last)
            reward, terminated, truncated = 0.0 - self._no_action_cost, False, False
            if "features" in info:
                info["features"] = {name: np.zeros_like(vector) for name, vector in info["features"].items()}
        valid = bool(command) and is_valid(info)
        well_formed = command and (not self._require_thought or "</think>" in action.partition("<think>")[2])
        penalty = 0.0 if well_formed and (valid or not self._penalize_rejected) else self._penalty
        info = info | {"action": command, "action_valid": valid, "action_penalty": penalty}
        return observation, float(reward) - penalty, terminated, truncated, info
