"""A policy whose decoding is constrained to the admissible actions.

At each token the logits are divided by the temperature, masked to the trie of the admissible replies, and
renormalised. Sampling and training both get these log-probabilities from `_forward`, so they cannot disagree.
"""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from tjpo_gym.agents.model.linear import for_sampling, replacing_layers
from tjpo_gym.agents.model.logprobs import entropies_of
from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.model.packing import Query, Tokens, width_of
from tjpo_gym.agents.model.prefix_cache import PrefixCache
from tjpo_gym.agents.policy.base import LanguagePolicy, Sample, Scores
from tjpo_gym.agents.rendering.renderer import Renderer
from tjpo_gym.agents.sampling.engine import IMPOSSIBLE, require_finite
from tjpo_gym.contract.conventions import admissible_actions
from tjpo_gym.errors import InputError
from tjpo_gym.records import Message, Reply, Turn
from tjpo_gym.replies import require_writable
from tjpo_gym.rollout.runner import map_turns

_MAX_PROMPTS_KEPT = 2**17


class Fork(NamedTuple):
    """A point at which the replies differ: the tokens so far, and those that may come next."""

    prefix: Tokens
    options: Tokens


class Trie:
    """The token trie of the admissible replies. It holds only the forks, since other tokens have probability 1.

    `paths[r]` spells `replies[r]`, as the index of each fork on its way and of the option that it takes there.
    """

    def __init__(self, tokens_by_reply: Mapping[str, Tokens]) -> None:
        options: dict[Tokens, set[int]] = defaultdict(set)
        for tokens in tokens_by_reply.values():
            for length, token in enumerate(tokens):
                options[tokens[:length]].add(token)
        spelled: dict[Tokens, str] = {}
        for reply, tokens in tokens_by_reply.items():
            if spelled.setdefault(tokens, reply) != reply or tokens in options:
                raise InputError(f"the model's tokenizer cannot tell {reply!r} from another admissible reply.")

        self.replies = tuple(tokens_by_reply)
        self.spellings = tuple(tokens_by_reply.values())
        self._hash = hash(self.spellings)
        self.forks = [Fork(prefix, tuple(sorted(tokens))) for prefix, tokens in options.items() if len(tokens) > 1]
        fork_at = {fork.prefix: index for index, fork in enumerate(self.forks)}
        self.paths = [
            [
                (fork, self.forks[fork].options.index(token))
                for length, token in enumerate(tokens)
                if (fork := fork_at.get(tokens[:length])) is not None
            ]
            for tokens in tokens_by_reply.values()
        ]

    # By value, so that the tries of different processes merge.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trie) and self.spellings == other.spellings

    def __hash__(self) -> int:
        return self._hash


Node = tuple[Tokens, Fork]  # A fork, and the prompt behind which it stands.


class ConstrainedReply(NamedTuple):
    """One of a trie's replies to a prompt."""

    prompt: Tokens
    trie: Trie
    number: int

    @property
    def tokens(self) -> Tokens:
        return self.trie.spellings[self.number]

    @property
    def num_scored_tokens(self) -> int:
        return len(self.trie.paths[self.number])

    @property
    def decisions(self) -> list[tuple[Node, int]]:
        """The fork of each token that had an alternative, and the option that was taken there."""
        return [((self.prompt, self.trie.forks[fork]), option) for fork, option in self.trie.paths[self.number]]


class ConstrainedPolicy(LanguagePolicy):
    def __init__(self, packed: PackedModel, renderer: Renderer) -> None:
        super().__init__(packed, renderer)
        self.trie = lru_cache(maxsize=1024)(self._trie)
        self._write = lru_cache(maxsize=16384)(self._text_and_tokens)
        self.prompt_tokens = lru_cache(maxsize=4096)(self._prompt_tokens)

    def sampler(self) -> "Sampler":
        return Sampler(self)

    def score(self, replies: Sequence[ConstrainedReply], *, entropy: bool = False) -> Iterator[Scores]:
        decisions = [reply.decisions for reply in replies]
        by_prompt = defaultdict(list)
        for index, reply in enumerate(replies):
            by_prompt[reply.prompt].append(index)
        for row_of, logprobs in self._forward(node for taken in decisions for node, _ in taken):
            indices = [index for prompt in dict.fromkeys(prompt for prompt, _ in row_of) for index in by_prompt[prompt]]
            rows, options = torch.tensor([(row_of[node], option) for i in indices for node, option in decisions[i]]).T
            entropies = entropies_of(logprobs)[rows] if entropy else logprobs.new_zeros(len(rows))
            yield Scores(indices, logprobs[rows, options], entropies)

    def tokenize_reply(self, prompt: str, commands: tuple[str, ...], target: str | Message) -> ConstrainedReply | None:
        if not isinstance(target, str) or target not in commands:
            return None
        trie = self.trie(commands)
        return ConstrainedReply(self.prompt_tokens(prompt), trie, trie.replies.index(self._write(target)[0]))

    @torch.inference_mode()
    def distributions(self, nodes: Iterable[Node], prefix_cache: PrefixCache) -> dict[Node, list[float]]:
        """Compute the log-probability of each option at each of the nodes."""
        found: dict[Node, list[float]] = {}
        for row_of, logprobs in self._forward(nodes, prefix_cache):
            require_finite(logprobs)
            found.update(zip(row_of, logprobs.tolist(), strict=True))
        return found

    def _forward(
        self, nodes: Iterable[Node], prefix_cache: PrefixCache | None = None
    ) -> Iterator[tuple[dict[Node, int], torch.Tensor]]:
        """Yield, for each micro-batch, the row of each distinct node and log-probabilities (nodes, most options)."""
        forks: dict[Tokens, dict[Tokens, list[Fork]]] = defaultdict(lambda: defaultdict(list))
        for prompt, fork in dict.fromkeys(nodes):
            forks[prompt][fork.prefix].append(fork)
        queries = [Query(prompt, list(by_prefix)) for prompt, by_prefix in forks.items()]
        turns: dict[Tokens, torch.Tensor] = {}

        for rows in self.packed.micro_batches(queries, prefix_cache):
            places = {
                (prompt, prefix): (index, row.paths[prompt, prefix][-1])
                for index, row in enumerate(rows)
                for prompt, prefixes in row.queries
                for prefix in prefixes
            }
            keep = bool(prefix_cache and self.packed.conversations and self.packed.supports_trees(width_of(rows)))
            logits, states = self.packed.forward(rows, list(places.values()), prefix_cache, keep_cache=keep)
            turns |= states
            source = {(prompt, fork): i for i, (prompt, prefix) in enumerate(places) for fork in forks[prompt][prefix]}
            width = max(len(fork.options) for _, fork in source)
            options = [fork.options + (-1,) * (width - len(fork.options)) for _, fork in source]
            columns = torch.tensor(options, device=logits.device)
            allowed = logits[torch.tensor(list(source.values()))[:, None], columns].float()
            if self.decoding.penalizes:
                seen = [
                    [(token in prompt, token in fork.prefix) for token in tokens]
                    for (prompt, fork), tokens in zip(source, options, strict=True)
                ]
                allowed = self.decoding.penalized(allowed, *torch.tensor(seen, device=logits.device).unbind(dim=2))
            padding = columns < 0
            allowed = self.decoding.tempered(allowed.masked_fill(padding, IMPOSSIBLE)).masked_fill(padding, IMPOSSIBLE)
            yield {node: row for row, node in enumerate(source)}, allowed.log_softmax(dim=1)
        if prefix_cache:  # Only now, since one that makes room may have been the start of a later row.
            prefix_cache.capacity = max(prefix_cache.capacity, len(turns))
            for prompt, kept in turns.items():
                prefix_cache.keep(prompt, kept)

    def _trie(self, commands: tuple[str, ...]) -> Trie:
        require_writable(commands, self.renderer.reply_format)
        return Trie(dict(map(self._write, commands)))

    def _text_and_tokens(self, command: str) -> tuple[str, Tokens]:
        tokens = self.renderer.encode_reply(command)
        return self.renderer.reply_format.write(command), tokens

    def _prompt_tokens(self, prompt: str) -> Tokens:
        tokens = self.renderer.encode_prompt(prompt)
        return tokens + self.renderer.closing_of_thought(tokens)


class Sampler:
    """Draws replies from a fixed model, which sees each distinct prompt once.

    One pass gives the distribution at every fork of the trie, so no reply needs a decoding loop.
    """

    def __init__(self, policy: ConstrainedPolicy) -> None:
        self._policy = policy
        self._prefix_cache = PrefixCache()
        self._known: dict[tuple[str, tuple[str, ...]], ReplyDistribution] = {}
        self._layers = for_sampling(policy.packed.model, policy.packed.dtype)

    def __call__(self, turns: Sequence[Turn]) -> list[Reply]:
        return [options.draw(turn.rng) for options, turn in zip(self.options(turns), turns, strict=True)]

    def options(self, turns: Sequence[Turn]) -> list["ReplyDistribution"]:
        policy = self._policy
        new = {}
        if len(self._known) > _MAX_PROMPTS_KEPT:  # A loaded agent keeps its sampler for good.
            self._known.clear()

        def key_of(turn: Turn) -> tuple[str, tuple[str, ...]]:
            key = turn.observation, admissible_actions(turn.info)
            if key not in self._known and key not in new:
                prompt = policy.prompt_tokens(turn.observation)
                trie = policy.trie(key[1])
                new[key] = prompt, trie
                policy.packed.require_room(len(prompt) + max((len(fork.prefix) for fork in trie.forks), default=0))
            return key

        keys = map_turns(key_of, turns)
        nodes = ((prompt, fork) for prompt, trie in new.values() for fork in trie.forks)
        with replacing_layers(self._layers):
            logprobs = policy.distributions(nodes, self._prefix_cache)
        for key, (prompt, trie) in new.items():
            self._known[key] = ReplyDistribution(prompt, trie, [logprobs[prompt, fork] for fork in trie.forks])
        return [self._known[key] for key in keys]


class ReplyDistribution:
    """The distribution over the replies to one prompt."""

    def __init__(self, prompt: Tokens, trie: Trie, logprobs_by_fork: list[list[float]]) -> None:
        self._prompt = prompt
        self.trie = trie
        self._logprobs = [tuple([logprobs_by_fork[fork][option] for fork, option in path]) for path in trie.paths]
        self._cumulative = list(accumulate(math.exp(sum(logprobs)) for logprobs in self._logprobs))

    def draw(self, rng: np.random.Generator) -> Reply:
        return self.reply(bisect(self._cumulative, rng.random() * self._cumulative[-1], hi=len(self._cumulative) - 1))

    def reply(self, index: int) -> Reply:
        sample = Sample(ConstrainedReply(self._prompt, self.trie, index), self._logprobs[index])
        return Reply(self.trie.replies[index], sample)
