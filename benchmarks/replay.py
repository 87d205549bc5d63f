"""The episodes that every side of the throughput benchmark plays, and our own side.

A script decides each reply from the episode's random stream. Each side does all the work of sampling, and is then
made to say what the script says, so all sides see the same valid episodes with replies of the same length.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch

from tjpo_gym import Group, GroupRunner, Reply, Turn
from tjpo_gym.advantages import grpo
from tjpo_gym.agents import TrainConfig
from tjpo_gym.agents.agent import make_policy
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.optim.optimizer import make_adam
from tjpo_gym.agents.sampling.engine import seed_of
from tjpo_gym.agents.sampling.local_engine import LocalEngine
from tjpo_gym.agents.trainer import advantage_terms, steps_with_advantages, update_policy
from tjpo_gym.rollout.players import Expert

EXPERT = Expert(noise=0.25)
WORDS = "the a box is on in to left right up down go take open need first then so it must I see room find put".split()  # noqa: SIM905


class Side:
    """What the sides have in common: the model, the environments, the script and the advantages."""

    def __init__(self, model: Any, tokenizer: Any, config: TrainConfig) -> None:
        self.model, self.tokenizer, self.config = model, tokenizer, config
        self.environments = Environments(config, None, None)
        self.runner = GroupRunner(partial(self.environments.for_warm_start, expert=True), group_size=config.group_size)
        self.words = [self.encode(f" {word}")[-1] for word in WORDS]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def script(self, turns: Sequence[Turn]) -> list[list[int]]:
        """The expert's action, or now and then a random one. In free text, a thought of random words comes first."""
        actions = [self.encode(reply.text) for reply in EXPERT(turns)]
        if self.config.replies == "constrained":
            return actions
        start, end = self.encode("<think>"), self.encode("</think>")
        room = self.config.max_reply_tokens - len(start) - len(end)
        return [
            [*start, *turn.rng.choice(self.words, room - len(action)).tolist(), *end, *action]
            for turn, action in zip(turns, actions, strict=True)
        ]

    def steps_of(self, groups: Sequence[Group]) -> list[tuple[Any, float]]:
        if self.config.base_advantage == "grpo":
            terms = [{"": grpo([[reward_of(e.steps[0].action)] for e in group.episodes])} for group in groups]
        else:
            descriptor = self.environments.descriptors[self.environments.descriptor]
            terms = [advantage_terms(group, descriptor, self.config) for group in groups]
        return steps_with_advantages(groups, terms)


def reward_of(reply: str) -> float:
    """For one turn. The game's own reward would mostly tie, and we would then skip the update that TRL makes."""
    return zlib.crc32(reply.encode()) % 100 / 100


class Ours(Side):
    def __init__(self, model: Any, tokenizer: Any, config: TrainConfig) -> None:
        super().__init__(model, tokenizer, config)
        self.policy = make_policy(model, tokenizer, config)
        self.reference = self.policy.frozen_copy() if config.kl_weight else None
        self.optimizer, self.parallel = make_adam(model, config.learning_rate), DataParallel(model.device)

    def iterate(self, tasks: Sequence[int]) -> tuple[list[Group], float]:
        """Play and learn. Returns the groups, and the mean norm of the gradients."""
        player = self._chooser() if self.config.replies == "constrained" else self._writer()
        groups = self.runner.collect(player, tasks)
        steps = self.steps_of(groups)
        updates = update_policy(self.policy, self.reference, self.optimizer, steps, 0, self.config, self.parallel)
        return groups, fmean(update["grad_norm"] for update in updates)

    def _chooser(self) -> Any:
        sampler = self.policy.sampler()

        def play(turns: Sequence[Turn]) -> list[Reply]:
            pairs = zip(sampler.options(turns), self.script(turns), strict=True)
            return [options.reply(options.trie.spellings.index(tuple(tokens))) for options, tokens in pairs]

        return play

    def _writer(self) -> Any:
        engine = ScriptedEngine(self.policy.packed, self.tokenizer, batch_size=self.config.decode_batch_size)
        sampler = self.policy.sampler(engine)

        def play(turns: Sequence[Turn]) -> list[Reply]:
            rngs = [np.random.default_rng(index) for index in range(len(turns))]
            engine.scripts = {seed_of(rng): iter(tokens) for rng, tokens in zip(rngs, self.script(turns), strict=True)}
            return sampler([Turn(turn.observation, turn.info, rng) for turn, rng in zip(turns, rngs, strict=True)])

        return play


class ScriptedEngine(LocalEngine):
    scripts: dict[int, Any]  # The tokens that are left to say, by the present state of their request's stream.

    def draw(self, logprobs: torch.Tensor, rngs: Sequence[np.random.Generator]) -> torch.Tensor:
        scripts = [self.scripts.pop(seed_of(rng)) for rng in rngs]
        drawn = super().draw(logprobs, rngs)
        self.scripts.update(zip(map(seed_of, rngs), scripts, strict=True))
        return drawn.new_tensor([next(script) for script in scripts])
