"""A pool that steps slow environments at once, each in a thread of its own."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any

from tjpo_gym.errors import WorkerError
from tjpo_gym.rollout.local_pool import EnvFactory, LocalEnvPool

_SECONDS_TO_CLOSE = 10.0


class _Lane:
    """One environment with its thread. It is a daemon, so that a call that never returns can be left behind."""

    def __init__(self, pool: LocalEnvPool) -> None:
        self.pool, self._jobs = pool, SimpleQueue[tuple[Callable[[], Any], Future, bool]]()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, job: Callable[[], Any], *, is_last: bool = False) -> Future:
        self._jobs.put((job, future := Future[Any](), is_last))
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
        self._threads, self._timeout, self._returns_errors = threads, timeout, returns_errors
        self._lanes: dict[int, _Lane] = {}
        self._closing: list[Future] = []

    def receive(self) -> dict[int, Any]:
        method, calls = self._request
        waiting, results = list(calls)[::-1], dict.fromkeys(calls)
        running: dict[Future, tuple[int, float]] = {}  # With the environment's index, and the deadline.
        while waiting or running:
            while waiting and len(running) < self._threads:
                if (index := waiting.pop()) not in self._lanes:
                    self._lanes[index] = _Lane(LocalEnvPool(self._make_env, self._announce))
                lane = self._lanes[index]
                job = partial(getattr(lane.pool, method), index, calls[index])
                running[lane.submit(job)] = index, time.monotonic() + self._timeout
            patience = min(deadline for _, deadline in running.values()) - time.monotonic()
            wait(running, None if math.isinf(patience) else patience, FIRST_COMPLETED)
            for future, (index, deadline) in list(running.items()):
                if future.done() or time.monotonic() >= deadline:
                    del running[future]
                    results[index] = self._result(index, future)
        return results

    def close(self) -> None:
        self._closing += [lane.submit(lane.pool.close, is_last=True) for lane in self._lanes.values()]
        self._lanes, closing, self._closing = {}, self._closing, []
        while (pending := [one for one in closing if not one.done()]) and wait(pending, _SECONDS_TO_CLOSE).done:
            self._announce("while it closed")

    def _result(self, index: int, future: Future) -> Any:
        lane, is_done = self._lanes[index], future.done()
        self.contexts |= lane.pool.contexts
        if is_done and future.exception() is None:
            return future.result()
        closing = self._lanes.pop(index).submit(lane.pool.close, is_last=True)
        self._closing += [closing] * is_done
        cure = "raise the timeout if it is only slow"
        hung = WorkerError(f"an environment hung for {self._timeout:g} seconds {self.contexts.get(index)}; {cure}.")
        error: Any = future.exception() if is_done else hung
        if not self._returns_errors:
            raise error
        return error
