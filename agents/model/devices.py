"""Which device a run uses, and what to do when its memory is full."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.errors import InputError

_CURES = {
    "loading the model": "choose a smaller --model, or --lora-rank, under which its weights are kept in bf16",
    "sampling": "lower --decode-batch-size (for free text) or --token-budget",
    "updating": "lower --token-budget, use --gradient-checkpointing, or start a new run with --lora-rank",
}
# Only CUDA's allocator has an exception of its own.
_SYMPTOMS = ("out of memory", "can't allocate memory", "not enough memory", "cannot allocate memory", "bad_alloc")


def choose_device(config: TrainConfig) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if config.device == "auto":
        # Nearly every pass has a new shape, for each of which Apple's GPU compiles anew and keeps more memory.
        return torch.device("cpu") if best.type == "mps" else best
    count = 0 if best.type == "cpu" else torch.accelerator.device_count()
    present = ["cpu", *([best.type] if count else []), *(f"{best.type}:{index}" for index in range(count))]
    if config.device not in present:
        raise InputError(f"device must be 'auto' or one that is present: {', '.join(present)}; got {config.device!r}.")
    return torch.device(config.device)


def free_memory(device: torch.device) -> float:
    """Return the bytes of a GPU that neither our tensors nor other processes, such as a vLLM server, have taken."""
    if device.type != "cuda":
        return math.inf
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@contextmanager
def memory_advice(activity: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"out of memory while {activity}; {_CURES[activity]}.") from error


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Switch cuDNN attention off. Under a mask, its backward pass gives NaN on H100s at some widths."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(s in str(error).lower() for s in _SYMPTOMS)
