"""Chooses between fp32 and bf16 arithmetic."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.utils import find_adapter_config_file

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.model.devices import choose_device
from tjpo_gym.agents.model.packed_model import TREE_MODELS
from tjpo_gym.store.disk import read_json

_MIN_WIDTH = 512  # In a narrower model, the products are too small a part of a pass to pay for the conversions.


def uses_bf16(config: TrainConfig) -> bool:
    """Resolve the precision. Under "auto", bf16 is never emulated, which would be slower than fp32."""
    if config.precision != "auto" or not config.model:
        return config.precision == "bf16"
    device = choose_device(config)
    model_type, width = _shape_of(str(config.model))
    if width < _MIN_WIDTH:
        return False
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and model_type in TREE_MODELS and bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16"))


@cache
def _shape_of(source: str) -> tuple[str, int]:
    """Read a model's family and width without loading it. Loading reports whatever goes wrong here."""
    with suppress(Exception):
        if file := find_adapter_config_file(source):
            source = read_json(Path(file))["base_model_name_or_path"]
        settings = AutoConfig.from_pretrained(source, trust_remote_code=False).get_text_config()
        return settings.model_type, settings.hidden_size
    return "", 0
