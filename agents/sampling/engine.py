"""What the trainer asks of a generation engine. Requests and completions are plain data, which JSON can carry."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from tjpo_gym.agents.model.packing import Tokens
from tjpo_gym.errors import NotFiniteError
from tjpo_gym.replies import ReplyFormat, split_thought

IMPOSSIBLE = torch.finfo(torch.float32).min / 2  # A logit. It is finite, so that it adds 0 to the entropy and not NaN.


class Decoding(NamedTuple):
    """How logits become the distribution that is sampled. A checkpoint's own defaults, such as top-k, play no part."""

    temperature: float = 1.0
    presence_penalty: float = 0.0  # Taken off the logit of a token that the reply already has.
    repetition_penalty: float = 1.0  # Divides a positive logit, or multiplies a negative one, if the prompt has it too.
    top_p: float = 1.0  # Only a served request sets it.

    @property
    def penalizes(self) -> bool:
        return self.presence_penalty != 0 or self.repetition_penalty != 1

    def penalized(self, logits: torch.Tensor, in_prompt: torch.Tensor, in_reply: torch.Tensor) -> torch.Tensor:
        """Apply both penalties. The logits and the two masks have the shape (rows, tokens)."""
        lowered = torch.where(logits > 0, logits / self.repetition_penalty, logits * self.repetition_penalty)
        return torch.where(in_prompt | in_reply, lowered, logits) - self.presence_penalty * in_reply

    def tempered(self, logits: torch.Tensor) -> torch.Tensor:
        """Divide logits of the shape (rows, tokens) by the temperature. At 0, only the likeliest token is left."""
        if not self.temperature:
            best, token = logits.max(dim=1, keepdim=True)
            return torch.full_like(logits, IMPOSSIBLE).scatter(1, token, best)
        scaled = logits if self.temperature == 1 else logits / self.temperature
        if self.top_p == 1:
            return scaled
        ranked = scaled.sort(dim=1, descending=True).values
        last = (ranked.softmax(dim=1).cumsum(dim=1)[:, :-1] < self.top_p).sum(dim=1, keepdim=True)
        return scaled.masked_fill(scaled < ranked.gather(1, last), IMPOSSIBLE)


class Request(NamedTuple):
    """A prompt to complete. The reply ends with a stop token, at `max_tokens`, or as `stop_at_action` says."""

    prompt: Tokens
    seed: int
    decoding: Decoding
    max_tokens: int
    stop_tokens: Tokens = ()
    stop_at_action: bool = False  # At the reply format's stop, once the reply has a command outside a thought.
    open_thought: str = ""  # What the prompt has written of the reply: the tag of a thought, or the start of a call.
    stop_texts: tuple[str, ...] = ()  # Those of a chat request.


class Completion(NamedTuple):
    """A sampled reply of at least one token, with the log-probability that each token had."""

    tokens: Tokens
    logprobs: tuple[float, ...]


class Completer(Protocol):
    def complete(self, requests: Sequence[Request]) -> Sequence[Completion | Future[Completion]]:
        """Sample a reply to each request. With futures, an episode goes on as soon as its own reply has arrived."""


class Engine(Completer, Protocol):
    """A sampler that has a copy of the weights, such as a server."""

    def update_weights(self, folder: Path) -> None:
        """Sample from the Hugging Face model or peft adapter in this folder from now on."""


class StopRule:
    """Says where a reply ends. An action that is only mentioned in a thought does not end it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, reply_format: ReplyFormat) -> None:
        self.reply_format = reply_format
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._may_finish_stop = cache(lambda token: reply_format.stop[-1:] in tokenizer.decode([token]))

    def ends(self, request: Request, tokens: Sequence[int]) -> bool:
        if len(tokens) >= request.max_tokens or tokens[-1] in request.stop_tokens:
            return True
        if request.stop_texts:  # A token has at least one byte, so a new stop lies within so many.
            tail = self._decode(list(tokens[-1 - max(len(text.encode()) for text in request.stop_texts) :]))
            if any(text in tail for text in request.stop_texts):
                return True
        if not (request.stop_at_action and self._may_finish_stop(tokens[-1])):
            return False
        reply = f"{request.open_thought}{self._decode(list(tokens))}"
        return self.reply_format.stop in split_thought(reply)[1] and bool(self.reply_format.parse(reply).commands)


def seed_of(rng: np.random.Generator) -> int:
    """Pack an episode's random stream into a seed, from which `stream_of` goes on with the same numbers."""
    state = rng.bit_generator.state["state"]
    return state["inc"] << 128 | state["state"]


def stream_of(seed: int) -> np.random.Generator:
    bits = np.random.PCG64(0)
    (increment, state) = divmod(seed, 2**128)
    bits.state = {**bits.state, "state": {"state": state, "inc": increment | 1}}
    return np.random.Generator(bits)


def require_finite(logprobs: torch.Tensor) -> None:
    if not logprobs.isfinite().all():
        raise NotFiniteError(
            "the model's output is not finite. If this run has updated it, go on with --resume and a lower learning "
            "rate; otherwise check its weights, the precision and the temperature."
        )
