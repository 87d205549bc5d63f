"""The vector environment under `GroupRunner`."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

from tjpo_gym.contract.conventions import snapshot
from tjpo_gym.rollout.local_pool import Calls, EnvFactory, LocalEnvPool, Method
from tjpo_gym.rollout.threaded_pool import ThreadedEnvPool
from tjpo_gym.rollout.worker_pool import PoolFactory, WorkerEnvPool


class VectorEnv:
    """Resets or steps any subset of its environments at once, in this process or in workers that each hold many.

    Gymnasium's vector environments step finished episodes too, take a process for each environment, and cast every
    value in `info` to the type of the first one's.
    """

    def __init__(
        self,
        make_env: EnvFactory,
        *,
        group_size: int = 1,
        workers: int = 0,
        threads: int = 0,
        timeout: float = math.inf,
        returns_errors: bool = False,
    ) -> None:
        make_pool: PoolFactory = partial(LocalEnvPool, make_env)
        if threads or returns_errors:
            options: dict[str, Any] = {"threads": threads or 1, "timeout": timeout, "returns_errors": returns_errors}
            make_pool = partial(ThreadedEnvPool, make_env, **options)
            timeout = 2 * timeout  # The pool notices first.
        self._group_size = group_size
        self._has_threads = threads > 0
        self._pools = [
            WorkerEnvPool(make_pool, timeout) if workers else make_pool(lambda _: None) for _ in range(workers or 1)
        ]

    def call(self, method: Method, calls: Calls, patience: float = math.inf) -> dict[int, Any]:
        """Call a method of the environments that `calls` numbers, and return each one's result or error.

        With threads, one that takes more than `patience` seconds goes on, and a later call returns its result.
        """
        patience = patience if self._has_threads else math.inf
        shares: list[Calls] = [{} for _ in self._pools]
        for index, argument in calls.items():
            # A group stays in one process, so that what its task costs to build can be cached there.
            shares[index // self._group_size % len(shares)][index] = argument
        for pool, share in zip(self._pools, shares, strict=True):
            pool.send(method, share, patience)
        results = {index: result for pool in self._pools for index, result in pool.receive().items()}
        if method == "score":
            return results
        return {i: one if isinstance(one, Exception) else (*one[:-1], snapshot(one[-1])) for i, one in results.items()}

    def close(self) -> None:
        with ExitStack() as closing:
            for pool in self._pools:
                closing.callback(pool.close)
