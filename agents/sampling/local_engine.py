"""Our own generation engine: prefill and decode on the trainer's model, in the trainer's process."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedTokenizerBase

from tjpo_gym.agents.model.devices import free_memory
from tjpo_gym.agents.model.linear import for_sampling, replacing_layers
from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.model.packing import Tokens
from tjpo_gym.agents.model.prefix_cache import PrefixCache
from tjpo_gym.agents.model.sizes import cached_numbers
from tjpo_gym.agents.sampling.drafts import Drafter
from tjpo_gym.agents.sampling.engine import Completion, Decoding, Request, StopRule, require_finite, stream_of
from tjpo_gym.agents.sampling.kv_cache import PaddedKVCache, SharedKVCache
from tjpo_gym.replies import TAGS, ReplyFormat

_DRAW_BLOCK = 128
_SHARE_FREE_FOR_A_PREFILL = 0.25  # Of the rows. Each prefill is a pass, so it waits until several prompts can join.
_PASSES_THAT_A_TURN_WAITS = 16
# Of a GPU's free memory, for the running replies, and again for finished ones. A growing cache is there twice.
_SHARE_FOR_A_CACHE = 0.2


@dataclass(eq=False)
class Job:
    """A reply that is being sampled."""

    request: Request
    quantiles: np.ndarray
    tokens: Tokens = ()
    logprobs: list[float] = field(default_factory=list)
    is_done: bool = False
    completion: Future[Completion] = field(default_factory=Future)


class LocalEngine:
    """Samples by continuous batching: a finished reply's row goes to a waiting prompt.

    It caches weights and prompts, so make a new one after each update.
    """

    def __init__(
        self,
        packed: PackedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        batch_size: int,
        reply_format: ReplyFormat = TAGS,
    ) -> None:
        self._packed = packed
        self._batch_size = batch_size
        self._stop = StopRule(tokenizer, reply_format)
        self._drafter = Drafter()
        self._layers = for_sampling(packed.model, packed.dtype)
        room = _SHARE_FOR_A_CACHE * free_memory(packed.model.device)
        self._max_cached_tokens = room / (cached_numbers(packed.config) * packed.dtype.itemsize)
        self._prefix_cache = PrefixCache(self._max_cached_tokens)
        self._shared = SharedKVCache(packed, self._prefix_cache)
        self._kv_cache: SharedKVCache | PaddedKVCache = self._shared  # That of the running jobs.
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []

    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        futures = self.start(requests)
        while self.is_busy:
            self.finish_some()
        return [future.result() for future in futures]

    def start(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        """Queue the requests, which `finish_some` then works on."""

        def order(index: int) -> tuple[int, Tokens]:  # Like prompts share a prefix, and like lengths need no padding.
            return 0 if self._can_share(requests[index]) else len(requests[index].prompt), requests[index].prompt

        jobs = {index: self.submit(requests[index]) for index in sorted(range(len(requests)), key=order)}
        return [jobs[index].completion for index in range(len(requests))]

    def finish_some(self) -> None:
        """Sample until a reply is done, and a little longer, so that several episodes' next prompts share a prefill."""
        passes_left = math.inf
        with self._sampling():
            # While prompts wait, or the batch takes none, a next turn would gain nothing by coming now.
            while self.is_busy and (passes_left > 0 or self._waiting or self._kv_cache is not self._shared):
                if any(job.is_done for job in self._run_one_pass()):
                    passes_left = min(passes_left, _PASSES_THAT_A_TURN_WAITS)
                passes_left -= 1

    def submit(self, request: Request) -> Job:
        """Queue a request, which `advance` then works on."""
        self._waiting.append(Job(request, self.quantiles(request, request.max_tokens)))
        if self._packed.conversations:  # Each conversation's last turn, and its next.
            cache = self._prefix_cache
            cache.capacity = max(cache.capacity, 2 * self._batch_size, 2 * len(self._waiting))
        return self._waiting[-1]

    def advance(self) -> list[Job]:
        """Run one pass, and return the jobs that have got tokens by it."""
        with self._sampling():
            return self._run_one_pass()

    def cancel(self, job: Job) -> None:
        if job in self._running:
            self._running.remove(job)
            self._kv_cache.release(job)
        elif job in self._waiting:
            self._waiting.remove(job)

    @property
    def is_busy(self) -> bool:
        return bool(self._running or self._waiting)

    def quantiles(self, request: Request, count: int) -> np.ndarray:
        """Take a number for each token from the request's own stream. At 0, an impossible token could be drawn."""
        return 1 - stream_of(request.seed).random(count)

    def draw(self, chances: Tensor, quantiles: Tensor) -> Tensor:
        """Draw a token for each row of (rows, vocabulary): the one at that row's quantile.

        It finds a block of tokens first, and then the token, since a running sum over a whole vocabulary is slow.
        """
        missing = -chances.shape[1] % _DRAW_BLOCK
        blocks = (pad(chances, (0, missing)) if missing else chances).unflatten(1, (-1, _DRAW_BLOCK))
        ends = blocks.sum(dim=2).cumsum(dim=1)
        mass = quantiles[:, None] * ends[:, -1:]
        block = torch.searchsorted(ends, mass).clamp(max=ends.shape[1] - 1)
        within = blocks.take_along_dim(block[..., None], dim=1)[:, 0].cumsum(dim=1)
        rest = (mass - pad(ends, (1, 0)).gather(1, block)).minimum(within[:, -1:])  # The two sums round differently.
        return (block * _DRAW_BLOCK + torch.searchsorted(within, rest))[:, 0].clamp(max=chances.shape[1] - 1)

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        # Not inference mode, in which autocast converts every weight again for every token.
        with torch.no_grad(), self._packed.autocast(), replacing_layers(self._layers):
            try:
                yield
            except BaseException:  # The caches may be half written, and nobody waits for these replies any longer.
                self._waiting.clear()
                self._running.clear()
                self._shared = SharedKVCache(self._packed, self._prefix_cache)
                raise

    def _run_one_pass(self) -> list[Job]:
        if jobs := self._admitted():
            prompts = {job: job.request.prompt for job in jobs}
            self._kv_cache = self._shared if self._can_share(jobs[0].request) else PaddedKVCache(self._packed)
            rows, logits = self._kv_cache.prefill(prompts, max(job.request.max_tokens for job in jobs))
            drafts: dict[Job, Tokens] = dict.fromkeys(jobs, ())
            self._running += jobs
        else:
            jobs = self._running
            replies = {job: job.tokens for job in jobs}
            room = min(job.request.max_tokens - len(job.tokens) - 1 for job in jobs)
            drafts = self._drafter.drafts(replies, room if self._kv_cache.takes_drafts else 0)
            rows, logits = self._kv_cache.decode(replies, drafts)
        by_decoding: dict[Decoding, dict[Job, int]] = defaultdict(dict)
        for job, row in zip(jobs, rows, strict=True):
            by_decoding[job.request.decoding][job] = row
        for decoding, row_of in by_decoding.items():
            self._extend(row_of, decoding, logits, drafts)
        self._running = [job for job in self._running if not job.is_done]
        return jobs

    def _can_share(self, request: Request) -> bool:
        return self._packed.supports_trees(len(request.prompt) + request.max_tokens)

    def _admitted(self) -> list[Job]:
        """Take the waiting jobs that are to start now. A padded batch takes none once it runs."""
        if not self._waiting:
            return []
        rows = self._rows()
        free = rows - len(self._running)
        if free < min(len(self._waiting), _SHARE_FREE_FOR_A_PREFILL * rows):
            return []
        first = self._waiting[0].request
        shares = self._can_share(first)
        if self._running and not (shares and self._kv_cache is self._shared):
            return []
        jobs: list[Job] = []
        prompts: set[Tokens] = set()
        while self._waiting and len(jobs) < free and self._can_share(self._waiting[0].request) == shares:
            prompt = self._waiting[0].request.prompt
            prompts.add(prompt)
            # A prefill holds one layer's activations, where a micro-batch holds those of all.
            overflows = not shares and len(prompts) > 1 and len(prompts) * len(prompt) > self._packed.prefill_budget
            if overflows or not (shares or self._packed.takes_padding or len(prompt) == len(first.prompt)):
                break
            jobs.append(self._waiting.popleft())
        return jobs

    def _rows(self) -> int:
        """Count the replies that there is room for, if each were as long as the longest that may be among them."""
        jobs = chain(self._running, islice(self._waiting, self._batch_size))
        longest = max(len(job.request.prompt) + job.request.max_tokens for job in jobs)
        return max(1, int(min(self._batch_size, self._max_cached_tokens / longest)))

    def _extend(self, row_of: dict[Job, int], decoding: Decoding, logits: Tensor, drafts: dict[Job, Tokens]) -> None:
        """Draw a token for each reply from (rows, tokens, vocabulary), and more while its draft holds."""
        active = list(row_of)
        for column in range(logits.shape[1]):
            own = logits[[row_of[job] for job in active], column].float()
            if decoding.penalizes:
                seen = [job.request.prompt for job in active], [job.tokens for job in active]
                own = decoding.penalized(own, *(_marked(sequences, own) for sequences in seen))
            if decoding.temperature:
                chances = decoding.tempered(own).softmax(dim=1)
                drawn = self.draw(chances, own.new_tensor([job.quantiles[len(job.tokens)] for job in active]))
                chosen = chances.gather(1, drawn[:, None])[:, 0].log()
            else:
                best, drawn = own.max(dim=1)
                chosen = best - best  # 0, unless the model's output is not finite.
            require_finite(chosen)
            guessed = []  # The next column's logits hold only for the replies that drew their draft's token.
            for job, token, logprob in zip(active, drawn.tolist(), chosen.tolist(), strict=True):
                job.tokens += (token,)
                job.logprobs.append(logprob)
                self._drafter.observe(job.tokens)
                job.is_done = self._stop.ends(job.request, job.tokens)
                if job.is_done:
                    self._kv_cache.release(job, job.tokens)
                    job.completion.set_result(Completion(job.tokens, tuple(job.logprobs)))
                elif drafts[job][column : column + 1] == (token,):
                    guessed.append(job)
            if not guessed:
                break
            active = guessed


def _marked(sequences: Sequence[Tokens], logits: Tensor) -> Tensor:
    """Mark, in the shape of the logits, which tokens each sequence has."""
    marks = torch.zeros(logits.shape, dtype=torch.bool)
    for row, tokens in enumerate(sequences):
        marks[row, list(tokens)] = True
    return marks.to(logits.device)
