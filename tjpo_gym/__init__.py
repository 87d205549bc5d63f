"""Post-training of LLM agents that solve a task in several different ways."""

from pkgutil import extend_path

import gymnasium

from tjpo_gym.errors import InputError
from tjpo_gym.records import Episode, Group, InterventionCase, Reply, Step, Turn
from tjpo_gym.rollout.runner import GroupRunner

__all__ = ["Episode", "Group", "GroupRunner", "InputError", "InterventionCase", "Reply", "Step", "Turn"]

# Python started in a checkout finds this folder first, but the subpackages only in the installed copy.
__path__ = extend_path(__path__, __name__)

gymnasium.register("tjpo_gym/Sokoban-v0", entry_point="tjpo_gym.envs.sokoban.env:SokobanEnv")
gymnasium.register("tjpo_gym/ALFWorld-v0", entry_point="tjpo_gym.envs.alfworld.env:ALFWorldEnv")
gymnasium.register("tjpo_gym/Helpdesk-v0", entry_point="tjpo_gym.envs.helpdesk:HelpdeskEnv")
gymnasium.register("tjpo_gym/Dataset-v0", entry_point="tjpo_gym.envs.dataset.env:DatasetEnv")
gymnasium.register("tjpo_gym/TextArena-v0", entry_point="tjpo_gym.envs.adapters.text_arena:TextArenaEnv")
gymnasium.register("tjpo_gym/GEM-v0", entry_point="tjpo_gym.envs.adapters.gem_games:GemEnv")
gymnasium.register("tjpo_gym/ReasoningGym-v0", entry_point="tjpo_gym.envs.adapters.reasoning:ReasoningGymEnv")
gymnasium.register("tjpo_gym/TextWorld-v0", entry_point="tjpo_gym.envs.adapters.text_world:TextWorldEnv")
gymnasium.register("tjpo_gym/OpenEnv-v0", entry_point="tjpo_gym.envs.adapters.open_env:OpenEnvEnv")
