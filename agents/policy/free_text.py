"""A policy that generates free text, until it has given an action."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.model.logprobs import token_scores
from tjpo_gym.agents.model.packed_model import PackedModel, Place
from tjpo_gym.agents.model.packing import Query, Tokens
from tjpo_gym.agents.model.prefix_cache import PrefixCache
from tjpo_gym.agents.policy.base import LanguagePolicy, Sample, Scores
from tjpo_gym.agents.rendering.renderer import Renderer
from tjpo_gym.agents.sampling.engine import Completer, Completion, Request, seed_of
from tjpo_gym.agents.sampling.local_engine import LocalEngine
from tjpo_gym.errors import InputError
from tjpo_gym.records import CountedText, Message, PendingReply, Policy, Reply, ReplyRules, Turn
from tjpo_gym.rollout.runner import map_turns


class FreeTextReply(NamedTuple):
    """A reply as it was sampled. Its text might not give the same tokens again."""

    prompt: Tokens
    tokens: Tokens

    @property
    def num_scored_tokens(self) -> int:
        return len(self.tokens)


class FreeTextPolicy(LanguagePolicy):
    def __init__(self, packed: PackedModel, renderer: Renderer, config: TrainConfig) -> None:
        super().__init__(packed, renderer)
        self._config = config

    def sampler(self, engine: Completer | None = None) -> Policy:
        return partial(self._replies, (engine or self.local_engine()).complete, None)

    def streaming_sampler(self, engine: LocalEngine | None = None) -> Policy:
        engine = engine or self.local_engine()
        return partial(self._replies, engine.start, engine.finish_some)

    def local_engine(self) -> LocalEngine:
        size = self._config.decode_batch_size
        return LocalEngine(self.packed, self.tokenizer, batch_size=size, reply_format=self.renderer.reply_format)

    def score(self, replies: Sequence[FreeTextReply], *, entropy: bool = False) -> Iterator[Scores]:
        # The last token is only predicted, so the model need not read it.
        readers = defaultdict(list)
        for index, (prompt, tokens) in enumerate(replies):
            readers[prompt, tokens[:-1]].append(index)
        queries = [Query(prompt, [read]) for prompt, read in readers]
        prefix = PrefixCache() if self.packed.repeats_a_prefix(queries) else None
        score = partial(token_scores, temperature=self.decoding.temperature, entropy=entropy)
        for rows in self.packed.micro_batches(queries, prefix):
            indices: list[int] = []
            sources: list[int] = []
            places: dict[Place, int] = {}
            for number, row in enumerate(rows):
                for (prompt, read), path in row.paths.items():
                    own = [places.setdefault((number, column), len(places)) for column in path[len(prompt) - 1 :]]
                    indices += readers[prompt, read]
                    sources += own * len(readers[prompt, read])
            targets = [token for index in indices for token in replies[index].tokens]
            # The logits get no name, which would keep them alive into the next pass.
            yield Scores(indices, *score(self.packed.forward(rows, list(places), prefix)[0], sources, targets))
        if prefix:
            prefix.backward()

    def tokenize_reply(self, prompt: str, commands: tuple[str, ...], target: str | Message) -> FreeTextReply:
        tokens = self.renderer.encode_prompt(prompt)
        return FreeTextReply(tokens, self.renderer.encode_reply(target, tokens))

    def request_for(self, observation: str, rules: ReplyRules, seed: int) -> Request:
        """Make the engine's request. The start of a demanded call goes into the prompt, so it is not trained."""
        renderer = self.renderer
        prompt = renderer.encode_prompt(observation)
        forced = () if rules.call is None else renderer.start_of_call(rules.call, prompt)
        room = (self.packed.context or math.inf) - len(prompt) - len(forced)
        return Request(
            prompt + forced,
            seed,
            self.decoding,
            int(max(min(rules.max_tokens or self._config.max_reply_tokens, room), 1)),
            renderer.stop_tokens,
            bool(renderer.reply_format.stop),
            renderer.open_thought(prompt) + (renderer.decode(forced) if forced else ""),
            rules.stop,
        )

    def text_of(self, request: Request, tokens: Tokens) -> CountedText:
        """Decode a reply, up to the first of the request's stop texts."""
        whole = self.renderer.decode_reply(tokens, request.open_thought)
        ends = [end for stop in request.stop_texts if (end := whole.find(stop, len(request.open_thought))) >= 0]
        text = CountedText(whole[: min(ends, default=None)])
        text.prompt_tokens = len(request.prompt)
        text.reply_tokens = len(tokens)
        text.is_cut = len(tokens) >= request.max_tokens and not ends and tokens[-1] not in request.stop_tokens
        return text

    def _replies(
        self, complete: Callable[..., Sequence[Any]], advance: Callable[[], None] | None, turns: Sequence[Turn]
    ) -> list[Any]:
        requests = map_turns(self._request, turns)
        results = complete(requests)
        if len(results) != len(requests):
            raise InputError(f"the engine must complete each of {len(requests)} requests; it gave {len(results)}.")
        readers = [partial(self._reply, *asked) for asked in zip(turns, requests, strict=True)]
        return [
            PendingReply(result, read, advance) if isinstance(result, Future) else read(result)
            for read, result in zip(readers, results, strict=True)
        ]

    def _reply(self, turn: Turn, request: Request, completion: Completion) -> Reply:
        tokens = tuple(map(int, completion[0]))
        logprobs = tuple(map(float, completion[1]))
        if not 0 < len(tokens) == len(logprobs):
            raise InputError(f"the engine must give some tokens, each with its log-probability; got {completion!r}.")
        # One number went into each token, and the episode's next turn must not use them again.
        turn.rng.random(len(tokens))
        text = self.text_of(request, tokens)
        sample = Sample(FreeTextReply(request.prompt, tokens), logprobs)
        return Reply(text if "reply_rules" in turn.info else str(text), sample, tokens=tokens)

    def _request(self, turn: Turn) -> Request:
        rules: ReplyRules = turn.info.get("reply_rules", ReplyRules())
        limit = min(rules.max_tokens or self._config.max_reply_tokens, self._config.max_reply_tokens)
        return self.request_for(turn.observation, rules._replace(max_tokens=limit), seed_of(turn.rng))
