"""Stable-Baselines3's PPO on Gymnasium's FrozenLake, with and without `DiversityBonus`.

pip install stable-baselines3
python sb3_ppo.py
"""

from dataclasses import dataclass
from statistics import fmean

import gymnasium
import torch
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from tjpo_gym import GroupRunner, Reply
from tjpo_gym.metrics import summarize
from tjpo_gym.templates import Visits
from tjpo_gym.wrappers import DiversityBonus


@dataclass(frozen=True)
class Options:
    weight: float = 5.0
    """Of the bonus. A win pays 1, and two routes are 0.2 to 0.4 apart."""
    seeds: tuple[int, ...] = (0, 1, 2)
    steps: int = 40_000
    """Of training, for each run."""


def lake() -> gymnasium.Env:
    return gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=20)


def lake_with_bonus(weight: float) -> gymnasium.Env:
    return DiversityBonus(lake(), Visits(range(16)), weight, on_routes=True, among_successes=True)


def trained(weight: float, seed: int, steps: int) -> PPO:
    envs = make_vec_env(lambda: lake_with_bonus(weight), n_envs=16, seed=seed)
    settings = {"n_steps": 64, "batch_size": 512, "n_epochs": 4, "learning_rate": 0.03, "gamma": 0.9}
    # With hidden layers, what is learned on the first route spreads to all cells, and the others are seldom found.
    return PPO("MlpPolicy", envs, policy_kwargs={"net_arch": []}, seed=seed, device="cpu", **settings).learn(steps)


def evaluate(model: PPO) -> dict[str, float]:
    """Means over 64 groups of 8 sampled episodes, on the lake without the bonus."""

    def policy(turns):
        return [Reply(action) for action in model.predict([turn.observation for turn in turns])[0].tolist()]

    with GroupRunner(lake, group_size=8) as runner:
        figures = summarize(runner.collect(policy, range(64)), {})
    return {name: figures[name] or 0.0 for name in ("success", "distinct_routes", "mean_length")}


def main(options: Options) -> dict[float, dict[str, float]]:
    torch.set_num_threads(1)  # The network is too small to gain from more.
    means = {}
    for weight in (0.0, options.weight):
        runs = [evaluate(trained(weight, seed, options.steps)) for seed in options.seeds]
        means[weight] = {name: fmean(run[name] for run in runs) for name in runs[0]}
        for label, figures in [*zip(options.seeds, runs, strict=True), ("mean", means[weight])]:
            print(f"weight {weight:g}, seed {label}:", *(f"{name} {value:.3f}" for name, value in figures.items()))
    return means


if __name__ == "__main__":
    main(tyro.cli(Options))
