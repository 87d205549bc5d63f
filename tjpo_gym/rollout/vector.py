"""The vector environment under `GroupRunner`."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from tjpo_gym.contract.conventions import snapshot
from tjpo_gym.records import Info
from tjpo_gym.rollout.local_pool import Calls, EnvFactory, LocalEnvPool, Method
from tjpo_gym.rollout.worker_pool import WorkerEnvPool


class LockstepVectorEnv(VectorEnv):
    """Steps only its unfinished members, and hosts many of them in each worker; Gymnasium's classes do neither.

    A finished member is frozen until the next reset: it ignores its action, repeats its observation and flags, and
    pays nothing. Each member's `info` comes back whole in `infos["member"]`, with the usual mask in
    `infos["_member"]`, because Gymnasium's batching casts every value to the type of the first member's.
    It has no spaces, since reading them would take an environment outside the workers.
    """

    def __init__(
        self, make_env: EnvFactory, *, num_envs: int, group_size: int, workers: int, timeout: float = math.inf
    ) -> None:
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self._group_size = group_size
        self._pools: Sequence[LocalEnvPool | WorkerEnvPool] = [
            WorkerEnvPool(make_env, timeout) for _ in range(workers)
        ] or [LocalEnvPool(make_env)]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[tuple, Info]:
        """Start one member for each dict of reset arguments in `options["members"]`; by default all, with `seed`."""
        members = (options or {}).get("members", [{"seed": seed}] * self.num_envs)
        self._observations: list[Any] = [None] * self.num_envs
        self._terminated = np.zeros(self.num_envs, dtype=bool)
        self._truncated = np.arange(self.num_envs) >= len(members)
        infos = {}
        for member, (observation, info) in self._call("reset", dict(enumerate(members))).items():
            self._observations[member], infos[member] = observation, info
        return tuple(self._observations), self._batch(infos)

    def step(self, actions: Sequence[Any]) -> tuple[tuple, np.ndarray, np.ndarray, np.ndarray, Info]:
        unfinished = np.flatnonzero(~(self._terminated | self._truncated)).tolist()
        rewards, infos = np.zeros(self.num_envs), {}
        for member, result in self._call("step", {member: actions[member] for member in unfinished}).items():
            self._observations[member], rewards[member], terminated, truncated, infos[member] = result
            self._terminated[member], self._truncated[member] = terminated, truncated
        return tuple(self._observations), rewards, self._terminated.copy(), self._truncated.copy(), self._batch(infos)

    def close_extras(self, **kwargs: Any) -> None:
        with ExitStack() as closing:
            for pool in self._pools:
                closing.callback(pool.close)

    def _call(self, method: Method, calls: Calls) -> dict[int, tuple]:
        shares: list[Calls] = [{} for _ in self._pools]
        for member, argument in calls.items():
            # A group stays in one process, so that what its task costs to build can be cached there.
            shares[member // self._group_size % len(shares)][member] = argument
        for pool, share in zip(self._pools, shares, strict=True):
            pool.send(method, share)
        return {member: result for pool in self._pools for member, result in pool.receive().items()}

    def _batch(self, infos: dict[int, Info]) -> Info:
        batched, mask = np.full(self.num_envs, None), np.zeros(self.num_envs, dtype=bool)
        for member, info in infos.items():
            batched[member], mask[member] = snapshot(info), True
        return {"member": batched, "_member": mask}
