"""A pool of environments in a worker process, which is watched for a hang or a death."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, cast

import psutil
from gymnasium.vector.utils import CloudpickleWrapper

from tjpo_gym.errors import WorkerError
from tjpo_gym.rollout.local_pool import Calls, LocalEnvPool, Method

PoolFactory = Callable[[Callable[[object], None]], LocalEnvPool]  # From the function that announces each step.

_SECONDS_TO_CLOSE = 10.0
_SECONDS_BETWEEN_LOOKS = 0.2
_PLACE_BYTES = 4096


class Heartbeat:
    """Records in shared memory which step a worker is in and since when, for the parent to read if it hangs."""

    def __init__(self) -> None:
        self._place = multiprocessing.RawArray("c", _PLACE_BYTES)
        self._time = multiprocessing.RawValue("d")

    def __call__(self, place: object) -> None:
        self._place.raw = str(place).encode(errors="replace")[: _PLACE_BYTES - 1] + b"\0"
        self._time.value = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._time.value

    def __str__(self) -> str:
        return self._place.value.decode(errors="replace")


class WorkerEnvPool:
    def __init__(self, make_pool: PoolFactory, timeout: float) -> None:
        self._pipe, far_end = multiprocessing.Pipe()
        self._heartbeat = Heartbeat()
        self._timeout = timeout
        arguments = (CloudpickleWrapper(cast(Any, make_pool)), far_end, self._heartbeat)
        self._process = multiprocessing.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        far_end.close()

    def send(self, method: Method, calls: Calls, patience: float) -> None:
        self._heartbeat("between two steps")
        with contextlib.suppress(ConnectionError):  # `receive` reports the death.
            self._pipe.send((method, calls, patience))

    def receive(self) -> dict[int, tuple]:
        # A process that the environment started may keep the pipe open after the worker's death.
        while not self._pipe.poll(_SECONDS_BETWEEN_LOOKS) and self._process.is_alive():
            if self._heartbeat.seconds > self._timeout:
                self._kill()
                raise WorkerError(
                    f"an environment worker hung for {self._timeout:g} seconds {self._heartbeat}; "
                    "raise the timeout if it is only slow."
                )
        try:
            answer = self._pipe.recv() if self._pipe.poll() else None
        except (EOFError, OSError):
            answer = None
        if answer is None:
            self._process.join(_SECONDS_TO_CLOSE)
            raise WorkerError(
                f"an environment worker died with exit code {self._process.exitcode} {self._heartbeat}; "
                "use workers=0 to debug it."
            )
        if isinstance(answer, Exception):
            raise answer
        return {index: pickle.loads(result) for index, result in answer.items()}

    def close(self) -> None:
        """Give the worker time to finish its batch and to close each environment, and then end it."""
        self._heartbeat("while it closed")
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send(None)
            while self._process.is_alive() and self._heartbeat.seconds < min(self._timeout, _SECONDS_TO_CLOSE):
                if self._pipe in wait([self._pipe, self._process.sentinel], _SECONDS_BETWEEN_LOOKS):
                    self._pipe.recv_bytes()  # An answer that nobody reads could block it.
        self._kill()
        self._process.join()
        self._pipe.close()

    def _kill(self) -> None:
        if self._process.is_alive():
            _kill_descendants(self._process.pid)
        self._process.kill()


def _kill_descendants(pid: int | None) -> None:
    """End what a worker's environments have started, such as a server, and have not closed."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


def _serve(wrapped: CloudpickleWrapper, pipe: Connection, heartbeat: Heartbeat) -> None:
    make_pool: Any = wrapped.fn
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then closes its workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A fork has the trainer's handler.
    # A daemon may not start processes. The parent still holds it for one, and so does not wait for it at its exit.
    multiprocessing.current_process().daemon = False
    threading.Thread(target=_exit_with_the_parent, daemon=True).start()
    with contextlib.closing(make_pool(heartbeat)) as pool, contextlib.suppress(EOFError, ConnectionError):
        while batch := pipe.recv():
            try:
                pool.send(*batch)
                pipe.send({index: _pickled(result, pool, index) for index, result in pool.receive().items()})
            except Exception as error:
                pipe.send(_portable(error))
    _kill_descendants(os.getpid())


def _pickled(result: Any, pool: LocalEnvPool, index: int) -> bytes:
    with pool.contexts[index]:  # So that an `info` that has no pickle is reported with its step.
        return pickle.dumps(_portable(result) if isinstance(result, Exception) else result)


def _exit_with_the_parent() -> None:
    """End this worker when its parent ends. A forked worker holds both ends of its pipe, so that never tells it."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    _kill_descendants(os.getpid())
    os._exit(1)


def _portable(error: Exception) -> Exception:
    """Make an error that can be pickled, with its traceback as text."""
    note = "In the environment worker:\n" + "".join(traceback.format_exception(error))
    try:
        portable = pickle.loads(pickle.dumps(error))
    except Exception:
        portable = RuntimeError(f"{type(error).__name__}: {error}")
    portable.add_note(note)
    return portable
