"""The coverage credit for other trainers. Nothing here imports torch, or the trainer that it is for."""

from tjpo_gym.chat.episodes import episode_from_chat
from tjpo_gym.integrations import rllm, trl
from tjpo_gym.integrations.chats import coverage_credit

__all__ = ["coverage_credit", "episode_from_chat", "rllm", "trl"]
