"""The episodes that every side of the throughput benchmark plays, and our own side.

A script decides each reply from the episode's random stream. Each side does all the work of sampling, and is then
made to say what the script says, so all sides see the same valid episodes with replies of the same length.
"""

import math
import zlib
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import Any

import numpy as np
import shop
import torch

from tjpo_gym import Group, GroupRunner, Reply, Turn
from tjpo_gym.advantages import grpo
from tjpo_gym.agents import TrainConfig
from tjpo_gym.agents.agent import make_policy
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.model.reference import Reference
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.optim.optimizer import make_adam
from tjpo_gym.agents.pipeline import make_credit
from tjpo_gym.agents.sampling.engine import Request, seed_of
from tjpo_gym.agents.sampling.local_engine import LocalEngine
from tjpo_gym.agents.trainer import score_by, score_group, steps_with_advantages, update_policy
from tjpo_gym.descriptors import describe_all
from tjpo_gym.rollout.players import Expert, ExpertActions

ANSWER_LENGTH = 24
WORDS = "the a box is on in to left right up down go take open need first then so it must I see room find put".split()  # noqa: SIM905


class Side:
    """What the sides have in common: the model, the environments, the script and the advantages."""

    player = Expert(noise=0.25)
    median_length, sigma = 160, 0.7  # Of a long reply.
    rollout_seconds: float | None = None  # Of the last iteration.

    def __init__(self, model: Any, tokenizer: Any, config: TrainConfig) -> None:
        self.environments = Environments(config, None, None)
        self.model, self.tokenizer, self.config = model, tokenizer, self.environments.config
        around = (lambda env: env) if self.environments.tools else ExpertActions
        make_env = partial(self.environments.for_warm_start, around)
        self.runner = GroupRunner(make_env, group_size=config.group_size)
        self.words = [self.encode(f" {word}")[-1] for word in WORDS]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def script(self, turns: Sequence[Turn]) -> list[list[int]]:
        """The expert's action, or now and then a random one. In free text, a thought of random words comes first."""
        end = [self.tokenizer.eos_token_id]
        if self.environments.tools:
            return [self._call_or_answer(turn) + end for turn in turns]
        if self.config.reply_format == "raw":
            return [self._filler(turn, 1) + end for turn in turns]
        actions = [self.encode(reply.text) for reply in self.player(turns)]
        if self.config.replies == "constrained":
            return actions
        start, end = self.encode("<think>"), self.encode("</think>")
        return [
            [*start, *self._filler(turn, len(start + end + action)), *end, *action]
            for turn, action in zip(turns, actions, strict=True)
        ]

    def steps_of(self, groups: Sequence[Group]) -> list[tuple[Any, float]]:
        name = self.environments.descriptor
        credit = make_credit(self.environments)
        scored = []
        for group in groups:
            if self.config.base_advantage == "grpo":
                scored.append(score_by(_grpo_of_replies, group, np.empty(0)))
            else:
                descriptors = describe_all(name, self.environments.descriptors[name], group.episodes)
                scored.append(score_group(group, descriptors, credit, self.config.diversity_weight, self.config))
        return steps_with_advantages(scored)

    def _filler(self, turn: Turn, taken: int) -> list[int]:
        """Random words for the rest of a reply. A short one fills its limit, and a long one's length is log-normal."""
        length = most = self.config.max_reply_tokens
        if most > self.median_length:
            length = min(round(turn.rng.lognormal(math.log(self.median_length), self.sigma)), most)
        return turn.rng.choice(self.words, max(length - taken, 1)).tolist()

    def _call_or_answer(self, turn: Turn) -> list[int]:
        if sum(message.role == "tool" for message in turn.observation.messages) < shop.CALLS:
            return self.encode(shop.random_call(turn.rng))
        return self.encode("So") + turn.rng.choice(self.words, ANSWER_LENGTH).tolist()


def _grpo_of_replies(group: Group) -> list[np.ndarray]:
    return grpo([[0] * (len(one.steps) - 1) + [reward_of(one.steps[-1].action)] for one in group.episodes])


def reward_of(reply: str) -> float:
    """For GRPO. The task's own reward would mostly tie, and we would then skip the update that TRL makes."""
    return zlib.crc32(reply.encode()) % 100 / 100


class Ours(Side):
    def __init__(self, model: Any, tokenizer: Any, config: TrainConfig) -> None:
        super().__init__(model, tokenizer, config)
        self.policy = make_policy(model, tokenizer, self.config)
        self.environments.renderer = self.policy.renderer
        self.reference = Reference(model) if config.kl_weight else None
        self.optimizer, self.parallel = make_adam(model, config.learning_rate), DataParallel(model.device)

    def iterate(self, tasks: Sequence[int]) -> tuple[list[Group], float]:
        """Play and learn. Returns the groups, and the mean norm of the gradients."""
        started = perf_counter()
        groups = self.runner.collect(self.sampler(), tasks)
        self.rollout_seconds = perf_counter() - started
        steps = self.steps_of(groups)
        updates = update_policy(self.policy, self.reference, self.optimizer, steps, 0, self.config, self.parallel)
        return groups, fmean(update["grad_norm"] for update in updates)

    def sampler(self) -> Any:
        return self._chooser() if self.config.replies == "constrained" else self._writer()

    def _chooser(self) -> Any:
        sampler = self.policy.sampler()

        def play(turns: Sequence[Turn]) -> list[Reply]:
            pairs = zip(sampler.options(turns), self.script(turns), strict=True)
            return [options.reply(options.trie.spellings.index(tuple(tokens))) for options, tokens in pairs]

        return play

    def _writer(self) -> Any:
        size = self.config.decode_batch_size
        engine = ScriptedEngine(self.policy.packed, self.tokenizer, batch_size=size)
        sampler = self.policy.streaming_sampler(engine)

        def play(turns: Sequence[Turn]) -> list[Reply]:
            rngs = [np.random.default_rng(index) for index in range(len(turns))]
            engine.scripts = dict(zip(map(seed_of, rngs), self.script(turns), strict=True))
            return sampler([Turn(turn.observation, turn.info, rng) for turn, rng in zip(turns, rngs, strict=True)])

        return play


class RandomPlay(Ours):
    """Plays as at the start of training, when nearly every episode runs to its limit."""

    player = Expert(noise=1.0)
    median_length, sigma = 100, 0.52  # Replies have 114 tokens on average.


class ScriptedEngine(LocalEngine):
    """Carries each token of the script in place of its random number, and says it after drawing another."""

    scripts: dict[int, list[int]]  # By the request's seed.

    def quantiles(self, request: Request, count: int) -> np.ndarray:
        return np.resize(self.scripts[request.seed], count)

    def draw(self, chances: torch.Tensor, quantiles: torch.Tensor) -> torch.Tensor:
        super().draw(chances, quantiles / chances.shape[1])
        return quantiles.long()
