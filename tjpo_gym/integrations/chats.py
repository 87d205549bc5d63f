"""The coverage credit as a pure function of one group's chats."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tjpo_gym.chat.episodes import episode_from_chat
from tjpo_gym.coverage import WASTE, worths_of
from tjpo_gym.descriptors import Descriptor
from tjpo_gym.errors import InputError, require_number
from tjpo_gym.records import Group
from tjpo_gym.strategies import label_groups


def coverage_credit(
    chats: Sequence[Sequence[Any]], rewards: Sequence[float | None], *, descriptor: Descriptor | None = None
) -> np.ndarray:
    """Return what to add to each reward of one group, so that strategies which pay about the best get equal shares.

    A chat is a list of OpenAI's messages. A good one gets the range of the rewards, times an even share over its
    strategy's. Any other gets 0, as does one whose reward is None or NaN. A strategy is the tools that a chat calls or,
    where none calls any, its replies, unless a `descriptor` says otherwise.

    >>> def calling(tool):
    ...     return [{"role": "assistant", "tool_calls": [{"function": {"name": tool, "arguments": "{}"}}]}]
    >>> coverage_credit(list(map(calling, ["map", "map", "ask", "ask"])), [1, 1, 1, 0]).tolist()
    [0.75, 0.75, 1.5, 0.0]
    """
    if len(chats) != len(rewards):
        raise InputError(f"each of the {len(chats)} chats needs one reward; got {len(rewards)}.")
    scored = {at: float(reward) for at, reward in enumerate(rewards) if reward is not None and not math.isnan(reward)}
    episodes = []
    for at, reward in scored.items():
        require_number("a reward", reward, -math.inf)
        try:
            episodes.append(episode_from_chat(chats[at], reward, success=reward > 0))
        except TypeError as error:
            raise InputError(f"chat {at} must be a list of OpenAI's messages: {error}.") from None
    credits = np.zeros(len(chats))
    if episodes:
        (labels,) = label_groups([Group("", episodes)], descriptor)
        scale = max(0.0, *scored.values()) - min(0.0, *scored.values())
        worths = worths_of([label.won_by for label in labels])
        credits[list(scored)] = [
            scale * worth * WASTE ** sum(one.wasted) for worth, one in zip(worths, labels, strict=True)
        ]
    return credits
