"""Stable-Baselines3's PPO, with its default settings, on a world with routes of different lengths."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium
import numpy as np
import torch
import tyro
import worlds
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from tjpo_gym.contract.conventions import StepLimit
from tjpo_gym.hashing import derive_seed
from tjpo_gym.templates import Commands
from tjpo_gym.wrappers import DiversityBonus

_FEATURES = 256
_CHOICES = 12  # Every number of admissible actions up to 4 divides it.
BONUSES: dict[str, dict[str, Any] | None] = {
    "none": None,
    "pairwise": {"weight": 2.0, "on_routes": True, "among_successes": True},
    "coverage": {},
}


class Commute(worlds.Paths):
    """Routes of 2, 4 and 6 steps."""

    paths: ClassVar = {
        "cab": ("hail cab",),
        "tram": ("reach stop", "ride tram", "get off"),
        "foot": ("leave yard", "pass mill", "ford brook", "climb steps", "cross square"),
    }


@dataclass(frozen=True)
class Options:
    world: str = "Commute"
    """Or one of worlds.py."""
    bonuses: tuple[str, ...] = tuple(BONUSES)
    seeds: tuple[int, ...] = (0, 1, 2)
    steps: int = 60_000


class AsNumbers(gymnasium.Wrapper):
    """Shows a network the words of the task and the observation, and lets it choose among the admissible actions."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(0, 1, (_FEATURES,))
        self.action_space = gymnasium.spaces.Discrete(_CHOICES)

    def reset(self, **arguments: Any) -> Any:
        return self._seen(*self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        observation, *ending, info = self.env.step(self._commands[action % len(self._commands)])
        return self._seen(observation, info)[0], *ending, info

    def _seen(self, observation: str, info: dict[str, Any]) -> Any:
        self._commands = info["admissible_actions"]
        features = np.zeros(_FEATURES, np.float32)
        features[[derive_seed(word) % _FEATURES for word in f"{info['task']} {observation}".split()]] = 1
        return features, info


def routes_after_training(world: Any, bonus: dict[str, Any] | None, seed: int, steps: int) -> Counter[str]:
    """Count how each of 300 held-out episodes ends."""

    def make() -> gymnasium.Env:
        env = StepLimit(world())
        return AsNumbers(env if bonus is None else DiversityBonus(env, Commands(), **bonus))

    model = PPO("MlpPolicy", make_vec_env(make, n_envs=8, seed=seed), n_steps=256, seed=seed, device="cpu").learn(steps)
    env = AsNumbers(StepLimit(world("test")))
    counts: Counter[str] = Counter()
    for task in range(300):
        observation, _ = env.reset(seed=task)
        has_ended = False
        while not has_ended:
            observation, _, terminated, truncated, info = env.step(model.predict(observation)[0])
            has_ended = terminated or truncated
        counts[info.get("good_strategy", "lost")] += 1
    return counts


def main(options: Options) -> None:
    torch.set_num_threads(1)
    world = Commute if options.world == "Commute" else getattr(worlds, options.world)
    names = [*world.good, "lost"]
    print(f"| Bonus | Seed | {' | '.join(names)} |\n|---|---|{'---|' * len(names)}")
    for name in options.bonuses:
        for seed in options.seeds:
            counts = routes_after_training(world, BONUSES[name], seed, options.steps)
            print(f"| {name} | {seed} | {' | '.join(str(counts[one]) for one in names)} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
