"""Imitation of the environment's expert, before RL."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from tqdm import trange

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.optim.optimizer import Optimizer
from tjpo_gym.agents.policy.base import LanguagePolicy, TokenizedReply
from tjpo_gym.agents.run.checkpoints import Checkpoints
from tjpo_gym.contract.conventions import format_reply, listed_actions
from tjpo_gym.errors import InputError
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Episode, Policy, decision_points
from tjpo_gym.rollout.players import Expert, random_player

# Slips take the expert off its path, so that the model also sees how to get back.
_EXPERT_NOISE = 0.25
_TASKS_AT_ONCE = 256


class Example(NamedTuple):
    """A prompt, its admissible commands, and the one to imitate, if there is any."""

    prompt: str
    commands: tuple[str, ...]
    advice: str | None


def gather_examples(config: TrainConfig, environments: Environments) -> list[Example]:
    """The distinct turns of the expert on training tasks; without a warm start, those of a random player."""
    player: Policy = Expert(noise=_EXPERT_NOISE) if config.warm_start_steps else random_player
    make_env = environments.with_expert if config.warm_start_steps else environments.for_training
    tasks = [derive_seed("warm start", config.seed, index) for index in range(config.warm_start_tasks)]
    examples: dict[Example, None] = {}
    with environments.runner(make_env, group_size=1) as runner:
        for start in trange(0, len(tasks), _TASKS_AT_ONCE, desc="examples", leave=False, disable=None):
            for group in runner.collect(player, tasks[start : start + _TASKS_AT_ONCE]):
                examples |= dict.fromkeys(_examples_in(group.episodes[0]))
    return list(examples)


def texts_of(examples: Iterable[Example]) -> Iterator[str]:
    for example in examples:
        yield example.prompt
        yield from map(format_reply, example.commands or [example.advice or ""])


def sft_targets(policy: LanguagePolicy, examples: Iterable[Example]) -> list[TokenizedReply]:
    advised = (policy.tokenize_reply(prompt, commands, advice) for prompt, commands, advice in examples if advice)
    choices = [choice for choice in advised if choice is not None]
    if not choices:
        raise InputError(
            "the expert won no task by admissible commands; raise warm_start_tasks, mend expert_action(), "
            "or train with warm_start_steps 0."
        )
    return choices


def run_sft(
    policy: LanguagePolicy,
    choices: list[TokenizedReply],
    config: TrainConfig,
    parallel: DataParallel,
    checkpoints: Checkpoints,
) -> None:
    """Maximise the likelihood of the choices, under the same constraint, if any, as in sampling."""
    optimizer = Optimizer(
        policy.model,
        learning_rate=config.warm_start_learning_rate,
        updates=config.warm_start_steps,
        max_grad_norm=config.max_grad_norm,
    )
    checkpoints.follow_warm_start(optimizer)
    start, size = checkpoints.progress.warm_start_steps, config.warm_start_batch_size
    stream = _shuffled_forever(choices, np.random.default_rng(derive_seed("imitation", config.seed)))
    stream = islice(stream, start * size, None)
    bar = {"desc": "warm start", "initial": start, "total": config.warm_start_steps, "disable": parallel.hides_progress}
    for _ in (progress := trange(start, config.warm_start_steps, **bar)):
        batch = list(islice(stream, size))
        tokens = sum(choice.num_scored_tokens for choice in batch)
        total = 0.0
        for scores in policy.score(parallel.shard(batch, batch)):
            loss = -scores.logprobs.sum() / tokens
            loss.backward()
            total += loss.item()
        parallel.all_reduce_gradients(policy.model)
        with checkpoints.warm_start_step():
            optimizer.step(loss=parallel.all_reduce(Counter({"loss": total}))["loss"])
        progress.set_postfix(loss=f"{total:.3f}", refresh=False)


def _examples_in(episode: Episode) -> Iterator[Example]:
    for prompt, info in decision_points(episode):
        # In a lost episode a slip may have left no way to win, and then the advice means nothing.
        advice = info.get("expert_action") if episode.success else None
        yield Example(prompt, listed_actions(info), advice)


def _shuffled_forever(choices: list[TokenizedReply], rng: np.random.Generator) -> Iterator[TokenizedReply]:
    while True:
        yield from (choices[index] for index in rng.permutation(len(choices)))
