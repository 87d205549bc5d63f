"""Fits a run's passes into its device's memory, and refuses at once one whose memory or disk cannot suffice."""

import ctypes
import math
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.model import devices
from tjpo_gym.agents.model.precision import uses_bf16
from tjpo_gym.agents.model.sizes import Sizes, read_sizes
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.errors import InputError
from tjpo_gym.store.run_folder import CHECKPOINTS

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_GB = 1e9
_SHARE_FOR_THE_STATE = 0.6  # Of a device, in advice. The rest is for the passes.
_USABLE = 0.9  # Of the memory. The rest is for fragments, masks and the libraries' workspaces.
_MIN_TOKEN_BUDGET = 512
_ADVISED_RANK = 16
_RATE_UNDER_LORA = 10  # Times that of full weights, by the usual rule.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # From glibc's malloc.h.


def fit_resources(
    config: TrainConfig, source: str, parallel: DataParallel, run: Path, *, has_engine: bool
) -> TrainConfig:
    """Return the settings under which the passes fit, or raise if none do. The tiny model has no `source`."""
    sizes = read_sizes(source, config.lora_rank) if source else Sizes()
    memory = _host_memory()
    if parallel.device.type == "cuda":
        memory = devices.free_memory(parallel.device)
    shards = parallel.size if parallel.is_sharded else 1
    least = replace(config, gradient_checkpointing=config.gradient_checkpointing is not False)
    least = replace(least, token_budget=min(config.token_budget, _MIN_TOKEN_BUDGET))
    if memory_needed(least, sizes, shards) > memory:
        raise InputError(
            f"the weights, the optimizer's state and a short pass take {memory_needed(least, sizes, shards) / _GB:.1f} "
            f"GB in each process, which has {memory / _GB:.1f} GB on {parallel.device.type}. "
            f"Use {_cures(least, source, sizes, memory)}."
        )
    if parallel.rank == 0:
        _require_disk(config, sizes, run, has_engine=has_engine)

    # A sequence is never split, however low the budget.
    longest = max((config.max_prompt_tokens or 0) + config.max_reply_tokens, least.token_budget)

    def fits(candidate: TrainConfig) -> bool:
        widest = replace(candidate, token_budget=max(candidate.token_budget, longest))
        return memory_needed(widest, sizes, shards) <= _USABLE * memory

    def halved(candidate: TrainConfig) -> TrainConfig:
        return replace(candidate, token_budget=min(max(candidate.token_budget // 2, longest), candidate.token_budget))

    # Half the budget costs less time than checkpointing does. A lower one would also share fewer prefixes.
    for candidate in (config, halved(config)):
        if fits(candidate):
            return candidate
    config = replace(config, gradient_checkpointing=least.gradient_checkpointing and sizes.can_checkpoint)
    while not fits(config) and config.token_budget > longest:
        config = halved(config)
    return config


def memory_needed(config: TrainConfig, sizes: Sizes, shards: int = 1) -> float:
    """Count the bytes of the weights, their state and one pass, as if all its tokens were scored."""
    width = 2 if uses_bf16(config) else 4
    if not (config.iterations or config.warm_start_steps):
        return (4 * sizes.trained + width * sizes.frozen) / shards
    state = _checkpoint_bytes(config, sizes) + 4 * sizes.trained + width * sizes.frozen  # With the gradient.
    rounded = 2 * sizes.trained if width == 2 else 0  # Autocast's copy.
    activations = sizes.checkpointed if config.gradient_checkpointing else sizes.activations
    return (state + rounded) / shards + config.token_budget * width * (activations + 2 * sizes.vocabulary)


@contextmanager
def reusing_memory(config: TrainConfig, source: str) -> Iterator[None]:
    """On a CPU, keep what tensors free for the next ones. glibc would give it back, and fault each page in again.

    That raises the peak by about a tenth, so it is done only where the run needs at most half of the memory.
    """
    is_possible = devices.choose_device(config).type == "cpu" and platform.libc_ver()[0] == "glibc"
    if not (
        is_possible and source and 2 * memory_needed(config, read_sizes(source, config.lora_rank)) <= _host_memory()
    ):
        yield
        return
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # The settings cannot be read. These are what glibc arrives at in a process that has large tensors.
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


def _checkpoint_bytes(config: TrainConfig, sizes: Sizes) -> int:
    return 4 * sizes.trained * (4 if config.kl_weight else 3)  # With Adam's two moments, and the reference.


def _cures(least: TrainConfig, source: str, sizes: Sizes, memory: float) -> str:
    cure = "a smaller --model"
    if not sizes.frozen and memory_needed(least, read_sizes(source, _ADVISED_RANK)) <= _USABLE * memory:
        cure = f"--lora-rank {_ADVISED_RANK} --learning-rate {_RATE_UNDER_LORA * least.learning_rate:g}"
    count = math.ceil(memory_needed(least, sizes) / (_SHARE_FOR_THE_STATE * memory))
    return f"{cure}, or --sharding fsdp under torchrun on {count} or more devices of this size"


def _require_disk(config: TrainConfig, sizes: Sizes, run: Path, *, has_engine: bool) -> None:
    # A new checkpoint is written before an old one is deleted. Those of a resumed run are on the disk already.
    saves = math.ceil(config.iterations / config.checkpoint_every) + bool(config.warm_start_steps)
    held = len(list(run.glob(f"{CHECKPOINTS}/[!.]*"))) if config.resume else 0
    disk = max(min(config.keep_checkpoints + 1, saves) - held, 0) * _checkpoint_bytes(config, sizes)
    disk += 4 * sizes.trained * (3 if has_engine else 1)
    free = shutil.disk_usage(run / CHECKPOINTS if (run / CHECKPOINTS).is_dir() else run).free
    if disk > free:
        raise InputError(
            f"the run needs {disk / _GB:.1f} GB of disk, and {run} has {free / _GB:.1f}. "
            "Use a lower --keep-checkpoints, --lora-rank 16, or an --out on another disk."
        )


def _host_memory() -> float:
    """Return the bytes that each of this machine's processes may take."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    total = min(psutil.virtual_memory().total + psutil.swap_memory().total, int(limit) if limit.isdigit() else 2**63)
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
