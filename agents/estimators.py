"""The advantages of a played group, from the settings or from the user's own function."""

from collections.abc import Sequence

import numpy as np

from tjpo_gym.advantages import Advantages, EpisodeStats, add_terms, diversity_term, episode_term, step_term
from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.policy.base import Sample
from tjpo_gym.diversity import Determinantal, Pairwise
from tjpo_gym.errors import InputError
from tjpo_gym.metrics import describe_all
from tjpo_gym.records import Episode, Estimator, Group, decision_points
from tjpo_gym.routes import erase_loops

Terms = dict[str, Advantages]  # The parts of a group's advantage, by name.


def tjpo_terms(group: Group, config: TrainConfig, environments: Environments) -> Terms:
    """The terms that `advantages.tjpo` adds up, kept apart so that the metrics can show that each one acts."""
    episodes = group.episodes
    # A bad reply's penalty falls on its own step. Discounted, it would rank such replies by their position.
    penalties = [[step.info.get("action_penalty", 0.0) for step in episode.steps] for episode in episodes]
    rewards = [[step.reward + step.info.get("action_penalty", 0.0) for step in episode.steps] for episode in episodes]
    if not any(step.command for episode in episodes for step in episode.steps):
        rewards = penalties = [[0.0] * len(episode.steps) for episode in episodes]  # No reply is better than another.
    is_gigpo = config.base_advantage == "gigpo"
    stats: EpisodeStats = "steps" if is_gigpo else "episodes"
    terms = {"episode": episode_term(rewards, normalize=config.normalize, episode_stats=stats, penalties=penalties)}
    if is_gigpo:
        anchors = [[info["anchor"] for _, info in decision_points(episode)] for episode in episodes]
        terms["step"] = step_term(
            rewards,
            anchors,
            gamma=config.gamma,
            weight=config.step_weight,
            normalize=config.normalize,
            penalties=penalties,
        )
    if config.diversity_weight:
        name = environments.descriptor
        terms["diversity"] = diversity_term(
            rewards,
            describe_all(name, environments.descriptors[name], map(erase_loops, episodes))
            if config.credit_on_routes
            else descriptor_rows(episodes, name),
            weight=config.diversity_weight,
            functional=Pairwise() if config.functional == "pairwise" else Determinantal(),
            # With no valid step, an episode's empty descriptor would be the group's outlier and earn the most.
            eligible=[
                any(step.valid for step in episode.steps) and (episode.success or not config.credit_among_successes)
                for episode in episodes
            ],
        )
    return terms


def custom_terms(group: Group, advantage: Estimator) -> Terms:
    arrays = [np.asarray(values, dtype=np.float64) for values in advantage(group)]
    shapes, expected = [array.shape for array in arrays], [(len(episode.steps),) for episode in group.episodes]
    if shapes != expected or not all(np.isfinite(array).all() for array in arrays):
        raise InputError(
            f"advantage must give one finite number for each step, so the shapes {expected}; "
            f"for task {group.task_id!r} it gave {[array.tolist() for array in arrays]}."
        )
    return {"custom": arrays}


def samples_with_advantages(groups: Sequence[Group], terms: Sequence[Terms]) -> list[tuple[Sample, float]]:
    return [
        (step.extra, value)
        for group, parts in zip(groups, terms, strict=True)
        for episode, values in zip(group.episodes, add_terms(*parts.values()), strict=True)
        for step, value in zip(episode.steps, values.tolist(), strict=True)
    ]


def descriptor_rows(episodes: Sequence[Episode], descriptor: str) -> np.ndarray:
    return np.array([episode.steps[-1].info["descriptors"][descriptor] for episode in episodes])
