"""Faster linear layers. They give what the model's own give, but for rounding."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

Forwards = Mapping[torch.nn.Module, Callable[[Tensor], Tensor]]

# A smaller product takes less time than the call of oneDNN.
_MIN_MULTIPLICATIONS = 2**22
_MIN_WEIGHTS = 2**16  # Of a layer. A narrower one gains less than oneDNN takes to compile each new shape.
_MAX_WEIGHTS = 10**9  # Of a model. The copy of a larger one might not fit.

# oneDNN and torch each keep a kernel for 1,024 shapes, and nearly every pass has new ones. Those take 600 MB, and their
# coming and going fragments the heap for as long as a run lasts. One pass needs fewer than these.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")


def speed_up(model: Any) -> None:
    """Give a model faster layers for good, since gradient checkpointing runs them again after its call."""
    for layer in model.modules():
        if _is_plain_lora(layer):
            vars(layer)["forward"] = partial(_lora_forward, layer)
        elif _is_plain(layer) and layer.weight.is_cpu and layer.weight.numel() >= _MIN_WEIGHTS and _is_mkl_slow():
            vars(layer)["forward"] = partial(_onednn_forward, layer)


@torch.no_grad()
def for_sampling(model: Any, dtype: torch.dtype) -> Forwards:
    """Copy the present weights into the form in which they are read fastest."""
    if model.device.type == "cpu":
        return _prepacked(model, dtype)
    return {
        layer: partial(linear, weight=layer.weight.to(dtype), bias=layer.bias)
        for layer in model.modules()
        if _is_plain(layer) and layer.weight.dtype != dtype
    }


def _prepacked(model: Any, dtype: torch.dtype) -> Forwards:
    """Copy the weights with their adapters merged in, and in the layout that oneDNN reads.

    An ordinary product lays its weights out again at each call, which for a few tokens costs as much as the rest.
    """
    if not torch.backends.mkldnn.is_available() or model.num_parameters() > _MAX_WEIGHTS:
        return {}
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return {}
    forwards = {}
    inner = set()
    for layer in model.modules():
        if hasattr(layer, "base_layer"):
            inner |= set(layer.modules())
        is_plain = _is_plain(layer) and layer not in inner
        if (is_plain or _is_plain_lora(layer)) and layer.weight.numel() >= _MIN_WEIGHTS:
            weight = layer.weight
            if not is_plain:
                down, up, scale = _adapter_of(layer)
                weight = weight.addmm(up.to(weight.dtype), down.to(weight.dtype), alpha=scale)
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype))
            forwards[layer] = partial(_prepacked_forward, packed, None if layer.bias is None else layer.bias.to(dtype))
    return forwards


@contextmanager
def replacing_layers(forwards: Forwards) -> Iterator[None]:
    """Run these functions in place of their layers."""
    own = {layer: layer.forward for layer in forwards if "forward" in vars(layer)}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]
        for layer, forward in own.items():
            vars(layer)["forward"] = forward


def _is_mkl_slow() -> bool:
    """PyTorch multiplies with MKL, which on AMD's processors with AVX-512 is slower than oneDNN."""
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)


def _is_plain(layer: Any) -> bool:
    """Say whether it is a linear layer whose function no other library has replaced."""
    own = vars(layer).get("forward")
    return type(layer) is torch.nn.Linear and (own is None or getattr(own, "func", None) is _onednn_forward)


def _is_plain_lora(layer: Any) -> bool:
    return (
        type(getattr(layer, "base_layer", None)) is torch.nn.Linear
        and list(getattr(layer, "lora_B", ())) == ["default"]
        and layer.lora_B["default"].bias is None
        and not layer.lora_variant
    )


def _adapter_of(layer: Any) -> tuple[Tensor, Tensor, float]:
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]


def _lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    if layer.merged or layer.disable_adapters:
        return type(layer).forward(layer, inputs)
    rows = inputs.flatten(end_dim=-2)
    (down, up, scale) = _adapter_of(layer)
    output = layer.base_layer(rows)
    return output.addmm_(linear(rows, down) * scale, up.T.to(output.dtype)).view(*inputs.shape[:-1], -1)


def _prepacked_forward(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.to(weight.dtype), weight, bias, "none", [], "")


def _onednn_forward(layer: Any, inputs: Tensor) -> Tensor:
    is_fp32 = inputs.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = inputs.numel() * layer.out_features > _MIN_MULTIPLICATIONS
    if not (is_fp32 and is_large and inputs.is_cpu):  # The model may have been moved.
        return linear(inputs, layer.weight, layer.bias)
    output = _Product.apply(inputs.reshape(-1, inputs.shape[-1]), layer.weight).view(*inputs.shape[:-1], -1)
    return output if layer.bias is None else output + layer.bias


class _Product(torch.autograd.Function):
    """`rows @ weight.T` by oneDNN, whose function has no gradient of its own."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        (rows, weight) = context.saved_tensors
        (rows_need_one, weight_needs_one) = context.needs_input_grad
        for_rows = _Product.apply(gradient, weight.T) if rows_need_one else None
        for_weight = _Product.apply(gradient.T, rows.T) if weight_needs_one else None
        return for_rows, for_weight
