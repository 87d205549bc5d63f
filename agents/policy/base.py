"""What the trainer needs of a language-model policy, whether its replies are constrained or free text."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch

from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.policy.prompts import PromptEncoder
from tjpo_gym.agents.policy.trie import Tokens
from tjpo_gym.errors import NotFiniteError
from tjpo_gym.records import Policy

IMPOSSIBLE = torch.finfo(torch.float32).min / 2  # A logit. It is finite, so that it adds 0 to the entropy and not NaN.


class TokenizedReply(Protocol):
    """A reply to a prompt. Equal choices cost the model the same work, so they can share it."""

    @property
    def prompt(self) -> Tokens: ...

    @property
    def tokens(self) -> Tokens: ...

    @property
    def num_scored_tokens(self) -> int:
        """How many of the reply's tokens had an alternative. Only those are scored."""


class Sample(NamedTuple):
    """A choice, with the log-probability that each of its decided tokens had when it was drawn."""

    choice: TokenizedReply
    logprobs: tuple[float, ...]


class Scores(NamedTuple):
    """One forward pass: which choices it scored, and a value for each of their decided tokens, end to end."""

    indices: list[int]
    logprobs: torch.Tensor
    entropies: torch.Tensor  # Zeros, unless they were asked for.


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How logits become the distribution that is sampled. A checkpoint's own defaults, such as top-k, play no part."""

    temperature: float = 1.0
    presence_penalty: float = 0.0  # Taken off the logit of a token that the reply already has.
    repetition_penalty: float = 1.0  # Divides a positive logit, or multiplies a negative one, if the prompt has it too.

    @property
    def penalizes(self) -> bool:
        return self.presence_penalty != 0 or self.repetition_penalty != 1

    def tempered(self, logits: torch.Tensor) -> torch.Tensor:
        """Divide logits of the shape (rows, tokens) by the temperature. At 0, only the likeliest token is left."""
        if self.temperature:
            return logits / self.temperature
        best, token = logits.max(dim=1, keepdim=True)
        return torch.full_like(logits, IMPOSSIBLE).scatter(1, token, best)

    def penalized(self, logits: torch.Tensor, in_prompt: torch.Tensor, in_reply: torch.Tensor) -> torch.Tensor:
        lowered = torch.where(logits > 0, logits / self.repetition_penalty, logits * self.repetition_penalty)
        return torch.where(in_prompt | in_reply, lowered, logits) - self.presence_penalty * in_reply


class LanguagePolicy(ABC):
    def __init__(self, packed: PackedModel, encode: PromptEncoder) -> None:
        self.packed, self.encode, self.decoding = packed, encode, Decoding()
        self.model, self.tokenizer = packed.model, encode.tokenizer

    def decoded_with(self, decoding: Decoding) -> Self:
        policy = copy(self)
        policy.decoding = decoding
        return policy

    @abstractmethod
    def sampler(self) -> Policy:
        """A policy for `GroupRunner`, whose replies have a `Sample` as `extra`. Take a new one after each update."""

    @abstractmethod
    def score(self, choices: Sequence[Any], *, entropy: bool = False) -> Iterator[Scores]:
        """Log-probabilities, with gradients, a pass at a time."""

    @abstractmethod
    def tokenize_reply(self, prompt: str, commands: tuple[str, ...], command: str) -> TokenizedReply | None:
        """The shortest reply that gives `command`, or None if this policy cannot give it."""


def require_finite(logprobs: torch.Tensor) -> None:
    if not logprobs.isfinite().all():
        raise NotFiniteError(
            "the model's output is not finite. If this run has updated it, go on with --resume and a lower learning "
            "rate; otherwise check its weights, the precision and the temperature."
        )


def entropies_of(logprobs: torch.Tensor) -> torch.Tensor:
    return -(logprobs.exp() * logprobs).sum(dim=1)
