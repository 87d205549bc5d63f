"""Adam and its learning-rate schedule, for the warm start and for RL."""

import math
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from tjpo_gym.errors import NotFiniteError


def make_adam(model: torch.nn.Module, learning_rate: float, weight_decay: float = 0.0) -> Adam:
    """Make AdamW for the model's trained weights. It knows their names, under which a checkpoint stores its state."""
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    decay: dict[str, Any] = {"weight_decay": weight_decay, "decoupled_weight_decay": True}
    return Adam(trained, lr=learning_rate, betas=(0.9, 0.99), fused=True, **decay)


def lr_schedule(
    optimizer: Optimizer, *, total: int, done: int, stride: float = 1.0, shape: str = "linear", warmup: float = 0.05
) -> LambdaLR:
    """Warm up over the share `warmup` of `total` updates and decay to 0, unless the `shape` is "constant".

    The schedule goes on from `done` updates. Each step counts as `stride` of one, since iterations differ in their
    number of mini-batches.
    """

    def factor(step: int) -> float:
        position = done + step * stride
        rising = (position + stride) / (warmup * total) if warmup else 1.0
        if shape == "cosine":
            return min(rising, (1 + math.cos(math.pi * max(position / total - warmup, 0) / (1 - warmup))) / 2)
        return min(rising, 1 - position / total) if shape == "linear" else 1.0

    return LambdaLR(optimizer, factor)


def clip_gradients(model: torch.nn.Module, max_norm: float) -> float:
    """Scale the gradient down to `max_norm`, and return the norm that it had, over all shards."""
    norm: Any = clip_grad_norm_(model.parameters(), max_norm)
    return (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).item()


def require_finite_update(optimizer: Optimizer, loss: float, grad_norm: float) -> None:
    """Stop the run before a step that would ruin the weights."""
    if not (math.isfinite(loss) and math.isfinite(grad_norm)):
        cure = (
            "go on with --resume, and lower the learning rate"
            if optimizer.state
            else "this was the first update, so check the model's weights, the precision and the temperature"
        )
        raise NotFiniteError(f"the loss or its gradient is not finite, so it was not applied; {cure}.")
