"""The coverage credit as an advantage estimator for rLLM."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tjpo_gym.integrations.chats import coverage_credit


def coverage_advantages(
    rewards: Sequence[np.ndarray], algorithm_config: Any, *, traj_groups: Sequence[Any], **_: Any
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """GRPO on the rewards with their credits. Register it by `register_rllm_adv_estimator("coverage")`."""
    advantages = []
    for paid, group in zip(rewards, traj_groups, strict=True):
        totals = paid + coverage_credit(list(map(_chat_of, group.trajectories)), paid.tolist())
        deviation = totals.std() + 1e-6 if algorithm_config.norm_adv_by_std_in_grpo else 1.0
        advantages.append((totals - totals.mean()) / deviation)
    return advantages, advantages


def _chat_of(trajectory: Any) -> list[Any]:
    """Join the steps' messages. A step has the whole chat so far, unless the agent has rewritten its history."""
    chat: list[Any] = []
    earlier: list[Any] = []
    for step in trajectory.steps:
        messages = step.chat_completions
        if messages[: len(earlier)] == earlier:
            chat += messages[len(earlier) :]
        else:  # Only its last reply is new, and any results before that.
            replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
            chat += messages[replies[-2] + 1 if len(replies) > 1 else 0 :]
        earlier = messages
    return chat
