"""A host keeps many environments, and calls them in batches."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

import gymnasium

from tjpo_gym.contract.conventions import is_success, is_valid
from tjpo_gym.errors import InputError
from tjpo_gym.rollout.step_context import StepContext

EnvFactory = Callable[[], gymnasium.Env]
Method = Literal["reset", "step"]
Calls = dict[int, Any]  # By member: the keyword arguments of a reset, or an action.


class LocalEnvPool:
    """Makes each member on first use, so that a large batch costs nothing until it is filled."""

    def __init__(self, make_env: EnvFactory, announce: Callable[[object], None] = lambda _: None) -> None:
        self._make_env, self._announce = make_env, announce
        self._envs: dict[int, gymnasium.Env] = {}
        self._places: dict[int, StepContext] = {}

    def send(self, method: Method, calls: Calls) -> None:
        self._request = method, calls

    def receive(self) -> dict[int, tuple]:
        method, calls = self._request
        call = self.step if method == "step" else self.reset
        return {member: call(member, argument) for member, argument in calls.items()}

    def close(self) -> None:
        with ExitStack() as closing:  # One that fails to close does not keep the others open.
            while self._envs:
                closing.callback(self._close_one, self._envs.popitem()[1])

    def reset(self, member: int, arguments: dict[str, Any]) -> tuple:
        place = self._places[member] = StepContext(arguments)
        self._announce(place)
        with place:
            if member not in self._envs:
                self._envs[member] = self._make_new()
            place.start = observation, info = self._envs[member].reset(**arguments)
        return observation, info

    def step(self, member: int, action: Any) -> tuple:
        place = self._places[member]
        place.advance(action)
        self._announce(place)
        with place:
            result = self._envs[member].step(action)
            if not math.isfinite(result[1]):
                raise InputError(f"a reward must be finite; the environment gave {result[1]}.")
            is_success(float(result[1]), result[2], result[4]), is_valid(result[4])  # Here, a wrong flag gets its step.
        return result

    def _close_one(self, env: gymnasium.Env) -> None:
        self._announce("while it closed")
        env.close()

    def _make_new(self) -> gymnasium.Env:
        env = self._make_env()
        if self._envs and env.unwrapped is next(iter(self._envs.values())).unwrapped:
            raise InputError("make_env gave the same environment twice; it must make a new one at each call.")
        return env
