"""Chooses between fp32 and bf16 arithmetic."""

from functools import cache
from typing import Any

import torch

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.model.devices import choose_device
from tjpo_gym.agents.model.packed_model import TREE_MODELS
from tjpo_gym.agents.model.sizes import read_shape
from tjpo_gym.errors import warn

_MIN_WIDTH = 512  # In a narrower model, the products are too small a part of a pass to pay for the conversions.
_warn_once = cache(warn)


def uses_bf16(config: TrainConfig) -> bool:
    """Resolve the precision. Emulated, bf16 is slower than fp32, and on a GPU its attention takes far more memory."""
    device = choose_device(config)
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        if config.precision == "bf16":
            _warn_once("this GPU has no bf16, so the arithmetic is in fp32.")
        return False
    if config.precision != "auto" or not config.model:
        return config.precision == "bf16"
    shape = read_shape(str(config.model))
    if getattr(shape, "hidden_size", 0) < _MIN_WIDTH:
        return False
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    has_instructions = bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16"))
    return device.type == "cuda" or (device.type == "cpu" and has_instructions and shape.model_type in TREE_MODELS)
