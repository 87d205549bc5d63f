"""A pool that steps slow environments at once, each in a thread of its own."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any

from tjpo_gym.errors import WorkerError
from tjpo_gym.rollout.local_pool import Calls, EnvFactory, LocalEnvPool, Method

_SECONDS_TO_CLOSE = 10.0


class _Lane:
    """One environment with its thread. It is a daemon, so that a call that never returns can be left behind."""

    def __init__(self, pool: LocalEnvPool) -> None:
        self.pool = pool
        self._jobs = SimpleQueue[tuple[Callable[[], Any], Future, bool]]()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, job: Callable[[], Any], *, is_last: bool = False) -> Future:
        future = Future[Any]()
        self._jobs.put((job, future, is_last))
        return future

    def _work(self) -> None:
        is_last = False
        while not is_last:
            job, future, is_last = self._jobs.get()
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


class ThreadedEnvPool(LocalEnvPool):
    """Runs up to `threads` calls at once. An environment is opened, called and closed in the same thread.

    With `returns_errors`, a call that raises or outlasts `timeout` gives its error as the result, and its environment
    is replaced.
    """

    def __init__(
        self,
        make_env: EnvFactory,
        announce: Callable[[object], None],
        *,
        threads: int,
        timeout: float,
        returns_errors: bool,
    ) -> None:
        super().__init__(make_env, announce)
        self._threads = threads
        self._timeout = timeout
        self._returns_errors = returns_errors
        self._lanes: dict[int, _Lane] = {}
        self._waiting: deque[tuple[int, Method, Any]] = deque()
        self._running: dict[Future, tuple[int, float]] = {}  # With the environment's index, and the deadline.
        self._closing: list[Future] = []

    def send(self, method: Method, calls: Calls, patience: float = math.inf) -> None:
        self._waiting += [(index, method, argument) for index, argument in calls.items()]
        self._patience = patience

    def receive(self) -> dict[int, Any]:
        results = {}
        end = time.monotonic() + self._patience
        running = self._running
        while self._waiting or running:
            while self._waiting and len(running) < self._threads:
                index, method, argument = self._waiting.popleft()
                if index not in self._lanes:
                    self._lanes[index] = _Lane(LocalEnvPool(self._make_env, self._announce))
                lane = self._lanes[index]
                job = partial(getattr(lane.pool, method), index, argument)
                running[lane.submit(job)] = index, time.monotonic() + self._timeout
            seconds = min(end, *(deadline for _, deadline in running.values())) - time.monotonic()
            wait(running, None if math.isinf(seconds) else seconds, FIRST_COMPLETED)
            for future, (index, deadline) in list(running.items()):
                if future.done() or time.monotonic() >= deadline:
                    del running[future]
                    results[index] = self._result(index, future)
            if time.monotonic() >= end:
                break
        return dict(sorted(results.items()))

    def close(self) -> None:
        self._closing += [lane.submit(lane.pool.close, is_last=True) for lane in self._lanes.values()]
        self._lanes.clear()
        while self._closing:
            done, pending = wait(self._closing, _SECONDS_TO_CLOSE)
            self._closing = list(pending) if done else []  # Those that make no progress are left behind.
            self._announce("while it closed")

    def _result(self, index: int, future: Future) -> Any:
        lane = self._lanes[index]
        is_done = future.done()
        self.contexts |= lane.pool.contexts
        if is_done and future.exception() is None:
            return future.result()
        closing = self._lanes.pop(index).submit(lane.pool.close, is_last=True)
        if is_done:  # A thread that hangs would never get to it.
            self._closing.append(closing)
        cure = "raise the timeout if it is only slow"
        hung = WorkerError(f"an environment hung for {self._timeout:g} seconds {self.contexts.get(index)}; {cure}.")
        error: Any = future.exception() if is_done else hung
        if not self._returns_errors:
            raise error
        return error
