"""Turns prompts into tokens, through the model's chat template."""

import json
import re
from copy import copy
from datetime import date
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.model.packing import Tokens
from tjpo_gym.errors import InputError
from tjpo_gym.text import encodable

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MOST_CHARACTERS_A_TOKEN = 100


class PromptEncoder:
    """Tokenizes prompts of at most `limit` tokens, chat template included. Control tokens in a prompt stay text."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, limit: int | None, embeddings: int, today: str = TrainConfig.chat_date
    ) -> None:
        self.tokenizer, self._limit, self._embeddings, self._today = tokenizer, limit, embeddings, today
        self._tokens = lru_cache(maxsize=4096)(self._tokenize)
        self._chat: Any = copy(tokenizer)  # The original is saved with the model.
        if tokenizer.chat_template:
            day, template = date.fromisoformat(today), tokenizer.get_chat_template()
            self._chat.chat_template = _CLOCK.sub(lambda call: json.dumps(day.strftime(call[2])), template)
            # As transformers would choose them, but for the tags of a thought, which our own prompt names.
            markers = (token for token in tokenizer.get_added_vocab() if token.strip() and token in template)
            self._chat.chat_control_tokens = [token for token in markers if token not in ("<think>", "</think>")]

    def __reduce__(self) -> tuple[Any, ...]:
        # Workers get it without the cache, which has no pickle.
        return PromptEncoder, (self.tokenizer, self._limit, self._embeddings, self._today)

    def __call__(self, prompt: str) -> Tokens:
        tokens = self._tokens(prompt)
        if not tokens:
            raise InputError("the prompt is empty; the model needs at least one token to act on.")
        if not self.fits(prompt):
            raise InputError(
                f"a prompt takes {len(tokens)} tokens without any history, and only {self._limit} are allowed; "
                "use a shorter prompt, or raise max_prompt_tokens as far as the model's context holds it and the reply."
            )
        if max(tokens) >= self._embeddings:
            stray = self.tokenizer.decode([max(tokens)])
            raise InputError(f"the model has no embedding for {stray!r}; its tokenizer does not fit it.")
        return tokens

    def encode_reply(self, reply: str) -> Tokens:
        return tuple(self.tokenizer.encode(encodable(reply), add_special_tokens=False, split_special_tokens=True))

    def fits(self, prompt: str) -> bool:
        if self._limit is None:
            return True
        # The first test spares a huge text the tokenizer and the cache.
        return len(prompt) <= _MOST_CHARACTERS_A_TOKEN * self._limit and len(self._tokens(prompt)) <= self._limit

    def _tokenize(self, prompt: str) -> Tokens:
        if not self._chat.chat_template:
            return tuple(self.tokenizer.encode(encodable(prompt), split_special_tokens=True))
        message = [{"role": "user", "content": encodable(prompt)}]
        options = {"add_generation_prompt": True, "sanitize_control_tokens": True, "return_dict": False}
        try:
            return tuple(self._chat.apply_chat_template(message, **options))
        except TemplateError as error:
            raise InputError(f"the model's chat template does not take a single user message: {error}") from error
