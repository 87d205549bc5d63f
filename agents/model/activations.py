"""Leaner layers: RMSNorm and SwiGLU keep only their inputs, and under autocast the residual stream is in bf16."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import rms_norm, silu


def keep_fewer_activations(model: Any) -> None:
    """Replace the functions of such layers. They are known by their parts, so the model's family must be tested."""
    for layer in model.modules():
        if "forward" in vars(layer) or not type(layer).__module__.startswith("transformers.models."):
            continue
        if type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon"):  # Gemma's differs.
            vars(layer)["forward"] = partial(_norm_forward, layer)
        elif hasattr(layer, "up_proj") and type(getattr(layer, "act_fn", None)).__name__.startswith("SiLU"):
            vars(layer)["forward"] = partial(_mlp_forward, layer)
    if all(weight.ndim < 3 for weight in model.parameters()):  # Autocast does not reach a mixture's experts.
        model.get_input_embeddings().register_forward_hook(_in_compute_precision)


def _in_compute_precision(_: Any, inputs: Any, output: Tensor) -> Tensor:
    return output.bfloat16() if torch.is_autocast_enabled(output.device.type) else output


def _norm_forward(layer: Any, inputs: Tensor) -> Tensor:
    if inputs.is_cpu:  # There, torch's own function is several kernels, each of which keeps its input.
        return _RMSNorm.apply(inputs, layer.weight, layer.variance_epsilon)
    with torch.autocast(inputs.device.type, enabled=False):  # It would make an fp32 copy.
        return rms_norm(inputs, layer.weight.shape, layer.weight.to(inputs.dtype), layer.variance_epsilon)


def _mlp_forward(layer: Any, inputs: Tensor) -> Tensor:
    if not inputs.is_cpu:  # On a GPU, reading memory again costs more than keeping it.
        return type(layer).forward(layer, inputs)
    return layer.down_proj(_SwiGLU.apply(layer.gate_proj(inputs), layer.up_proj(inputs)))


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        exact = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        scale = (torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square() / len(weight) + epsilon).rsqrt()
        context.save_for_backward(inputs, weight, scale)
        return (exact * scale).mul_(weight).to(inputs.dtype)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Any) -> Any:
        inputs, weight, scale = context.saved_tensors
        inputs, weight, gradient = (one.to(scale.dtype) for one in (inputs, weight, gradient))
        terms = (gradient * inputs).mul_(scale)
        for_weight = terms.sum_to_size(weight.shape)
        through_scale = (terms @ weight)[..., None] * scale / len(weight)
        return (gradient * weight).addcmul_(inputs, -through_scale).mul_(scale), for_weight, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Any) -> Any:
        gate, up = context.saved_tensors
        return torch.ops.aten.silu_backward(gradient, gate).mul_(up), silu(gate).mul_(gradient)
