"""Samples free text, token by token. A serving engine can take the place of ours by offering `Engine.complete`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
import torch

from tjpo_gym.agents.model.packed_model import PackedModel, PrefixCache
from tjpo_gym.agents.policy.base import Decoding, require_finite
from tjpo_gym.agents.policy.trie import Tokens
from tjpo_gym.agents.sampling.kv_cache import KVCache, ModelKVCache, SharedKVCache


class Request(NamedTuple):
    prompt: Tokens
    rng: np.random.Generator
    is_complete: Callable[[Sequence[int]], bool]  # Of the reply so far.


class Completion(NamedTuple):
    tokens: Tokens
    logprobs: tuple[float, ...]


class Engine(Protocol):
    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        """A reply of at least one token to each request, drawn with its own `rng` from the present weights."""


class LocalEngine:
    """Decodes with the trainer's own model. It keeps the prompts' common start, so take a new one after an update."""

    def __init__(self, packed: PackedModel, decoding: Decoding, *, max_tokens: int, batch_size: int) -> None:
        self._packed, self._decoding, self._prefix_cache = packed, decoding, PrefixCache()
        self._max_tokens, self._batch_size = max_tokens, batch_size

    @torch.no_grad()  # Not inference mode, in which autocast converts every weight again for every token.
    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        longest = max(len(request.prompt) for request in requests) + self._max_tokens
        shares = self._packed.follows_trees(longest)
        done: dict[int, Completion] = {}
        with self._packed.autocast():
            for indices in self._batches(requests, mixed=shares):
                prompts = [requests[index].prompt for index in indices]
                rows: KVCache = (
                    SharedKVCache(self._packed, prompts, self._prefix_cache, self._max_tokens)
                    if shares
                    else ModelKVCache(self._packed, prompts[0], len(prompts))
                )
                done.update(zip(indices, self._decode(rows, [requests[index] for index in indices]), strict=True))
                del rows  # Before the next batch takes its memory.
        return [done[index] for index in range(len(requests))]

    def draw(self, logprobs: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
        """One token for each row. It takes one number from the request's stream, whatever else is in the batch."""
        cumulative = logprobs.exp().cumsum(dim=1)
        # Above 0, so that a token of probability 0 is never the first to reach it.
        shares = torch.tensor([[1 - request.rng.random()] for request in requests], device=logprobs.device)
        return torch.searchsorted(cumulative, shares * cumulative[:, -1:])[:, 0].clamp(max=logprobs.shape[1] - 1)

    def _batches(self, requests: Sequence[Request], *, mixed: bool) -> Iterator[list[int]]:
        order = sorted(range(len(requests)), key=lambda index: requests[index].prompt)
        for _, members in groupby(order, key=lambda index: mixed or requests[index].prompt):
            indices = list(members)
            yield from (indices[at : at + self._batch_size] for at in range(0, len(indices), self._batch_size))

    def _decode(self, rows: KVCache, requests: Sequence[Request]) -> list[Completion]:
        tokens: list[list[int]] = [[] for _ in requests]
        scores: list[list[float]] = [[] for _ in requests]
        writing, logits = list(range(len(requests))), rows.first_logits
        in_prompt, in_reply = torch.zeros((2, *logits.shape), dtype=torch.bool, device=logits.device)
        if self._decoding.penalizes:
            for index, request in enumerate(requests):
                in_prompt[index, list(request.prompt)] = True
        while True:
            logits = logits.float()
            if self._decoding.penalizes:
                logits = self._decoding.penalized(logits, in_prompt[writing], in_reply[writing])
            logprobs = self._decoding.tempered(logits).log_softmax(dim=1)
            drawn = self.draw(logprobs, [requests[index] for index in writing])
            chosen = logprobs.gather(1, drawn[:, None])[:, 0]
            require_finite(chosen)
            in_reply[writing, drawn] = True
            for index, token, score in zip(writing, drawn.tolist(), chosen.tolist(), strict=True):
                tokens[index].append(token)
                scores[index].append(score)
            unfinished = {
                index: tokens[index][-1]
                for index in writing
                if len(tokens[index]) < self._max_tokens and not requests[index].is_complete(tokens[index])
            }
            if not unfinished:
                return [Completion(tuple(reply), tuple(values)) for reply, values in zip(tokens, scores, strict=True)]
            writing, logits = rows.advance(unfinished)
