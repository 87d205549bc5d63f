"""Our own generation engine: prefill and decode on the trainer's model, in the trainer's process."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import groupby

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from tjpo_gym.agents.model.linear import prepacked, running
from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.model.packing import Tokens
from tjpo_gym.agents.model.prefix_cache import PrefixCache
from tjpo_gym.agents.sampling.drafts import Drafter
from tjpo_gym.agents.sampling.engine import Completion, Request, require_finite, stream_of
from tjpo_gym.agents.sampling.kv_cache import ModelKVCache, SharedKVCache
from tjpo_gym.contract.replies import ACTION_END, command_in


class LocalEngine:
    """Samples replies token by token. It caches weights and prompts, so make a new one after each update."""

    def __init__(self, packed: PackedModel, tokenizer: PreTrainedTokenizerBase, *, batch_size: int) -> None:
        self._packed, self._batch_size = packed, batch_size
        self._prefix_cache = PrefixCache(keeps_turns=packed.conversations)
        self._drafter = Drafter()
        self._layers = prepacked(packed.model) if packed.is_cpu_fp32 else {}
        # No closure may hold `self`, or the engine's caches would outlive it until the garbage collector runs.
        self._text = text = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._may_close_action = cache(lambda token: ACTION_END[-1] in text([token]))

    @torch.no_grad()  # Not inference mode, in which autocast converts every weight again for every token.
    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        max_tokens = max(request.max_tokens for request in requests)
        shares = self._packed.supports_trees(max(len(request.prompt) for request in requests) + max_tokens)
        done: dict[int, Completion] = {}
        with self._packed.autocast(), running(self._layers):
            for indices in self._batches(requests, mix_prompts=shares):
                prompts = [requests[index].prompt for index in indices]
                kv_cache = (
                    SharedKVCache(self._packed, prompts, self._prefix_cache, max_tokens)
                    if shares
                    else ModelKVCache(self._packed, prompts[0], len(prompts))
                )
                done.update(zip(indices, self._decode(kv_cache, [requests[index] for index in indices]), strict=True))
                del kv_cache  # Before the next batch takes its memory.
        self._prefix_cache.next_turn()
        return [done[index] for index in range(len(requests))]

    def draw(self, logprobs: torch.Tensor, rngs: Sequence[np.random.Generator]) -> torch.Tensor:
        """Draw a token for each row of (rows, vocabulary), with one number from that request's own stream."""
        cumulative = logprobs.exp().cumsum(dim=1)
        # Above 0, so that a token of probability 0 is never the first to reach it.
        shares = torch.tensor([[1 - rng.random()] for rng in rngs], device=logprobs.device)
        return torch.searchsorted(cumulative, shares * cumulative[:, -1:])[:, 0].clamp(max=logprobs.shape[1] - 1)

    def is_complete(self, request: Request, tokens: Sequence[int]) -> bool:
        """Say whether a reply ends here. An action that is only mentioned in a thought does not end it."""
        if len(tokens) >= request.max_tokens or tokens[-1] in request.stop_tokens:
            return True
        may_end = request.stop_at_action and self._may_close_action(tokens[-1])
        return may_end and bool(command_in(f"{request.open_thought}{self._text(list(tokens))}"))

    def _batches(self, requests: Sequence[Request], *, mix_prompts: bool) -> Iterator[list[int]]:
        order = sorted(range(len(requests)), key=lambda i: (requests[i].decoding, requests[i].prompt))
        for _, alike in groupby(order, key=lambda i: (requests[i].decoding, mix_prompts or requests[i].prompt)):
            indices = list(alike)
            yield from (indices[at : at + self._batch_size] for at in range(0, len(indices), self._batch_size))

    def _decode(self, kv_cache: SharedKVCache | ModelKVCache, requests: Sequence[Request]) -> list[Completion]:
        decoding, rngs = requests[0].decoding, [stream_of(request.seed) for request in requests]
        tokens: list[Tokens] = [()] * len(requests)
        scores: list[list[float]] = [[] for _ in requests]
        logits = kv_cache.prefill_logits[:, None]
        in_prompt, in_reply = torch.zeros((2, *logits[:, 0].shape), dtype=torch.bool, device=logits.device)
        if decoding.penalizes:
            for index, request in enumerate(requests):
                in_prompt[index, list(request.prompt)] = True
        row_of = {index: index for index in range(len(requests))}
        drafts: dict[int, Tokens] = dict.fromkeys(row_of, ())
        while True:
            active, unfinished = list(row_of), {}
            # The logits after a draft's token hold for the replies that have drawn that very token.
            for column in (column for column in range(logits.shape[1]) if active):
                own = logits[[row_of[index] for index in active], column].float()
                if decoding.penalizes:
                    own = decoding.penalized(own, in_prompt[active], in_reply[active])
                logprobs = decoding.tempered(own).log_softmax(dim=1)
                drawn = self.draw(logprobs, [rngs[index] for index in active])
                chosen = logprobs.gather(1, drawn[:, None])[:, 0]
                require_finite(chosen)
                in_reply[active, drawn] = True
                results, active = zip(active, drawn.tolist(), chosen.tolist(), strict=True), []
                for index, token, score in results:
                    tokens[index] += (token,)
                    scores[index].append(score)
                    self._drafter.observe(tokens[index])
                    if self.is_complete(requests[index], tokens[index]):
                        kv_cache.finish(index, tokens[index])
                    elif drafts[index][column : column + 1] == (token,):
                        active.append(index)
                    else:
                        unfinished[index] = tokens[index]
            if not unfinished:
                return [Completion(reply, tuple(values)) for reply, values in zip(tokens, scores, strict=True)]
            room = min(requests[index].max_tokens - len(reply) - 1 for index, reply in unfinished.items())
            drafts = self._drafter.drafts(unfinished, room * kv_cache.takes_drafts)
            rows, logits = kv_cache.decode(unfinished, drafts)
            row_of = dict(zip(unfinished, rows, strict=True))
