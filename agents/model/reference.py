"""The reference model of the KL penalty: a frozen copy of the model with which RL starts."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch


def frozen_copy(model: Any) -> Any:
    """Copy the trained weights, and share those that are frozen, so that under LoRA only the adapter is copied."""
    shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return deepcopy(model, shared).requires_grad_(False)


def copied_weights(reference: Any, model: Any) -> dict[str, torch.Tensor]:
    """Return, by name, the reference's weights that it does not share with the model."""
    return {name: reference.get_parameter(name) for name, weight in model.named_parameters() if weight.requires_grad}


def restore_weights(reference: Any, model: Any, stored: Mapping[str, torch.Tensor]) -> None:
    """Load the `stored` weights. A checkpoint may have none for a new adapter, whose output was zero."""
    for name, weight in copied_weights(reference, model).items():
        if stored:
            weight.copy_(stored[name])
        elif "lora_B" in name:
            weight.zero_()
