"""Lets a scripted player go through an environment's motions without running the user's tools or reward functions."""

import math
from string import ascii_uppercase
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from tjpo_gym.contract.conventions import has_real_tools, is_dataset, is_program, listed_actions
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Info
from tjpo_gym.replies import as_call

_CALLS_OF_A_PROGRAM = 3  # It never sees them, so its own limit cannot act.
_FAILURE = "Error: the call failed."


class DryRun(gymnasium.Wrapper):
    """Answers each tool call with a made-up value, and ends the episode at any other text that is not admissible.

    It changes nothing for an environment with no real tools and no reward functions. With `scores`, an answer does
    reach a dataset's reward functions.
    """

    def __init__(self, env: gymnasium.Env, *, scores: bool = False) -> None:
        super().__init__(env)
        self._is_dataset = is_dataset(env)
        self._passes_answers = scores and self._is_dataset
        if not scores:
            self.score_group = None  # This hides the dataset's from the runner.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        observation, self._info = self.env.reset(seed=seed, options=options)
        self._is_dry = self._is_dataset or has_real_tools(self.env)
        self._is_program = is_program(self.env)
        self._calls_left = _CALLS_OF_A_PROGRAM if self._is_program else math.inf
        self._rng = np.random.default_rng(derive_seed("dry run", seed))
        return observation, self._info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        if self._is_dry and as_call(action):
            self._calls_left -= 1
            # Taught on results alone, a model would copy the last one into any call, and never try a second tool.
            has_failed = self._is_program and self._rng.random() < 0.5
            return _FAILURE if has_failed else self._made_up_value(), 0.0, False, self._calls_left <= 0, self._info
        if self._is_dry and not self._passes_answers and action not in listed_actions(self._info):
            return "", 0.0, True, False, self._info
        observation, reward, terminated, truncated, self._info = self.env.step(action)
        return observation, reward, terminated, truncated, self._info

    def _made_up_value(self) -> str:
        """Make a number or an id, which a random warm start then teaches the model to copy."""
        number = str(self._rng.integers(10 ** self._rng.integers(1, 5)))
        return number if self._rng.random() < 0.5 else self._rng.choice(list(ascii_uppercase)) + number
