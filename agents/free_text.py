"""A policy that writes what it likes, until it has given an action."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch

from tjpo_gym.agents.engine import Engine, LocalEngine, Request
from tjpo_gym.agents.network import Network, Place
from tjpo_gym.agents.packing import Query
from tjpo_gym.agents.policy import LanguagePolicy, Sample, Scores, entropies_of
from tjpo_gym.agents.prompts import PromptEncoder
from tjpo_gym.agents.trie import Tokens
from tjpo_gym.conventions import ACTION_END, command_in, format_reply
from tjpo_gym.records import Policy, Reply, Turn


class Written(NamedTuple):
    """A reply as it was sampled. Its text might not give the same tokens again."""

    prompt: Tokens
    tokens: Tokens

    @property
    def decided(self) -> int:
        return len(self.tokens)


class FreeTextPolicy(LanguagePolicy):
    def __init__(self, network: Network, encode: PromptEncoder, *, max_reply_tokens: int, batch_size: int = 64) -> None:
        super().__init__(network, encode)
        self.max_reply_tokens, self.batch_size = max_reply_tokens, batch_size
        listed = self.model.generation_config.eos_token_id
        self._end_tokens = {self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
        self._unspoken = self._end_tokens & set(self.tokenizer.all_special_ids)
        self._may_close = cache(lambda token: ACTION_END[-1] in self._text([token]))

    def sampler(self, engine: Engine | None = None) -> Policy:
        engine = engine or LocalEngine(
            self.network, self.decoding, max_tokens=self.max_reply_tokens, batch_size=self.batch_size
        )
        return partial(self._reply, engine)

    def score(self, choices: Sequence[Written], *, entropy: bool = False) -> Iterator[Scores]:
        # The last token is only predicted, so the model need not read it.
        readers = defaultdict(list)
        for index, (prompt, tokens) in enumerate(choices):
            readers[prompt, tokens[:-1]].append(index)
        for rows in self.network.passes([Query(prompt, [read]) for prompt, read in readers]):
            indices: list[int] = []
            sources: list[int] = []
            places: dict[Place, int] = {}
            for number, row in enumerate(rows):
                for (prompt, read), path in row.paths.items():
                    own = [places.setdefault((number, column), len(places)) for column in path[len(prompt) - 1 :]]
                    indices += readers[prompt, read]
                    sources += own * len(readers[prompt, read])
            targets = [token for index in indices for token in choices[index].tokens]
            yield Scores(indices, *self._scores(self.network.forward(rows, list(places))[0], sources, targets, entropy))

    def choice_of(self, prompt: str, commands: tuple[str, ...], command: str) -> Written:
        tokens = self.tokenizer.encode(format_reply(command), add_special_tokens=False)
        return Written(self.encode(prompt), tuple(tokens))

    def _scores(
        self, logits: torch.Tensor, sources: list[int], targets: list[int], entropy: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Apart from `score`, whose frame would keep tensors of the vocabulary's size alive into the next pass.
        log_probs = (logits.float() / self.decoding.temperature).log_softmax(dim=1)
        return log_probs[sources, targets], entropies_of(log_probs, entropy)[sources]

    def _reply(self, engine: Engine, turns: Sequence[Turn]) -> list[Reply]:
        prompts = [self.encode(turn.observation) for turn in turns]
        requests = [
            Request(prompt, turn.rng, partial(self._is_complete, prompt))
            for prompt, turn in zip(prompts, turns, strict=True)
        ]
        return [
            Reply(
                self._text(tokens[:-1] if tokens[-1] in self._unspoken else tokens),
                Sample(Written(prompt, tokens), log_probs),
            )
            for prompt, (tokens, log_probs) in zip(prompts, engine.complete(requests), strict=True)
        ]

    def _is_complete(self, prompt: Tokens, tokens: Sequence[int]) -> bool:
        """An action that is only mentioned in a thought does not end the reply."""
        if tokens[-1] in self._end_tokens:
            return True
        if not self._may_close(tokens[-1]):
            return False
        opened = "<think>" if self._text(prompt[-8:]).rstrip().endswith("<think>") else ""  # By the chat template.
        return bool(command_in(opened + self._text(tokens)))

    def _text(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))
