"""The one place where messages become a model's tokens, and its tokens a reply.

RL, the warm start, the evaluation and the export all use a model's one `Renderer`:

    prompt or Chat --encode_prompt--> tokens --(the model)--> tokens --decode_reply--> text
    text --reply_format.parse, which the wrapper `ParseAction` calls--> Message with its ToolCalls
    Message --encode_reply--> the tokens that the warm start teaches
"""

import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.model.packing import Tokens, common_length
from tjpo_gym.agents.rendering.chat_template import ChatTemplate, chat_with_calls
from tjpo_gym.agents.rendering.native_calls import NativeCalls
from tjpo_gym.chat.history import Chat
from tjpo_gym.errors import InputError
from tjpo_gym.records import Message, ToolCall
from tjpo_gym.replies import THOUGHT_TAGS, ToolCalls, find_reply_format
from tjpo_gym.text import encodable, paragraphs

_MAX_CHARACTERS_A_TOKEN = 100
_SPLIT = "\ufdd0"  # A code point that Unicode leaves unused. A reply is tokenized in the parts between these.
_SURROGATE = re.compile("[\ud800-\udfff]")
_OPEN_THOUGHT = re.compile(rf"({'|'.join(map(re.escape, THOUGHT_TAGS))})\s*\Z")
# Each call sets on the tokenizer whether control tokens are split, so threads would run with each other's setting.
_TOKENIZER_LOCK = threading.RLock()


class Renderer:
    """Renders prompts and replies for one model, under a run's settings.

    Args:
        stop_tokens: The tokens that end a reply.
        limit: The most tokens of a prompt, with the chat template's.
        embeddings: The number of tokens that the model has an embedding for.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: TrainConfig,
        stop_tokens: Tokens,
        limit: int | None,
        embeddings: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.stop_tokens = stop_tokens
        self._config = config
        self._limit = limit
        self._embeddings = embeddings
        self._tokens = lru_cache(maxsize=4096)(self._tokenize)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or _SPLIT)

        self.template = ChatTemplate(tokenizer, config.chat_date, config.chat_template_kwargs, config.system_prompt)
        self._is_conversation = config.context == "messages"
        if self._is_conversation and not self.template.shows_turns:
            raise InputError(
                "the model's chat template cannot hold a conversation, as it shows only the first message or the "
                "last; use the context prompt, or save the model with another template."
            )
        self.has_template = bool(self._is_conversation or tokenizer.chat_template)
        self.reply_format = find_reply_format(config.reply_format)
        self.takes_one_call = False  # In a reply.
        if self._is_conversation and type(self.reply_format) is ToolCalls:
            self.reply_format = NativeCalls(tokenizer, self.template, [self.decode([token]) for token in stop_tokens])
            self.template.tokenizer.response_template = self.reply_format.response_template
            self.takes_one_call = self.reply_format.is_native and not self.template.shows_parallel_calls

    def __reduce__(self) -> tuple[object, ...]:
        # Workers get it without the cache, which has no pickle.
        return Renderer, (self.tokenizer, self._config, self.stop_tokens, self._limit, self._embeddings)

    def encode_prompt(self, prompt: str) -> Tokens:
        """Tokenize the observation of `HistoryPrompt` or `Conversation`, up to the start of the model's reply."""
        tokens = self._tokens(prompt)
        if not tokens:
            raise InputError("the prompt is empty; the model needs at least one token to act on.")
        if not self.fits(prompt):
            raise InputError(
                f"a prompt takes {len(tokens)} tokens without any history, and only {self._limit} are allowed; "
                "use a shorter prompt, or raise max_prompt_tokens as far as the model's context holds it and the reply."
            )
        if max(tokens) >= self._embeddings:
            raise InputError(
                f"the model has no embedding for {self.decode([max(tokens)])!r}; its tokenizer does not fit."
            )
        return tokens

    def fits(self, prompt: str) -> bool:
        if self._limit is None:
            return True
        # The first test spares a huge text the tokenizer and the cache.
        return len(prompt) <= _MAX_CHARACTERS_A_TOKEN * self._limit and len(self._tokens(prompt)) <= self._limit

    def chat_of(self, prompt: str) -> Chat:
        """Return the messages and the tools that a prompt stands for."""
        if self._is_conversation:  # A wrapper of the user's may have made a plain string of it.
            return prompt if isinstance(prompt, Chat) else Chat.from_json(prompt)
        system = [Message("system", self._config.system_prompt)] if self._config.system_prompt else []
        return Chat([*system, Message("user", prompt)])

    def encode_reply(self, target: str | Message, prompt: Tokens = ()) -> Tokens:
        """Tokenize a message, or the shortest that gives a command, as the model should say it after the prompt."""
        message = self.reply_format.message_for(target) if isinstance(target, str) else target
        # The format's own control tokens become tokens, and those that the message spells stay text.
        reply = self.reply_format.write_message(_mapped(message, self._with_special_tokens_split))
        opening = self.open_thought(prompt)
        tag = opening.rstrip()
        if tag and reply.lstrip().startswith(tag):
            reply = reply.lstrip().removeprefix(tag).removeprefix(opening[len(tag) :])
        elif tag:
            reply = THOUGHT_TAGS[tag] + reply
        tokens = tuple(token for part in reply.split(_SPLIT) for token in self._encode(part))
        # A closing tag or a stop token is the terminator that keeps "cabinet 1" from being a prefix of "cabinet 10".
        stop = self.reply_format.stop
        is_ended = (stop and reply.endswith(stop)) or (tokens and tokens[-1] in self.stop_tokens)
        return tokens if is_ended else tokens + self.stop_tokens[:1]

    def start_of_call(self, name: str, prompt: Tokens) -> Tokens:
        """Return the tokens with which every call of this tool begins, or without a name every call."""
        calls = (ToolCall(name or "a", {}), ToolCall(name or "z", {"key": 1}))
        first, second = (self.encode_reply(Message("assistant", tool_calls=(call,)), prompt) for call in calls)
        return first[: common_length(first, second)]

    def can_teach(self, message: Message, chat: Chat) -> bool:
        """Say whether the tokens of `encode_reply` would be read as the message's calls."""
        return not isinstance(self.reply_format, NativeCalls) or self.reply_format.reads_back(message, chat.tools)

    def decode_reply(self, tokens: Tokens, open_thought: str = "") -> str:
        """Return a reply's text, with the start of the thought that its prompt has opened, and without a stop token."""
        # The tiny model's stop token is </action> in every format. In the format with tags, it is also text.
        has_stop_token = tokens[-1] in self.stop_tokens and self.decode(tokens[-1:]) != self.reply_format.stop
        return open_thought + self.decode(tokens[:-1] if has_stop_token else tokens)

    def open_thought(self, prompt: Tokens) -> str:
        """Return the text with which the chat template has opened a thought for the model, or the empty string."""
        opened = _OPEN_THOUGHT.search(self.decode(prompt[-12:]))
        return opened[0] if opened else ""

    def closing_of_thought(self, prompt: Tokens) -> Tokens:
        """Return the tokens that must come before a command, where the chat template has opened a thought."""
        opening = self.open_thought(prompt).rstrip()
        return self._encode(THOUGHT_TAGS[opening]) if opening else ()

    def encode_text(self, text: str) -> Tokens:
        return self._encode(encodable(text), split_special_tokens=True)

    def encode_results(self, results: Sequence[Message]) -> Tokens:
        """Return the tokens that the chat template puts between a reply with calls and the next reply."""
        contents = [encodable(result.content) for result in results]
        if not results or not self._is_conversation:
            return self.encode_text("".join(contents))
        calls = [ToolCall(result.name, {}) for result in results]
        with _TOKENIZER_LOCK:
            tokens = self.template.tokenize(chat_with_calls(calls, contents))
            others = self.template.tokenize(chat_with_calls(calls, ["\N{CURRENCY SIGN}"] * len(results)))
        # The first result starts where other results give other tokens. The reply's stop token is the last before that.
        start = next((index for index, pair in enumerate(zip(tokens, others, strict=False)) if len(set(pair)) > 1), 0)
        ends = [index + 1 for index, token in enumerate(tokens[:start]) if token == self.tokenizer.eos_token_id]
        return tuple(tokens[max(ends, default=start) :])

    def as_written(self, reply: str, tokens: Sequence[int]) -> str:
        """Return a reply without its special tokens, as TRL gives it to a reward. A tag from the prompt stays."""
        spoken = tokens if reply.endswith(self.decode(tokens)) else tokens[:-1]  # The reply has no stop token.
        return reply.removesuffix(self.decode(spoken)) + self.decode(spoken, skip_special_tokens=True)

    def decode(self, tokens: Sequence[int], **options: Any) -> str:
        with _TOKENIZER_LOCK:
            return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False, **options))

    def _with_special_tokens_split(self, text: str) -> str:
        return self._special.sub(lambda token: token[0][0] + _SPLIT + token[0][1:], encodable(text))

    def _encode(self, text: str, *, add_special_tokens: bool = False, split_special_tokens: bool = False) -> Tokens:
        with _TOKENIZER_LOCK:
            options = {"add_special_tokens": add_special_tokens, "split_special_tokens": split_special_tokens}
            return tuple(self.tokenizer.encode(text, **options))

    def _tokenize(self, prompt: str) -> Tokens:
        if not self.has_template:
            text = encodable(paragraphs(self._config.system_prompt, prompt))
            return self._encode(text, add_special_tokens=True, split_special_tokens=True)
        chat = self.chat_of(prompt)
        messages = [_mapped(one, encodable) for one in chat.messages] if _SURROGATE.search(chat) else chat.messages
        with _TOKENIZER_LOCK:
            return tuple(self.template.tokenize(messages, chat.tools))


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    """Change every text of a message, those in the arguments of its calls too."""
    if isinstance(value, Message | ToolCall):
        return replace(value, **{name: _mapped(getattr(value, name), change) for name in value.__slots__})
    if isinstance(value, dict):
        return {change(key): _mapped(part, change) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_mapped(part, change) for part in value)
    return change(value) if isinstance(value, str) else value
