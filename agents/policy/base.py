"""What the trainer needs of a language-model policy, whether its replies are constrained or free text."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple, Protocol, Self

import torch

from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.model.packing import Tokens
from tjpo_gym.agents.rendering.renderer import Renderer
from tjpo_gym.agents.sampling.engine import Decoding
from tjpo_gym.records import Message, Policy


class TokenizedReply(Protocol):
    """A reply to a prompt. Equal replies cost the model the same work, so they can share it."""

    @property
    def prompt(self) -> Tokens: ...

    @property
    def tokens(self) -> Tokens: ...

    @property
    def num_scored_tokens(self) -> int:
        """How many of the reply's tokens had an alternative. Only those are scored."""


class Sample(NamedTuple):
    """A reply, with the log-probability that the sampler gave each of its scored tokens. A replayed one has none."""

    reply: TokenizedReply
    logprobs: tuple[float, ...]


class Scores(NamedTuple):
    """One micro-batch: which replies it scored, and tensors (tokens,) over their scored tokens, end to end."""

    indices: list[int]
    logprobs: torch.Tensor
    entropies: torch.Tensor  # Zeros, unless they were asked for.


class LanguagePolicy(ABC):
    """A language model that gives replies to prompts, and the log-probabilities of replies."""

    def __init__(self, packed: PackedModel, renderer: Renderer) -> None:
        self.packed = packed
        self.renderer = renderer
        self.model = packed.model
        self.tokenizer = renderer.tokenizer
        self.decoding = Decoding()

    def decoded_with(self, decoding: Decoding) -> Self:
        policy = copy(self)
        policy.decoding = decoding
        return policy

    @abstractmethod
    def sampler(self) -> Policy:
        """Return a policy for `GroupRunner`, whose replies have a `Sample` as `extra`. It serves until an update."""

    def streaming_sampler(self) -> Policy:
        """Return a sampler whose replies may be pending, so that an episode need not wait for the longest one."""
        return self.sampler()

    @abstractmethod
    def score(self, replies: Sequence[Any], *, entropy: bool = False) -> Iterator[Scores]:
        """Compute the replies' log-probabilities, one micro-batch at a time. Run each one's backward pass at once."""

    @abstractmethod
    def tokenize_reply(self, prompt: str, commands: tuple[str, ...], target: str | Message) -> TokenizedReply | None:
        """Tokenize the command or the whole message that SFT teaches. Return None if this policy cannot say it."""
