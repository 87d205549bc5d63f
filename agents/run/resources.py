"""Counts a run's memory and disk from its model's config, and refuses at once one that cannot fit."""

import math
import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Conv1D
from transformers.utils import find_adapter_config_file

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.model.precision import uses_bf16
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.errors import InputError
from tjpo_gym.store.disk import read_json
from tjpo_gym.store.run_folder import CHECKPOINTS

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_GB = 1e9
_SHARE_FOR_THE_STATE = 0.75  # Of a device. The rest is for the passes.


def require_resources(config: TrainConfig, source: str, parallel: DataParallel, run: Path, *, has_engine: bool) -> None:
    """Raise if what a run is certain to need does not fit. The passes need more. The tiny model has no `source`."""
    trained, frozen = _count_weights(source, config.lora_rank) if source else (0, 0)
    model = 4 * trained
    checkpoint = model * (4 if config.kl_weight else 3)  # With Adam's two moments, and the reference.
    state = checkpoint + model if config.iterations or config.warm_start_steps else model  # With the gradient.
    state += frozen * (2 if uses_bf16(config) else 4)
    memory = _host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if parallel.device.type == "cuda":
        memory = _gpu_memory(parallel.device)
    own_state = state / parallel.size if parallel.is_sharded else state
    if own_state > memory:
        smaller = "a smaller --model" if frozen else "--lora-rank 16 with --precision bf16"
        raise InputError(
            f"the weights and the optimizer's state take {own_state / _GB:.1f} GB in each process, which has "
            f"{memory / _GB:.1f} GB on {parallel.device.type}. Use {smaller}, or --sharding fsdp under torchrun on "
            f"{math.ceil(state / (_SHARE_FOR_THE_STATE * memory))} or more devices of this size."
        )

    # A new checkpoint is written before an old one is deleted. Those of a resumed run are on the disk already.
    saves = math.ceil(config.iterations / config.checkpoint_every) + bool(config.warm_start_steps)
    held = len(list(run.glob(f"{CHECKPOINTS}/[!.]*"))) if config.resume else 0
    disk = max(min(config.keep_checkpoints + 1, saves) - held, 0) * checkpoint + model * (3 if has_engine else 1)
    free = shutil.disk_usage(run / CHECKPOINTS if (run / CHECKPOINTS).is_dir() else run).free
    if disk > free and parallel.rank == 0:
        raise InputError(
            f"the run needs {disk / _GB:.1f} GB of disk, and {run} has {free / _GB:.1f}. "
            "Use a lower --keep-checkpoints, --lora-rank 16, or an --out on another disk."
        )


def _count_weights(source: str, lora_rank: int) -> tuple[int, int]:
    """Count the trained and the frozen weights without loading any. Loading reports whatever goes wrong here."""
    with suppress(Exception):
        if file := find_adapter_config_file(source):
            adapter = read_json(Path(file))
            return _count_weights(adapter["base_model_name_or_path"], adapter["r"])
        settings = AutoConfig.from_pretrained(source, trust_remote_code=False)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(settings, trust_remote_code=False)
        if not lora_rank:
            return model.num_parameters(), 0
        head = model.get_output_embeddings()
        linear = [one for one in model.modules() if isinstance(one, torch.nn.Linear | Conv1D) and one is not head]
        return lora_rank * sum(sum(one.weight.shape) for one in linear), model.num_parameters()
    return 0, 0


def _host_memory() -> float:
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    return min(psutil.virtual_memory().total + psutil.swap_memory().total, int(limit) if limit.isdigit() else 2**63)


def _gpu_memory(device: torch.device) -> float:
    """Return what other processes, such as a vLLM server, have left."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
