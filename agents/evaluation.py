"""Plays each evaluation task once for each rollout, and says what came of it."""

from dataclasses import replace
from typing import Any, NamedTuple

from tjpo_gym import metrics
from tjpo_gym.agents.agent import starting_policy
from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.model.devices import choose_device, memory_advice
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.policy.base import Decoding, LanguagePolicy
from tjpo_gym.agents.run.monitor import count_cut_prompts
from tjpo_gym.contract.conventions import raw_observation
from tjpo_gym.hashing import fingerprint
from tjpo_gym.records import Group, Policy
from tjpo_gym.rollout.players import Expert, random_player

SCRIPTED: dict[str, Policy] = {"expert": Expert(), "random": random_player}


class Evaluation(NamedTuple):
    figures: dict[str, Any]
    groups: list[Group]


def evaluate(
    player: LanguagePolicy | Policy, config: TrainConfig, environments: Environments, parallel: DataParallel
) -> Evaluation:
    if isinstance(player, LanguagePolicy):
        decoding = Decoding(
            temperature=config.eval_temperature,
            presence_penalty=config.eval_presence_penalty,
            repetition_penalty=config.eval_repetition_penalty,
        )
        player = player.decoded_with(decoding).sampler()
    make_env = environments.for_evaluation_with_expert if isinstance(player, Expert) else environments.for_evaluation
    with (
        environments.runner(make_env, config.eval_rollouts) as runner,
        memory_advice("sampling"),
    ):
        groups = parallel.collect(runner, player, environments.eval_tasks, seed=config.seed)
    figures = metrics.summarize(groups, environments.eval_descriptors, categories=environments.categories)
    return Evaluation(figures | {"cut_prompts": count_cut_prompts(groups)}, groups)


def evaluate_by_name(name: str, config: TrainConfig, environments: Environments) -> Evaluation:
    """Of a scripted player, or of a Hugging Face model or folder."""
    config = replace(config, model=name, warm_start_steps=0, lora_rank=0, gradient_checkpointing=False)
    parallel = DataParallel(choose_device(config))
    with memory_advice("loading the model"):
        player = SCRIPTED.get(name) or starting_policy(config, environments, parallel.device)[0]
    return evaluate(player, config, environments, parallel)


def conditions(config: TrainConfig, environments: Environments, groups: list[Group]) -> dict[str, Any]:
    """What is needed to know whether two evaluations can be compared."""
    firsts = (group.episodes[0] for group in groups)
    tasks = [
        (episode.task_id, str(raw_observation(episode.initial_observation, episode.initial_info))) for episode in firsts
    ]
    return {
        "env": config.env,
        "env_kwargs": environments.eval_kwargs,
        "split": environments.eval_split,
        "held_out": environments.held_out,
        "intervention": environments.intervention,
        "tasks_hash": fingerprint(tasks),
        "rollouts": config.eval_rollouts,
        "seed": config.seed,
        "replies": config.replies,
        "max_reply_tokens": config.max_reply_tokens,
        "temperature": config.eval_temperature,
        "presence_penalty": config.eval_presence_penalty,
        "repetition_penalty": config.eval_repetition_penalty,
    }
