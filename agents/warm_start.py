"""The warm start: supervised fine-tuning (SFT) on the environment's expert, before RL."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from torch.nn.utils import clip_grad_norm_
from tqdm import trange

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.optim.optimizer import lr_schedule, make_adam, require_finite_update
from tjpo_gym.agents.policy.base import LanguagePolicy, TokenizedReply
from tjpo_gym.agents.run.run import Run
from tjpo_gym.contract.conventions import listed_actions
from tjpo_gym.contract.replies import format_reply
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
    """Play training tasks with the expert, or at random if there is no warm start, and return the distinct turns."""
    write = environments.reply_format.writer()
    player: Policy = (
        Expert(noise=_EXPERT_NOISE, write=write) if config.warm_start_steps else partial(random_player, write=write)
    )
    make_env = partial(environments.for_training, expert=bool(config.warm_start_steps))
    tasks = [derive_seed("warm start", config.seed, index) for index in range(config.warm_start_tasks)]
    examples: dict[Example, None] = {}
    with environments.runner(make_env, group_size=1) as runner:
        for start in trange(0, len(tasks), _TASKS_AT_ONCE, desc="examples", leave=False, disable=None):
            for group in runner.collect(player, tasks[start : start + _TASKS_AT_ONCE]):
                examples |= dict.fromkeys(example for episode in group.episodes for example in _examples_in(episode))
    return list(examples)


def texts_of(examples: Iterable[Example], write: Callable[[str], str] = format_reply) -> Iterator[str]:
    for example in examples:
        yield example.prompt
        yield from map(write, example.commands or [example.advice or ""])


def sft_targets(
    policy: LanguagePolicy, examples: list[Example], config: TrainConfig, environments: Environments
) -> list[TokenizedReply]:
    """Tokenize the expert's replies. The `examples` from which a tiny model was built serve if their prompts fit."""
    if not examples or not all(policy.encode.fits(example.prompt) for example in examples):
        examples = gather_examples(config, environments)
    advised = (policy.tokenize_reply(prompt, commands, advice) for prompt, commands, advice in examples if advice)
    if not (targets := [reply for reply in advised if reply is not None]):
        raise InputError(
            "the expert won no task by admissible commands; raise warm_start_tasks, mend expert_action(), "
            "or train with warm_start_steps 0."
        )
    return targets


def train_sft(
    policy: LanguagePolicy, targets: list[TokenizedReply], config: TrainConfig, run: Run, parallel: DataParallel
) -> None:
    """Maximise the likelihood of the targets, under the same constraint, if any, as in sampling."""
    optimizer = make_adam(policy.model, config.warm_start_learning_rate)
    start, size = run.progress.warm_start_steps, config.warm_start_batch_size
    scheduler = lr_schedule(optimizer, total=config.warm_start_steps, done=start)
    rng = np.random.default_rng(derive_seed("imitation", config.seed))
    stream = islice((targets[index] for _ in count() for index in rng.permutation(len(targets))), start * size, None)
    for _ in (progress := run.sft_steps(optimizer)):
        batch = list(islice(stream, size))
        num_tokens, total = sum(reply.num_scored_tokens for reply in batch), 0.0
        for scores in policy.score(parallel.shard(batch, batch)):
            loss = -scores.logprobs.sum() / num_tokens
            loss.backward()
            total += loss.item()
        parallel.all_reduce_gradients(policy.model)
        with run.updating():
            grad_norm = clip_grad_norm_(policy.model.parameters(), config.max_grad_norm).item()
            require_finite_update(optimizer, parallel.all_reduce({"loss": total})["loss"], grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        progress.set_postfix(loss=f"{total:.3f}", refresh=False)


def _examples_in(episode: Episode) -> Iterator[Example]:
    for prompt, info in decision_points(episode):
        # In a lost episode a slip may have left no way to win, and then the advice means nothing.
        advice = info.get("expert_action") if episode.success else None
        yield Example(prompt, listed_actions(info), advice)
