"""The reference model of the KL penalty: the weights with which RL starts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Reference:
    """A copy of the trained weights alone, so that under LoRA it is an adapter, and under sharding a shard."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.weights = {name: weight.detach().clone() for name, weight in self._trained.items()}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Make the model the reference within this block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, weight in self._trained.items():
            present = weight.detach().clone()
            weight.copy_(self.weights[name])
            self.weights[name] = present
