"""Hosts keep many environments each, in this process or in a worker, and call them in batches."""

import contextlib
import math
import multiprocessing
import multiprocessing.connection
import pickle
import signal
import traceback
from collections.abc import Callable
from typing import Any, Literal

import gymnasium
from gymnasium.vector.utils import CloudpickleWrapper

from tjpo_gym.errors import InputError
from tjpo_gym.place import Place

EnvFactory = Callable[[], gymnasium.Env]
Method = Literal["reset", "step"]
Calls = dict[int, Any]  # By member: the keyword arguments of a reset, or an action.

_SECONDS_TO_CLOSE = 2.0


class LocalHost:
    """Makes each member on first use, so that a large batch costs nothing until it is filled."""

    def __init__(self, make_env: EnvFactory) -> None:
        self._make_env = make_env
        self._envs: dict[int, gymnasium.Env] = {}
        self._places: dict[int, Place] = {}

    def send(self, method: Method, calls: Calls) -> None:
        self._request = method, calls

    def receive(self) -> dict[int, tuple]:
        method, calls = self._request
        call = self.step if method == "step" else self.reset
        return {member: call(member, argument) for member, argument in calls.items()}

    def close(self) -> None:
        while self._envs:
            self._envs.popitem()[1].close()

    def reset(self, member: int, arguments: dict[str, Any]) -> tuple:
        if member not in self._envs:
            self._envs[member] = self._make_new()
        place = self._places[member] = Place(arguments)
        with place:
            place.start = observation, info = self._envs[member].reset(**arguments)
        return observation, info

    def step(self, member: int, action: Any) -> tuple:
        place = self._places[member]
        place.advance(action)
        with place:
            result = self._envs[member].step(action)
            if not math.isfinite(result[1]):
                raise InputError(f"a reward must be finite; the environment gave {result[1]} {place}.")
        return result

    def _make_new(self) -> gymnasium.Env:
        env = self._make_env()
        if self._envs and env.unwrapped is next(iter(self._envs.values())).unwrapped:
            raise InputError("make_env gave the same environment twice; it must make a new one at each call.")
        return env


class WorkerHost:
    """A `LocalHost` in a process of its own."""

    def __init__(self, make_env: EnvFactory) -> None:
        self._pipe, far_end = multiprocessing.Pipe()
        self._process = multiprocessing.Process(
            target=_serve, args=(CloudpickleWrapper(make_env), far_end), daemon=True
        )
        self._process.start()
        far_end.close()

    def send(self, method: Method, calls: Calls) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports the death.
            self._pipe.send((method, calls))

    def receive(self) -> dict[int, tuple]:
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(_SECONDS_TO_CLOSE)
            raise RuntimeError(
                f"an environment worker died with exit code {self._process.exitcode}; use workers=0 to debug it."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._pipe.send(None)
        self._process.join(_SECONDS_TO_CLOSE)
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(make_env: EnvFactory, pipe: multiprocessing.connection.Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then closes its workers.
    parent = multiprocessing.parent_process()
    assert parent is not None
    with contextlib.closing(LocalHost(make_env)) as host, contextlib.suppress(EOFError, ConnectionError):
        # A forked worker holds both ends of its pipe, so only the sentinel tells it that the parent was killed.
        while pipe in multiprocessing.connection.wait([pipe, parent.sentinel]) and (request := pipe.recv()):
            try:
                host.send(*request)
                pipe.send(host.receive())
            except Exception as error:
                pipe.send(_portable(error))


def _portable(error: Exception) -> Exception:
    """The error with its traceback as text, since a traceback cannot be pickled and some errors cannot either."""
    note = "In the environment worker:\n" + "".join(traceback.format_exception(error))
    try:
        portable = pickle.loads(pickle.dumps(error))
    except Exception:
        portable = RuntimeError(f"{type(error).__name__}: {error}")
    portable.add_note(note)
    return portable
