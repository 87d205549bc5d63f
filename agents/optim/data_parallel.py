"""The processes of a run, which torchrun starts. Alone, each method here changes nothing."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import accumulate
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import gather_object

from tjpo_gym.agents.policy.base import TokenizedReply
from tjpo_gym.errors import InputError
from tjpo_gym.records import Group, Policy
from tjpo_gym.rollout.runner import GroupRunner, Task

Item = TypeVar("Item")

_PATIENCE = timedelta(hours=2)  # A process whose episodes end early waits for the longest ones of another.


class DataParallel:
    def __init__(self, device: torch.device) -> None:
        launched = int(os.environ.get("WORLD_SIZE", 1))
        # Without `cpu`, processes on a CPU would each train alone.
        self.accelerator = Accelerator(
            cpu=launched > 1 and device.type == "cpu",
            kwargs_handlers=[InitProcessGroupKwargs(backend=None, timeout=_PATIENCE)],
        )
        self.rank, self.size = self.accelerator.process_index, self.accelerator.num_processes
        if self.size != launched:
            raise InputError(f"{launched} processes were started, but they cannot work together on {device}.")
        self.is_main_process = self.rank == 0
        self.device = self.accelerator.device if self.size > 1 else device
        self.hides_progress = (
            None if self.is_main_process else True
        )  # For tqdm, which takes None as "unless on a terminal".

    def broadcast(self, compute: Callable[[], Any]) -> Any:
        return self._gather([compute()] if self.is_main_process else [])[0][0]

    def wait(self) -> None:
        self._gather(None)

    def collect(self, runner: GroupRunner, policy: Policy, tasks: Sequence[Task], *, seed: int = 0) -> list[Group]:
        """Each process plays whole groups, and all get all of them."""
        played = self._gather(runner.collect(policy, tasks[self.rank :: self.size], seed=seed))
        return [played[index % self.size][index // self.size] for index in range(len(tasks))]

    def shard(self, items: Sequence[Item], choices: Sequence[TokenizedReply]) -> Sequence[Item]:
        """This process's share of the work, with like prompts together.

        A mini-batch may be smaller than a group, so it is not shared out by who played it: most would then wait.
        """
        if self.size == 1:
            return items
        work = {choice.prompt: len(choice.prompt) for choice in choices}
        for choice in choices:
            work[choice.prompt] += len(choice.tokens)
        prompts, total = sorted(work), sum(work.values())
        ends = zip(prompts, accumulate(work[prompt] for prompt in prompts), strict=True)
        mine = {prompt for prompt, end in ends if (end - work[prompt] / 2) * self.size // total == self.rank}
        return [item for item, choice in zip(items, choices, strict=True) if choice.prompt in mine]

    def all_reduce(self, sums: Counter[str]) -> Counter[str]:
        total: Counter[str] = Counter()
        for part in self._gather(sums):
            total.update(part)
        return total

    def all_reduce_gradients(self, model: torch.nn.Module) -> None:
        """Not DistributedDataParallel, which needs a backward pass in every process, even one with no rows."""
        if self.size == 1:
            return
        parameters = dict(model.named_parameters())
        # A weight that no process has used keeps no gradient, so that Adam leaves it as it would in one process.
        used = self.all_reduce(Counter(name for name, parameter in parameters.items() if parameter.grad is not None))
        for name, parameter in parameters.items():
            if name in used:
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self.accelerator.reduce(own, "sum")

    def _gather(self, item: Item) -> list[Item]:
        return gather_object([item])
