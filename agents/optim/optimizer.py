"""Adam and its learning-rate schedule, for the warm start and for RL."""

import math

import torch
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from tjpo_gym.errors import NotFiniteError

_WARMUP_SHARE = 0.05


def make_adam(model: torch.nn.Module, learning_rate: float) -> Adam:
    """Make Adam for the model's trained weights. It knows their names, under which a checkpoint stores its state."""
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    return Adam(trained, lr=learning_rate, betas=(0.9, 0.99), fused=True)


def lr_schedule(optimizer: Optimizer, *, total: int | None, done: int, stride: float = 1.0) -> LambdaLR:
    """Warm up over 5% of `total` updates and decay linearly to 0, or keep the rate constant if there is no total.

    The schedule goes on from `done` updates. Each step counts as `stride` of one, since iterations differ in their
    number of mini-batches.
    """

    def factor(step: int) -> float:
        position = done + step * stride
        return min((position + stride) / (_WARMUP_SHARE * total), 1 - position / total) if total else 1.0

    return LambdaLR(optimizer, factor)


def require_finite_update(optimizer: Optimizer, loss: float, grad_norm: float) -> None:
    """Stop the run before a step that would ruin the weights."""
    if not (math.isfinite(loss) and math.isfinite(grad_norm)):
        cure = (
            "go on with --resume, and lower the learning rate"
            if optimizer.state
            else "this was the first update, so check the model's weights, the precision and the temperature"
        )
        raise NotFiniteError(f"the loss or its gradient is not finite, so it was not applied; {cure}.")
