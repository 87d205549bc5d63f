"""The language-model policy and its trainer. Importing this does not import torch."""

from typing import TYPE_CHECKING, Any

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.launch import load, train

if TYPE_CHECKING:
    from tjpo_gym.agents.agent import Agent

__all__ = ["Agent", "TrainConfig", "load", "train"]


def __getattr__(name: str) -> Any:
    if name != "Agent":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tjpo_gym.agents.agent import Agent

    return Agent
