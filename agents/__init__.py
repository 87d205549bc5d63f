"""The language-model policy and its trainer. Importing this does not import torch."""

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.launch import train

__all__ = ["TrainConfig", "train"]
