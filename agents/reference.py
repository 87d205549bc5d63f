"""The model from which RL starts, for the KL penalty."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


def reference_of(model: Any) -> Callable[[], AbstractContextManager[Any]]:
    """A context in which `model` computes as it does now, however it has been trained since."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    lora_outputs = [parameter for name, parameter in trained.items() if "lora_B" in name]
    if lora_outputs and not any(parameter.any() for parameter in lora_outputs):
        return model.disable_adapter  # A new adapter adds nothing, unlike one that has had a warm start.
    kept = {name: parameter.detach().clone() for name, parameter in trained.items()}

    def swap() -> None:
        for name, parameter in trained.items():
            parameter.data, kept[name] = kept[name], parameter.data

    @contextmanager
    def with_kept_weights() -> Iterator[None]:
        swap()
        try:
            yield
        finally:
            swap()

    return with_kept_weights
