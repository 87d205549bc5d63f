"""A new advantage estimator, passed to our trainer: RLOO, which compares each episode with the mean of the others.

python rloo.py
"""

import numpy as np

from tjpo_gym import Group
from tjpo_gym.agents import TrainConfig, train


def rloo(group: Group) -> list[np.ndarray]:
    returns = np.array([sum(step.reward for step in episode.steps) for episode in group.episodes])
    others = (returns.sum() - returns) / (len(returns) - 1)
    return [np.full(len(episode.steps), lead) for episode, lead in zip(group.episodes, returns - others, strict=True)]


CONFIG = TrainConfig(
    env="tjpo_gym/Sokoban-v0",
    env_kwargs={"outer_wall": False},
    eval_split="test",
    prompt="{observation}",
    warm_start_steps=200,
    iterations=60,
    eval_tasks=128,
)

if __name__ == "__main__":
    print(train(CONFIG, advantage=rloo))
