"""Data parallelism among the processes that torchrun starts. With one process, nothing here has any effect."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import distributed

from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.policy.base import TokenizedReply
from tjpo_gym.errors import InputError
from tjpo_gym.records import Group

Item = TypeVar("Item")

_TIMEOUT = timedelta(hours=2)  # A process whose episodes end early waits for the longest ones of another.


class DataParallel:
    """Each process holds the whole model. The methods that have nothing to do here act under sharding."""

    is_sharded = False

    def __init__(self, device: torch.device) -> None:
        launched = int(os.environ.get("WORLD_SIZE", 1))
        # Without `cpu`, processes on a CPU would each train alone.
        self.accelerator = Accelerator(
            cpu=launched > 1 and device.type == "cpu",
            kwargs_handlers=[InitProcessGroupKwargs(backend=None, timeout=_TIMEOUT)],
        )
        self.rank = self.accelerator.process_index
        self.size = self.accelerator.num_processes
        if self.size != launched:
            raise InputError(f"{launched} processes were started, but they cannot work together on {device}.")
        self.device = self.accelerator.device if self.size > 1 else device
        # Gloo notices that a process has ended. NCCL would wait for it, and the others would never save.
        self._for_objects = distributed.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 else None

    def place(self, model: Any, *, bf16: bool) -> Any:
        return model.to(self.device)

    def unsharded(self, packed: PackedModel) -> AbstractContextManager[None]:
        return nullcontext()

    def for_saving(self, model: Any) -> Any:
        return model

    def save_shards(self, tensors: dict[str, torch.Tensor], folder: Path | None) -> None:
        """Write this process's shard of each tensor."""

    def in_lockstep(self) -> AbstractContextManager[None]:
        """Enclose work that no process may leave alone. If another is stopping, it raises KeyboardInterrupt instead."""
        return nullcontext()

    def stop(self, *, can_save: bool) -> bool:
        """Tell the other processes that this one is stopping, and say whether a checkpoint can be saved."""
        return can_save

    def all_reduce_max(self, count: int) -> int:
        return max(self._gather(count))

    def broadcast(self, compute: Callable[[], Any]) -> Any:
        return self._gather([compute()] if self.rank == 0 else [])[0][0]

    def barrier(self) -> None:
        self._gather(None)

    def own_tasks(self, tasks: Sequence[Item]) -> Sequence[Item]:
        return tasks[self.rank :: self.size]

    def all_groups(self, own: Sequence[Group]) -> list[Group]:
        """Take the groups of this process's `own_tasks`, and return all groups, empty or not, in their order."""
        played = self._gather(own)
        groups = [played[index % self.size][index // self.size] for index in range(sum(map(len, played)))]
        if not any(group.episodes or group.unscored for group in groups):
            raise InputError("the environment failed in every episode; set max_env_error_rate to 0 to see why.")
        return groups

    def shard(self, items: Sequence[Item], replies: Sequence[TokenizedReply]) -> Sequence[Item]:
        """Return this process's share of the items, keeping replies to like prompts together.

        A mini-batch may be smaller than a group, so it is not shared out by who played it: most would then wait.
        """
        if self.size == 1:
            return items
        work = {reply.prompt: len(reply.prompt) for reply in replies}
        for reply in replies:
            work[reply.prompt] += len(reply.tokens)
        prompts = sorted(work)
        total = sum(work.values())
        ends = zip(prompts, accumulate(work[prompt] for prompt in prompts), strict=True)
        mine = {prompt for prompt, end in ends if (end - work[prompt] / 2) * self.size // total == self.rank}
        return [item for item, reply in zip(items, replies, strict=True) if reply.prompt in mine]

    def all_reduce(self, sums: Mapping[str, float]) -> dict[str, float]:
        """Add up each named number over all processes. A name that none has reads as 0."""
        total: dict[str, float] = defaultdict(int)
        for name, value in (item for part in self._gather(sums) for item in part.items()):
            total[name] += value
        return total

    def all_reduce_gradients(self, model: torch.nn.Module) -> None:
        """Sum the gradients over processes. DistributedDataParallel would need a backward pass in even an idle one."""
        if self.size == 1:
            return
        parameters = dict(model.named_parameters())
        # A weight that no process has used keeps no gradient, so that Adam leaves it as it would in one process.
        used = self.all_reduce({name: 1 for name, parameter in parameters.items() if parameter.grad is not None})
        for name, parameter in parameters.items():
            if name in used:
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self.accelerator.reduce(own, "sum")

    def _gather(self, item: Item) -> list[Item]:
        items = [item] * self.size
        if self.size > 1:
            distributed.all_gather_object(items, item, self._for_objects)
        return items
