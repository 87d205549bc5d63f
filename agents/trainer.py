"""The training run, top to bottom: warm start, RL on groups of rollouts, evaluation."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from tqdm import tqdm, trange

from tjpo_gym import metrics
from tjpo_gym.advantages import Advantages, add_terms, diversity_term, grpo, step_term
from tjpo_gym.agents import models, run_folder, warm_start
from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.loss import backward_policy_loss
from tjpo_gym.agents.optimizer import Optimizer
from tjpo_gym.agents.policy import LanguagePolicy, Sample
from tjpo_gym.diversity import Determinantal, Pairwise
from tjpo_gym.errors import InputError
from tjpo_gym.hashing import derive_seed
from tjpo_gym.hosts import EnvFactory
from tjpo_gym.records import Episode, Group, decision_points
from tjpo_gym.runner import GroupRunner

Estimator = Callable[[Group], Sequence[Sequence[float] | np.ndarray]]
Terms = dict[str, Advantages]  # The parts of a group's advantage, by name.


def train(
    config: TrainConfig,
    *,
    make_env: EnvFactory | None = None,
    make_eval_env: EnvFactory | None = None,
    advantage: Estimator | None = None,
) -> Path:
    """Train a policy and return its run folder.

    Args:
        config: The settings.
        make_env: Returns a new environment without our wrappers, in place of `config.env`.
        make_eval_env: The same for the evaluation, whose tasks then count as held out.
        advantage: Gives a group's step advantages, one array for each episode, in place of those in `config`.
    """
    # Whatever can be wrong with the settings shows before the folder is touched.
    run_folder.check_available(config)
    environments = Environments(config, make_env, make_eval_env)
    policy = _starting_policy(config, environments)
    method = config.method if advantage is None else "custom advantage"
    folder = run_folder.create(config, method)
    tqdm.write(f"{method}: {config.env}, {policy.model.num_parameters():,} parameters, run folder {folder}")

    before, _ = _evaluate(policy, config, environments)
    _reinforce(policy, config, environments, advantage, folder)
    policy.model.save_pretrained(folder / run_folder.MODEL)
    policy.tokenizer.save_pretrained(folder / run_folder.MODEL)

    after, groups = _evaluate(policy, config, environments)
    settings = {
        "method": method,
        "split": environments.eval_split,
        "held_out": environments.held_out,
        "temperature": config.eval_temperature,
    }
    run_folder.write_evaluation(folder, settings | after | {"before_rl": before}, groups)
    return folder


def _starting_policy(config: TrainConfig, environments: Environments) -> LanguagePolicy:
    """A pretrained or a tiny model, after its warm start. From here on, the two are treated alike."""
    pretrained = models.load_pretrained(config.model) if config.model else None
    examples = warm_start.gather_examples(config, environments) if config.warm_start_steps or not pretrained else []
    model, tokenizer = pretrained or models.build_tiny(
        warm_start.texts_of(examples),
        layers=config.tiny_layers,
        width=config.tiny_width,
        seed=derive_seed("weights", config.seed),
    )
    policy = LanguagePolicy(model, tokenizer, token_budget=config.token_budget)
    if config.warm_start_steps:
        warm_start.imitate(policy, warm_start.choices_to_imitate(policy, examples), config)
    return policy.at_temperature(config.temperature)


def _reinforce(
    policy: LanguagePolicy, config: TrainConfig, environments: Environments, advantage: Estimator | None, folder: Path
) -> None:
    optimizer = Optimizer(
        policy.model,
        learning_rate=config.learning_rate,
        updates=config.iterations * config.updates,
        max_grad_norm=config.max_grad_norm,
    )
    with (
        GroupRunner(environments.for_training, group_size=config.group_size, workers=config.workers) as runner,
        trange(config.iterations, desc="RL", disable=None) as progress,
    ):
        for iteration in progress:
            started = time.perf_counter()
            tasks = [derive_seed("training", config.seed, iteration, index) for index in range(config.groups)]
            groups = runner.collect(policy.sampler(), tasks)
            terms = [
                _custom_terms(group, advantage) if advantage else _tjpo_terms(group, config, environments.descriptor)
                for group in groups
            ]
            updates = []
            for batch in _minibatches(groups, terms, config.updates):
                losses = backward_policy_loss(policy, batch, clip=config.clip, entropy_weight=config.entropy_weight)
                updates.append(losses | optimizer.step())

            line = {
                "iteration": iteration,
                **{name: fmean(update[name] for update in updates) for name in updates[0]},
                **_rollout_metrics(groups, environments.descriptor),
                **_advantage_sizes(terms),
                "seconds": time.perf_counter() - started,
            }
            run_folder.append_metrics(folder, line)
            progress.set_postfix({name: f"{line[name] or 0:.3f}" for name in ("success", "diversity")}, refresh=False)


def _tjpo_terms(group: Group, config: TrainConfig, descriptor: str | None) -> Terms:
    """The terms that `advantages.tjpo` adds up, kept apart so that the metrics can show that each one acts."""
    episodes = group.episodes
    rewards = [[step.reward for step in episode.steps] for episode in episodes]
    is_gigpo = config.base_advantage == "gigpo"
    terms = {"episode": grpo(rewards, normalize=config.normalize, episode_stats="steps" if is_gigpo else "episodes")}
    if is_gigpo:
        anchors = [[info["anchor"] for _, info in decision_points(episode)] for episode in episodes]
        terms["step"] = step_term(
            rewards, anchors, gamma=config.gamma, weight=config.step_weight, normalize=config.normalize
        )
    if config.diversity_weight and descriptor:
        terms["diversity"] = diversity_term(
            rewards,
            _descriptor_rows(episodes, descriptor),
            weight=config.diversity_weight,
            functional=Pairwise() if config.functional == "pairwise" else Determinantal(),
            # With no valid step, an episode's empty descriptor would be the group's outlier and earn the most.
            eligible=[any(step.valid for step in episode.steps) for episode in episodes],
        )
    return terms


def _custom_terms(group: Group, advantage: Estimator) -> Terms:
    arrays = [np.asarray(values, dtype=np.float64) for values in advantage(group)]
    shapes, expected = [array.shape for array in arrays], [(len(episode.steps),) for episode in group.episodes]
    if shapes != expected or not all(np.isfinite(array).all() for array in arrays):
        raise InputError(
            f"advantage must give one finite number for each step, so the shapes {expected}; "
            f"for task {group.task_id!r} it gave {[array.tolist() for array in arrays]}."
        )
    return {"custom": arrays}


def _minibatches(groups: Sequence[Group], terms: Sequence[Terms], count: int) -> list[list[tuple[Sample, float]]]:
    """Equal cuts of the steps. They are not shuffled: a group's steps repeat each other, and merge if kept together."""
    steps = [
        (step.extra, value)
        for group, parts in zip(groups, terms, strict=True)
        for episode, values in zip(group.episodes, add_terms(*parts.values()), strict=True)
        for step, value in zip(episode.steps, values.tolist(), strict=True)
    ]
    return [steps[start:end] for start, end in pairwise(len(steps) * cut // count for cut in range(count + 1))]


def _rollout_metrics(groups: Sequence[Group], descriptor: str | None) -> dict[str, Any]:
    samples: list[Sample] = [step.extra for group in groups for episode in group.episodes for step in episode.steps]
    surprise = metrics.mean_or_none(-log_prob for sample in samples for log_prob in sample.log_probs)
    solved = metrics.successes_by_task(groups)
    scores = [Pairwise().score(_descriptor_rows(episodes, descriptor)) for episodes in solved] if descriptor else []
    return {
        **metrics.outcomes(groups),
        "diversity": metrics.mean_or_none(scores),
        "entropy": surprise,
        "steps": len(samples),
        "distinct_prompts": len({sample.choice.prompt for sample in samples}),
    }


def _advantage_sizes(terms: Sequence[Terms]) -> dict[str, float]:
    return {
        f"{name}_advantage": float(np.abs(np.concatenate([values for parts in terms for values in parts[name]])).mean())
        for name in terms[0]
    }


def _descriptor_rows(episodes: Sequence[Episode], descriptor: str) -> np.ndarray:
    return np.array([episode.steps[-1].info["descriptors"][descriptor] for episode in episodes])


def _evaluate(
    policy: LanguagePolicy, config: TrainConfig, environments: Environments
) -> tuple[dict[str, Any], list[Group]]:
    sampler = policy.at_temperature(config.eval_temperature).sampler()
    with GroupRunner(environments.for_evaluation, group_size=config.eval_rollouts, workers=config.workers) as runner:
        groups = runner.collect(sampler, environments.eval_tasks, seed=config.seed)
    return metrics.summarize(groups, environments.descriptors), groups
