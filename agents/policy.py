"""A causal language model as a policy, with its decoding constrained to the admissible actions.

At each token the logits are divided by the temperature, masked to the trie of the admissible replies, and
renormalised. Sampling and training both get these log-probabilities from `_forward`, so they cannot disagree.
"""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tjpo_gym.agents import packing
from tjpo_gym.agents.trie import Fork, Tokens, Trie
from tjpo_gym.conventions import admissible_actions, format_reply
from tjpo_gym.errors import InputError
from tjpo_gym.records import Reply, Turn

Node = tuple[Tokens, Fork]  # A fork, and the prompt behind which it stands.


class Choice(NamedTuple):
    """One of a trie's replies to a prompt. Equal choices cost the model the same work, so they can share it."""

    prompt: Tokens
    trie: Trie
    reply: int

    @property
    def decisions(self) -> list[tuple[Node, int]]:
        """For each token that had an alternative: its fork, and the option that was taken."""
        return [((self.prompt, self.trie.forks[fork]), option) for fork, option in self.trie.paths[self.reply]]


class Sample(NamedTuple):
    """A choice, with the log-probability that each of its decisions had when it was drawn."""

    choice: Choice
    log_probs: tuple[float, ...]


class Scores(NamedTuple):
    """One forward pass: which choices it scored, and a value for each of their decisions, end to end."""

    indices: list[int]
    log_probs: torch.Tensor
    entropies: torch.Tensor


class LanguagePolicy:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        temperature: float = 1.0,
        token_budget: int = 4096,
    ) -> None:
        self.model = model.eval()  # Also while it learns: dropout would score another distribution than was sampled.
        self.tokenizer = tokenizer
        self.temperature = temperature
        self.token_budget = token_budget
        self.encode = lru_cache(maxsize=4096)(self._encode)
        self.trie = lru_cache(maxsize=1024)(self._trie)
        self._encode_reply = lru_cache(maxsize=16384)(partial(tokenizer.encode, add_special_tokens=False))

    def at_temperature(self, temperature: float) -> "LanguagePolicy":
        return LanguagePolicy(self.model, self.tokenizer, temperature=temperature, token_budget=self.token_budget)

    def sampler(self) -> "Sampler":
        """A policy for `GroupRunner`. It remembers the model's answers, so take a new one after each update."""
        return Sampler(self)

    def score(self, choices: Sequence[Choice]) -> Iterator[Scores]:
        """Log-probabilities with gradients, a pass at a time. Choices with one prompt share its forward pass."""
        decisions = [choice.decisions for choice in choices]
        by_prompt = defaultdict(list)
        for index, choice in enumerate(choices):
            by_prompt[choice.prompt].append(index)
        for row_of, log_probs in self._forward(node for taken in decisions for node, _ in taken):
            indices = [index for prompt in dict.fromkeys(prompt for prompt, _ in row_of) for index in by_prompt[prompt]]
            rows, options = torch.tensor([(row_of[node], option) for i in indices for node, option in decisions[i]]).T
            entropies = -(log_probs.exp() * log_probs).sum(dim=1)
            yield Scores(indices, log_probs[rows, options], entropies[rows])

    @torch.inference_mode()
    def distributions(self, nodes: Iterable[Node]) -> dict[Node, list[float]]:
        """The log-probability of each option at each of the nodes."""
        found: dict[Node, list[float]] = {}
        for row_of, log_probs in self._forward(nodes):
            if not log_probs.isfinite().all():
                raise FloatingPointError("the model's output is not finite; lower the learning rate.")
            found.update(zip(row_of, log_probs.tolist(), strict=True))
        return found

    def _forward(self, nodes: Iterable[Node]) -> Iterator[tuple[dict[Node, int], torch.Tensor]]:
        """For each pass: the row of each distinct node, and log-probabilities of the shape (nodes, most options)."""
        forks: dict[Tokens, dict[Tokens, list[Fork]]] = defaultdict(lambda: defaultdict(list))
        for prompt, fork in dict.fromkeys(nodes):
            forks[prompt][fork.prefix].append(fork)
        queries = [packing.Query(prompt, list(by_prefix)) for prompt, by_prefix in forks.items()]

        for rows in packing.passes(self.model, queries, self.token_budget):
            logits = packing.next_token_logits(self.model, rows)
            places = ((row.prompt, prefix) for row in rows for prefix in row.prefixes)
            source = {(prompt, fork): i for i, (prompt, prefix) in enumerate(places) for fork in forks[prompt][prefix]}
            width = max(len(fork.options) for _, fork in source)
            options = torch.tensor([fork.options + (-1,) * (width - len(fork.options)) for _, fork in source])
            allowed = logits[torch.tensor(list(source.values()))[:, None], options].float() / self.temperature
            # Finite, so that the padding adds 0 to the entropy and not NaN.
            allowed = allowed.masked_fill(options.to(allowed.device) < 0, torch.finfo(allowed.dtype).min / 2)
            yield {node: row for row, node in enumerate(source)}, allowed.log_softmax(dim=1)

    def _encode(self, prompt: str) -> Tokens:
        tokens: Any
        if self.tokenizer.chat_template:
            message = [{"role": "user", "content": prompt}]
            tokens = self.tokenizer.apply_chat_template(message, add_generation_prompt=True, return_dict=False)
        else:
            tokens = self.tokenizer.encode(prompt)
        if not tokens:
            raise InputError("the prompt is empty; the model needs at least one token to act on.")
        return tuple(tokens)

    def _trie(self, commands: tuple[str, ...]) -> Trie:
        # The closing tag is the terminator that keeps "cabinet 1" from being a prefix of "cabinet 10".
        replies = map(format_reply, commands)
        return Trie({reply: tuple(self._encode_reply(reply)) for reply in replies})


class Sampler:
    """Draws replies from a fixed model, which sees each distinct prompt once. A reply's `extra` is its `Sample`.

    One pass gives the distribution at every fork of the trie, so no reply needs a decoding loop.
    """

    def __init__(self, policy: LanguagePolicy) -> None:
        self._policy = policy
        self._known: dict[tuple[str, tuple[str, ...]], _Options] = {}

    def __call__(self, turns: Sequence[Turn]) -> list[Reply]:
        keys = [(turn.observation, admissible_actions(turn.info)) for turn in turns]
        policy = self._policy
        unknown = dict.fromkeys(key for key in keys if key not in self._known)
        new = {key: (policy.encode(key[0]), policy.trie(key[1])) for key in unknown}
        log_probs = policy.distributions((prompt, fork) for prompt, trie in new.values() for fork in trie.forks)
        for key, (prompt, trie) in new.items():
            self._known[key] = _Options(prompt, trie, [log_probs[prompt, fork] for fork in trie.forks])
        return [self._known[key].draw(turn.rng) for key, turn in zip(keys, turns, strict=True)]


class _Options:
    """The distribution over the replies to one prompt."""

    def __init__(self, prompt: Tokens, trie: Trie, log_probs_by_fork: list[list[float]]) -> None:
        self._prompt, self._trie = prompt, trie
        self._log_probs = [tuple([log_probs_by_fork[fork][option] for fork, option in path]) for path in trie.paths]
        self._cumulative = list(accumulate(math.exp(sum(log_probs)) for log_probs in self._log_probs))

    def draw(self, rng: np.random.Generator) -> Reply:
        reply = bisect(self._cumulative, rng.random() * self._cumulative[-1], hi=len(self._cumulative) - 1)
        return Reply(self._trie.replies[reply], Sample(Choice(self._prompt, self._trie, reply), self._log_probs[reply]))
