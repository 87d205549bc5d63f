"""A pool of environments in this process, whose errors name the task and the step."""

import math
import reprlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

import gymnasium

from tjpo_gym.contract.conventions import as_flag, is_success, is_valid, task_of
from tjpo_gym.errors import InputError, WorkerError
from tjpo_gym.records import Info
from tjpo_gym.rollout.scoring import TRANSCRIPT, can_score_later

EnvFactory = Callable[[], gymnasium.Env]
Method = Literal["reset", "step", "score"]
Calls = dict[int, Any]  # By the environment's index: the keyword arguments of a reset, an action, or a group to score.

_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


class StepContext:
    """The task and step that an environment is at. As a context, it adds them to any exception."""

    def __init__(self, reset_arguments: dict[str, Any], start: tuple[Any, Info] | None = None, step: int = 0) -> None:
        self._reset_arguments = reset_arguments
        self.start = start
        self._step = step
        self._action = None
        self.is_opening = False

    def advance(self, action: Any) -> None:
        self._step = self._step + 1
        self._action = action

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, SystemExit):  # With the status 0, it would pass for the end of a run.
            raise WorkerError(f"the environment called exit({error.code!r}) {self}.") from error
        if type(error) is InputError:  # The command shows only its message.
            error.args = error.args if self.is_opening else (f"{error} This happened {self}.",)
        elif isinstance(error, Exception):
            error.add_note(f"This happened {self}.")

    def __str__(self) -> str:
        reset = f"reset({', '.join(f'{name}={value!r}' for name, value in self._reset_arguments.items())})"
        if self.start is None:
            return f"at step 0 of the task that {reset} starts"
        task = f"task {_SHORT.repr(task_of(*self.start))}, which {reset} starts"
        action = "" if self._action is None else f", on the action {_SHORT.repr(self._action)}"
        return f"at step {self._step} of {task}{action}"


class _ScoringContext(StepContext):
    def __init__(self, task_id: str) -> None:
        super().__init__({})
        self._task_id = task_id

    def __str__(self) -> str:
        return f"while the episodes of task {_SHORT.repr(self._task_id)} were scored"


class LocalEnvPool:
    """Holds numbered environments, and opens each on first use, so that a large batch costs nothing until filled."""

    def __init__(self, make_env: EnvFactory, announce: Callable[[object], None] = lambda _: None) -> None:
        self._make_env = make_env
        self._announce = announce
        self._envs: dict[int, gymnasium.Env] = {}
        self.contexts: dict[int, StepContext] = {}
        self._scores_later: dict[int, bool] = {}

    def send(self, method: Method, calls: Calls, patience: float = math.inf) -> None:
        """Begin calls. After `patience` seconds, a pool with threads gives the results that it has so far."""
        self._pending = method, calls

    def receive(self) -> dict[int, Any]:
        method, calls = self._pending
        if method == "score":  # All are started first, so that asynchronous rewards run together.
            started = {index: self._start_scoring(index, *argument) for index, argument in calls.items()}
            return {index: finish() for index, finish in started.items()}
        return {index: getattr(self, method)(index, argument) for index, argument in calls.items()}

    def close(self) -> None:
        with ExitStack() as closing:  # One that fails to close does not keep the others open.
            while self._envs:
                closing.callback(self._close_one, self._envs.popitem()[1])

    def reset(self, index: int, arguments: dict[str, Any]) -> tuple:
        arguments = dict(arguments)
        rollout = arguments.pop("rollout", None)
        context = StepContext(arguments)
        self.contexts[index] = context
        self._announce(context)
        with context:
            env = self._opened(index)
            if env.has_wrapper_attr("rollout_number"):  # `Ways` chooses its tag by it.
                env.set_wrapper_attr("rollout_number", rollout)
            context.start = observation, info = env.reset(**arguments)
            if self._scores_later[index]:
                env.set_wrapper_attr("scores_later", True)
        return observation, info

    def step(self, index: int, action: Any) -> tuple:
        context = self.contexts[index]
        context.advance(action)
        self._announce(context)
        with context:
            observation, reward, terminated, truncated, info = self._envs[index].step(action)
            if not math.isfinite(reward):
                raise InputError(f"a reward must be finite; the environment gave {reward}.")
            # The flags are read here so that a wrong one is reported with its step.
            is_success(float(reward), as_flag("terminated", terminated), info)
            has_ended = as_flag("truncated", truncated) or terminated
            is_valid(info)
            if self._scores_later[index] and has_ended:
                info = {TRANSCRIPT: self._envs[index].get_wrapper_attr("transcript")()} | info
        return observation, reward, terminated, truncated, info

    def score(self, index: int, group: tuple) -> list:
        return self._start_scoring(index, *group)()

    def _start_scoring(self, index: int, task_id: str, *arguments: Any) -> Callable[[], list]:
        context = self.contexts[index] = _ScoringContext(task_id)
        self._announce(context)
        with context:
            scores = self._opened(index).get_wrapper_attr("score_group")(*arguments)

        def finish() -> list:
            self._announce(context)
            with context:
                return scores()

        return finish

    def _opened(self, index: int) -> gymnasium.Env:
        if index not in self._envs:
            self.contexts[index].is_opening = True
            self._envs[index] = self._make_new()
            self._scores_later[index] = can_score_later(self._envs[index])
            self.contexts[index].is_opening = False
        return self._envs[index]

    def _close_one(self, env: gymnasium.Env) -> None:
        self._announce("while it closed")
        env.close()

    def _make_new(self) -> gymnasium.Env:
        env = self._make_env()
        if self._envs and env.unwrapped is next(iter(self._envs.values())).unwrapped:
            raise InputError("make_env gave the same environment twice; it must make a new one at each call.")
        return env
