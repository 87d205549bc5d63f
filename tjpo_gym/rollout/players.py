"""Scripted policies, for environments under `ParseAction`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

import gymnasium

from tjpo_gym.contract.conventions import admissible_actions, has_real_tools, listed_actions, optional_attribute
from tjpo_gym.errors import InputError
from tjpo_gym.records import Info, Reply, Turn
from tjpo_gym.replies import TAGS, as_call
from tjpo_gym.rollout.runner import map_turns


def random_player(turns: Sequence[Turn], write: Callable[[str], str] = TAGS.write) -> list[Reply]:
    return [Reply(write(command)) for command in map_turns(_random_command, turns)]


@dataclass(frozen=True, kw_only=True)
class Expert:
    """Follows `ExpertActions`, but plays a random admissible command, if there are any, with probability `noise`."""

    noise: float = 0.0
    write: Callable[[str], str] = TAGS.write

    def __call__(self, turns: Sequence[Turn]) -> list[Reply]:
        return [Reply(self.write(self._command(turn))) for turn in turns]

    def _command(self, turn: Turn) -> str:
        if turn.rng.random() < self.noise:
            forbidden = turn.info.get("forbidden_commands", ())
            candidates = [command for command in listed_actions(turn.info) if command not in forbidden]
            if turn.info.get("has_real_tools"):
                candidates = [command for command in candidates if not as_call(command)]
            if candidates:
                return candidates[turn.rng.integers(len(candidates))]
        return turn.info["expert_action"]


class ExpertActions(gymnasium.Wrapper):
    """Adds `info["expert_action"]`, since a policy cannot reach an environment that lives in a worker."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        if not env.has_wrapper_attr("expert_action"):
            env.close()
            raise InputError(
                "the expert, and so a warm start, needs the environment's expert_action(); "
                "add one, give --warm-start-data or --warm-start-from random, or train with warm_start_steps 0."
            )
        self._expert_action = env.get_wrapper_attr("expert_action")
        self._constraint_matters = optional_attribute(env, "constraint_matters")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, info | self._of_the_expert()

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        added = {"expert_action": ""} if terminated or truncated else self._of_the_expert()
        return observation, reward, terminated, truncated, info | added

    def _of_the_expert(self) -> Info:
        added = {"expert_action": self._expert_action()}
        if has_real_tools(self.env):  # Then no random action may be a call.
            added["has_real_tools"] = True
        return added | {"constraint_matters": self._constraint_matters()} if self._constraint_matters else added


def _random_command(turn: Turn) -> str:
    commands = admissible_actions(turn.info)
    return commands[turn.rng.integers(len(commands))]
