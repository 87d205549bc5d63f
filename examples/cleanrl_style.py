"""TJPO in one file, with a small network in place of a language model: only the wrappers, the runner and `advantages`.

python cleanrl_style.py
"""

from dataclasses import dataclass

import gymnasium
import numpy as np
import torch
import tyro

from tjpo_gym import Group, GroupRunner, Reply, Turn
from tjpo_gym.advantages import tjpo
from tjpo_gym.templates import Visits
from tjpo_gym.wrappers import AnchorState, DescriptorFeatures

CELLS, MOVES = 16, 4


@dataclass(frozen=True)
class Args:
    seed: int = 0
    iterations: int = 100
    groups: int = 8
    """Groups of 8 episodes in each iteration."""
    diversity_weight: float = 0.5
    """0 gives GiGPO."""
    learning_rate: float = 0.01


def make_env() -> gymnasium.Env:
    env = gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=20)
    return AnchorState(DescriptorFeatures(env, {"cells": Visits(range(CELLS))}))


def advantages_of(group: Group, weight: float) -> list[np.ndarray]:
    episodes = group.episodes
    return tjpo(
        rewards=[[step.reward for step in episode.steps] for episode in episodes],
        # A step's anchor is in the info that came before its action.
        anchors=[[e.initial_info["anchor"], *(step.info["anchor"] for step in e.steps[:-1])] for e in episodes],
        descriptors=[episode.steps[-1].info["descriptors"]["cells"] for episode in episodes],
        diversity_weight=weight,
        eligible=[episode.success for episode in episodes],
    )


def main(args: Args) -> list[float]:
    torch.manual_seed(args.seed)
    network = torch.nn.Sequential(torch.nn.Embedding(CELLS, 16), torch.nn.Tanh(), torch.nn.Linear(16, MOVES))
    torch.nn.init.zeros_(network[-1].weight)  # So that play starts near uniform.
    optimizer = torch.optim.Adam(network.parameters(), lr=args.learning_rate)

    @torch.no_grad()
    def policy(turns: list[Turn]) -> list[Reply]:
        chances = network(torch.tensor([turn.observation for turn in turns])).double().softmax(dim=1).numpy()
        # `extra` stays with the step, so it can carry what the update needs.
        return [Reply(int(t.rng.choice(MOVES, p=p)), extra=t.observation) for t, p in zip(turns, chances, strict=True)]

    successes = []
    with GroupRunner(make_env, group_size=8) as runner:
        for iteration in range(args.iterations):
            tasks = range(iteration * args.groups, (iteration + 1) * args.groups)
            groups = runner.collect(policy, tasks, seed=args.seed)
            episodes = [episode for group in groups for episode in group.episodes]
            cells, moves = torch.tensor([(step.extra, step.action) for e in episodes for step in e.steps]).T
            advantages = np.concatenate([a for group in groups for a in advantages_of(group, args.diversity_weight)])

            # With one update for each batch, PPO's ratio is 1, and its gradient is this one.
            log_probs = torch.distributions.Categorical(logits=network(cells)).log_prob(moves)
            loss = -(torch.from_numpy(advantages) * log_probs).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            successes.append(np.mean([episode.success for episode in episodes]))
            if iteration % 10 == 9:
                print(
                    f"iteration {iteration + 1}: success {successes[-1]:.2f}, length {len(cells) / len(episodes):.1f}"
                )
    return successes


if __name__ == "__main__":
    main(tyro.cli(Args))
