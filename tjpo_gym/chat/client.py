"""A policy that asks an OpenAI-compatible server, through the official client."""

import asyncio
import json
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlsplit

import openai

from tjpo_gym.calling import start
from tjpo_gym.chat.history import Chat
from tjpo_gym.errors import InputError
from tjpo_gym.records import Message, PendingReply, Reply, ReplyRules, ToolCall, Turn
from tjpo_gym.replies import ReplyFormat

_RETRIES = 4  # The client waits longer before each, and heeds Retry-After.
_SECONDS_TO_CONNECT = 10.0
_MAX_SHARE_REFUSED = 0.25
_MIN_REQUESTS_FOR_A_SHARE = 32


class Endpoint:
    """Sends each turn as a chat request, and answers with pending replies, so that no episode waits for another.

    A request that the server refuses as bad, as some do when their model writes a broken call or the chat has outgrown
    its context, counts as a reply that cannot be read. Any other failure ends the evaluation, after the retries.

    Args:
        parameters: Those of each request, such as `model` and `temperature`.
        system_prompt: For a prompt that is no `Chat`.
        concurrency: The most requests at once.
        timeout: The seconds that one try may take.
    """

    def __init__(
        self,
        url: str,
        parameters: dict[str, Any],
        reply_format: ReplyFormat,
        *,
        system_prompt: str | None = None,
        concurrency: int = 64,
        timeout: float = 600.0,
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise InputError(f"--endpoint must be a URL such as http://127.0.0.1:8000/v1; got {url!r}.")
        self._url = url.rstrip("/").removesuffix("/chat/completions")
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        limit = openai.Timeout(timeout, connect=min(timeout, _SECONDS_TO_CONNECT))
        self._client = openai.AsyncOpenAI(
            base_url=self._url, api_key=self._key or "none", timeout=limit, max_retries=_RETRIES
        )
        self._parameters = dict(parameters)
        if str(urlsplit(url).hostname).endswith((".openai.com", ".azure.com")):  # Most others read only the old name.
            self._parameters["max_completion_tokens"] = self._parameters.pop("max_tokens")
        self._format = reply_format
        self._opening = [Message("system", system_prompt)] if system_prompt else []
        self._slots = asyncio.Semaphore(concurrency)
        self._pending: set[Future[Any]] = set()
        self._refusal = ""
        self.counts: Counter[str] = Counter()  # Of `requests`, `refused_requests` and `cut_replies`.

    def __call__(self, turns: Sequence[Turn]) -> list[PendingReply]:
        futures = [start(self._ask(self._request(turn))) for turn in turns]
        self._pending = {future for future in self._pending if not future.done()} | set(futures)
        return [PendingReply(future, self._reply) for future in futures]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        for future in self._pending:
            future.cancel()
        start(self._client.close()).result()
        if not kind:
            self._require_few_refusals(self.counts["requests"])

    def _request(self, turn: Turn) -> dict[str, Any]:
        prompt = turn.observation
        chat = prompt if isinstance(prompt, Chat) else Chat([*self._opening, Message("user", prompt)])
        request: dict[str, Any] = {
            "messages": list(map(_for_the_api, chat.messages)),
            "seed": int(turn.rng.integers(2**31)),
        }
        rules: ReplyRules = turn.info.get("reply_rules", ReplyRules())
        for name in self._parameters.keys() & {"max_tokens", "max_completion_tokens"}:
            request[name] = min(self._parameters[name], rules.max_tokens or self._parameters[name])
        if rules.stop:
            request["stop"] = rules.stop
        if rules.call is not None:
            request["tool_choice"] = (
                {"type": "function", "function": {"name": rules.call}} if rules.call else "required"
            )
        return self._parameters | request | ({"tools": list(chat.tools)} if chat.tools else {})

    async def _ask(self, request: dict[str, Any]) -> Any:
        try:
            async with self._slots:
                return await self._client.chat.completions.create(**request)
        except (openai.OpenAIError, ValueError) as error:
            return error

    def _reply(self, answer: Any) -> Reply:
        self.counts["requests"] += 1
        cause = f"{answer.status_code} {answer.body}" if isinstance(answer, openai.APIStatusError) else answer
        if isinstance(answer, openai.BadRequestError):
            self.counts["refused_requests"] += 1
            self._refusal = cause
            self._require_few_refusals(max(self.counts["requests"], _MIN_REQUESTS_FOR_A_SHARE))
            return Reply("")
        if isinstance(answer, openai.APIConnectionError):
            raise self._error(f"gave no answer in {_RETRIES + 1} tries: {answer} {answer.__cause__ or ''}")
        if isinstance(answer, openai.AuthenticationError):
            raise self._error(f"wants {'another' if self._key else 'a'} key in OPENAI_API_KEY: {cause}")
        if isinstance(answer, openai.NotFoundError):
            raise self._error(f"has no such model or path, which usually ends in /v1: {cause}")
        if not getattr(answer, "choices", None) or not answer.choices[0].message:
            raise self._error(f"gave no chat completion: {cause}")
        self.counts["cut_replies"] += answer.choices[0].finish_reason == "length"
        return Reply(self._text_of(answer.choices[0].message))

    def _text_of(self, message: Any) -> str:
        """Write the server's message as the reply that `ParseAction` reads."""
        thought = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None) or ""
        calls = []
        for call in message.tool_calls or ():
            given = {"name": call.function.name, "arguments": call.function.arguments or {}}
            try:
                calls.append(ToolCall.from_json(given))
            except (ValueError, RecursionError):
                return f"<tool_call>{call.function.name} {call.function.arguments}</tool_call>"  # It does not parse.
        said = Message("assistant", self._until_the_command(message.content or ""), str(thought), tuple(calls))
        return self._format.write_message(said)

    def _until_the_command(self, text: str) -> str:
        """Cut a reply where our own sampler would have stopped."""
        end = 0
        with suppress(ValueError):
            while self._format.stop:
                end = text.index(self._format.stop, end) + len(self._format.stop)
                if self._format.parse(text[:end]).commands:
                    return text[:end]
        return text

    def _require_few_refusals(self, requests: int) -> None:
        if self.counts["refused_requests"] > _MAX_SHARE_REFUSED * requests:
            refused = f"{self.counts['refused_requests']} of {self.counts['requests']}"
            raise self._error(f"refused {refused} requests, the last with: {self._refusal}")

    def _error(self, text: str) -> InputError:
        text = text.replace(self._key, "<the key>") if self._key else text
        return InputError(f"the server at {self._url.partition('?')[0]} {text.strip():.600}")


def _for_the_api(message: Message) -> dict[str, Any]:
    """Unlike a chat template, the API takes arguments as text, and no earlier thoughts."""
    written = {key: part for key, part in message.as_json().items() if key not in ("reasoning_content", "name")}
    for call in written.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return written
