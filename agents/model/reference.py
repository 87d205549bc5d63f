"""The model from which RL starts, for the KL penalty."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Reference:
    """`weights` are those that the model had when this was made, or none if its adapter then added nothing."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        lora_outputs = [parameter for name, parameter in self._trained.items() if "lora_B" in name]
        is_new_adapter = lora_outputs and not any(parameter.any() for parameter in lora_outputs)
        self.weights = (
            {} if is_new_adapter else {name: weight.detach().clone() for name, weight in self._trained.items()}
        )

    def restore(self, weights: dict[str, torch.Tensor]) -> None:
        self.weights = {name: weight.to(self._trained[name], copy=True) for name, weight in weights.items()}

    @contextmanager
    def in_place_of_the_model(self) -> Iterator[None]:
        with self._swapped() if self.weights else self._model.disable_adapter():
            yield

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, parameter in self._trained.items():
            parameter.data, self.weights[name] = self.weights[name], parameter.data
