"""The vector environment under `GroupRunner`."""

import math
from contextlib import ExitStack

from tjpo_gym.contract.conventions import snapshot
from tjpo_gym.rollout.local_pool import Calls, EnvFactory, LocalEnvPool, Method
from tjpo_gym.rollout.worker_pool import WorkerEnvPool


class VectorEnv:
    """Resets or steps any subset of its environments at once, in this process or in workers that each hold many.

    Gymnasium's vector environments step finished episodes too, take a process for each environment, and cast every
    value in `info` to the type of the first one's.
    """

    def __init__(
        self, make_env: EnvFactory, *, group_size: int = 1, workers: int = 0, timeout: float = math.inf
    ) -> None:
        self._group_size = group_size
        self._pools = [
            WorkerEnvPool(make_env, timeout) if workers else LocalEnvPool(make_env) for _ in range(workers or 1)
        ]

    def call(self, method: Method, calls: Calls) -> dict[int, tuple]:
        """Call `reset` or `step` on the environments that `calls` numbers, and return what each one gave."""
        shares: list[Calls] = [{} for _ in self._pools]
        for index, argument in calls.items():
            # A group stays in one process, so that what its task costs to build can be cached there.
            shares[index // self._group_size % len(shares)][index] = argument
        for pool, share in zip(self._pools, shares, strict=True):
            pool.send(method, share)
        return {i: (*result[:-1], snapshot(result[-1])) for pool in self._pools for i, result in pool.receive().items()}

    def close(self) -> None:
        with ExitStack() as closing:
            for pool in self._pools:
                closing.callback(pool.close)
