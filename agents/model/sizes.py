"""What a model's config says of its size, without loading any weights."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Conv1D, GradientCheckpointingLayer
from transformers.utils import find_adapter_config_file

from tjpo_gym.store.disk import read_json

# The numbers that a layer keeps of a token for the backward pass, for each of its width and of its MLP's width.
_KEPT_FOR_THE_WIDTH = 14
_KEPT_FOR_THE_MLP = 4


class Sizes(NamedTuple):
    """Counts of weights, and of the numbers that a token takes in a pass."""

    trained: int = 0
    frozen: int = 0
    activations: int = 0
    checkpointed: int = 0  # The activations under gradient checkpointing.
    vocabulary: int = 0

    @property
    def can_checkpoint(self) -> bool:
        return self.checkpointed < self.activations


@cache
def read_shape(source: str) -> Any:
    """Return the config of a model's text part, or None. Loading reports whatever goes wrong here."""
    with suppress(Exception):
        return _read_config(source)[0].get_text_config()


def read_sizes(source: str, lora_rank: int) -> Sizes:
    """Count on a model without storage. Zeros stand for a model that cannot be read."""
    with suppress(Exception):
        config, saved_rank = _read_config(source)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        shape = config.get_text_config()
        mlp = int(np.max(getattr(shape, "intermediate_size", None) or 4 * shape.hidden_size))  # Some list each layer's.
        if experts := getattr(shape, "num_experts_per_tok", None):
            mlp = experts * getattr(shape, "moe_intermediate_size", mlp)
        of_a_layer = _KEPT_FOR_THE_WIDTH * shape.hidden_size + _KEPT_FOR_THE_MLP * mlp
        activations = checkpointed = shape.num_hidden_layers * of_a_layer
        if any(isinstance(one, GradientCheckpointingLayer) for one in model.modules()):
            checkpointed = shape.num_hidden_layers * shape.hidden_size + of_a_layer
        weights = model.num_parameters(), 0
        if rank := saved_rank or lora_rank:
            head = model.get_output_embeddings()
            linear = [one for one in model.modules() if isinstance(one, torch.nn.Linear | Conv1D) and one is not head]
            weights = rank * sum(sum(one.weight.shape) for one in linear), model.num_parameters()
        return Sizes(*weights, activations, checkpointed, shape.vocab_size)
    return Sizes()


def cached_numbers(shape: Any) -> int:
    """Count the keys and values of one token, in all layers."""
    total = 0
    for layer in shape.per_layer_config:
        heads = getattr(layer, "num_attention_heads", 1)
        features = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        total += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * features
    return total


def _read_config(source: str) -> tuple[Any, int]:
    """Return the config of a model or of an adapter's base, and that adapter's rank."""
    adapter = read_json(Path(file)) if (file := find_adapter_config_file(source)) else {}
    base = adapter.get("base_model_name_or_path", source)
    return AutoConfig.from_pretrained(base, trust_remote_code=False), adapter.get("r", 0)
