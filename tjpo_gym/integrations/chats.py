"""The coverage credit as a pure function of one group's chats."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from tjpo_gym.chat.episodes import episode_from_chat
from tjpo_gym.coverage import WASTE, worths_of
from tjpo_gym.descriptors import Descriptor, require_descriptor
from tjpo_gym.errors import InputError
from tjpo_gym.records import Group
from tjpo_gym.strategies import label_groups


def coverage_credit(
    chats: Sequence[Sequence[Any]], rewards: Sequence[float | None], *, descriptor: Descriptor | None = None
) -> np.ndarray:
    """Return what to add to each reward of one group, so that strategies which pay about the best get equal shares.

    A chat is a list of OpenAI's messages. A good one is within a tenth of the range of the best, where the range
    includes 0, and is above 0 if any is. It gets that range, times an even share over its strategy's. Any other gets 0,
    as does one whose reward is None or NaN. A strategy is the tools that a chat calls or, where none calls any, its
    replies, unless a `descriptor` says otherwise.

    >>> def calling(tool):
    ...     return [{"role": "assistant", "tool_calls": [{"function": {"name": tool, "arguments": "{}"}}]}]
    >>> coverage_credit(list(map(calling, ["map", "map", "ask", "ask"])), [1, 1, 1, 0]).tolist()
    [0.75, 0.75, 1.5, 0.0]
    """
    if len(chats) != len(rewards):
        raise InputError(f"each of the {len(chats)} chats needs one reward; got {len(rewards)}.")
    if descriptor is not None:
        require_descriptor("of the credit", descriptor)
    scored = {at: float(reward) for at, reward in enumerate(rewards) if reward is not None and not math.isnan(reward)}
    start = _length_of_prompt(chats)
    episodes = []
    for at, reward in scored.items():
        if math.isinf(reward):
            raise InputError(f"a reward must be finite; chat {at} has {reward}.")
        try:
            episodes.append(episode_from_chat(chats[at][start:], reward, success=reward > 0))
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


def _length_of_prompt(chats: Sequence[Sequence[Any]]) -> int:
    """Count the messages before the last one of the user's that all chats share. Calls among them are examples."""
    shared = takewhile(lambda messages: all(one == messages[0] for one in messages), zip(*chats, strict=False))
    asked = (
        at for at, (message, *_) in enumerate(shared) if isinstance(message, dict) and message.get("role") == "user"
    )
    return max(asked, default=0) if len(chats) > 1 else 0
