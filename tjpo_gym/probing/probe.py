"""A few random episodes, which show what an environment is like."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

from tjpo_gym.contract.conventions import max_steps_of
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Group, Info, Reply, Turn
from tjpo_gym.rollout.local_pool import EnvFactory
from tjpo_gym.rollout.runner import GroupRunner

TASKS, ROLLOUTS = 8, 4
SEEDS = tuple(derive_seed("probe", index) for index in range(TASKS))


def random_groups(make_env: EnvFactory, *, max_envs: int = ROLLOUTS, **runner_options: Any) -> list[Group]:
    """Play a few groups at random. They are the same in every run, and so are the axes that they give a template."""
    with make_env() as env:
        player = partial(_random_replies, deepcopy(env.action_space))
    with GroupRunner(lambda: limited(make_env()), group_size=ROLLOUTS, max_envs=max_envs, **runner_options) as runner:
        return runner.collect(player, SEEDS)


def limited(env: gymnasium.Env) -> gymnasium.Env:
    return TimeLimit(env, max_steps_of(env))


def random_command(actions: gymnasium.Space, info: Info, rng: np.random.Generator) -> Any:
    commands = info.get("admissible_actions")
    if commands is not None and len(commands):
        return sorted(commands)[rng.integers(len(commands))]
    actions.seed(int(rng.integers(2**32)))
    # In training, an empty command never reaches the environment.
    return "help" if isinstance(command := actions.sample(), str) and not command.strip() else command


def _random_replies(actions: gymnasium.Space, turns: Sequence[Turn]) -> list[Reply]:
    return [Reply(random_command(actions, turn.info, turn.rng)) for turn in turns]
