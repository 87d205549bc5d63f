"""The language-model policy and its trainer."""

from typing import TYPE_CHECKING, Any

from tjpo_gym.agents.config import TrainConfig

if TYPE_CHECKING:
    from tjpo_gym.agents.trainer import train

__all__ = ["TrainConfig", "train"]


def __getattr__(name: str) -> Any:
    # The trainer imports torch, which takes seconds that `tjpo --help` should not.
    if name == "train":
        from tjpo_gym.agents.trainer import train

        return train
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
