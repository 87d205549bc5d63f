"""Gymnasium wrappers. Their order, innermost first:

environment, `DescriptorFeatures`, `AnchorState`, `ParseAction`, Gymnasium's `TimeLimit`, `HistoryPrompt`.
"""

from tjpo_gym.wrappers.anchor_state import AnchorState
from tjpo_gym.wrappers.descriptor_features import DescriptorFeatures
from tjpo_gym.wrappers.history_prompt import HistoryPrompt
from tjpo_gym.wrappers.parse_action import ParseAction

__all__ = ["AnchorState", "DescriptorFeatures", "HistoryPrompt", "ParseAction"]
