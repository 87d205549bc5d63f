"""Turns prompts into tokens, through the model's chat template."""

from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from tjpo_gym.agents.trie import Tokens
from tjpo_gym.errors import InputError


class PromptEncoder:
    """Holds prompts to `limit` tokens, chat template included."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, limit: int | None, embeddings: int) -> None:
        self.tokenizer, self._limit, self._embeddings = tokenizer, limit, embeddings
        self._tokens = lru_cache(maxsize=4096)(self._tokenize)

    def __reduce__(self) -> tuple[Any, ...]:
        # Workers get it without the cache, which has no pickle.
        return PromptEncoder, (self.tokenizer, self._limit, self._embeddings)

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

    def fits(self, prompt: str) -> bool:
        return self._limit is None or len(self._tokens(prompt)) <= self._limit

    def _tokenize(self, prompt: str) -> Tokens:
        tokens: Any
        if self.tokenizer.chat_template:
            message = [{"role": "user", "content": prompt}]
            try:
                tokens = self.tokenizer.apply_chat_template(message, add_generation_prompt=True, return_dict=False)
            except TemplateError as error:
                raise InputError(f"the model's chat template does not take a single user message: {error}") from error
        else:
            tokens = self.tokenizer.encode(prompt)
        return tuple(tokens)
