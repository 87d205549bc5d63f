"""Faster linear layers. They give what the model's own give, but for rounding."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

Forwards = Mapping[torch.nn.Module, Callable[[Tensor], Tensor]]

_FEWEST_WEIGHTS = 2**16  # Of a layer. A smaller product takes less time than the call of oneDNN.
_MOST_WEIGHTS = 10**9  # Of a model. The copy of a larger one might not fit.


def fuse_adapters(model: torch.nn.Module) -> None:
    """Add each LoRA adapter's output within its last product, which saves two passes over the layer's output."""
    for layer in filter(_is_plain_lora, model.modules()):
        vars(layer)["forward"] = partial(_lora_forward, layer)


@torch.no_grad()
def for_sampling(model: Any, dtype: torch.dtype) -> Forwards:
    """Copy the present weights into the form in which they are read fastest."""
    if dtype == torch.float32:
        return _prepacked(model) if model.device.type == "cpu" else {}
    return {
        layer: partial(linear, weight=layer.weight.to(dtype), bias=layer.bias)
        for layer in model.modules()
        if type(layer) is torch.nn.Linear and layer.weight.dtype != dtype and "forward" not in vars(layer)
    }


def _prepacked(model: Any) -> Forwards:
    """Copy the weights with their adapters merged in, and in the layout that oneDNN reads.

    An ordinary product lays its weights out again at each call, which for a few tokens costs as much as the rest.
    """
    if not torch.backends.mkldnn.is_available() or model.num_parameters() > _MOST_WEIGHTS:
        return {}
    forwards, inner = {}, set()
    for layer in model.modules():
        if hasattr(layer, "base_layer"):
            inner |= set(layer.modules())
        is_plain = type(layer) is torch.nn.Linear and layer not in inner and "forward" not in vars(layer)
        if (is_plain or _is_plain_lora(layer)) and layer.weight.numel() >= _FEWEST_WEIGHTS:
            weight = layer.weight
            if not is_plain:
                down, up, scale = _adapter_of(layer)
                weight = weight.addmm(up, down, alpha=scale)
            forwards[layer] = partial(_prepacked_forward, torch.ops.mkldnn._reorder_linear_weight(weight), layer.bias)
    return forwards


@contextmanager
def running(forwards: Forwards) -> Iterator[None]:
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
    rows, (down, up, scale) = inputs.flatten(end_dim=-2), _adapter_of(layer)
    return layer.base_layer(rows).addmm_(linear(rows, down) * scale, up.T).view(*inputs.shape[:-1], -1)


def _prepacked_forward(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
