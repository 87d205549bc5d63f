"""OpenAI's chat completions as a server sees them: reads a request, and writes its answer or its refusal."""

import json
import secrets
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tjpo_gym.chat.logs import read_message, read_tools
from tjpo_gym.records import Message, ReplyRules, Tools
from tjpo_gym.replies import Parsed

MAX_BYTES = 4 * 2**20
MAX_MESSAGES = 2048
MAX_TOOLS = 128
MAX_CHOICES = 16
MAX_STOPS = 16

# These change no reply.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention"}
# These cannot be honoured, unless they ask for what happens anyway.
_NEUTRAL: dict[str, Any] = {"frequency_penalty": 0, "logprobs": False, "top_logprobs": 0, "logit_bias": {}}
_NEUTRAL |= {"response_format": {"type": "text"}, "modalities": ["text"]}

_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Refusal(Exception):
    """An error in OpenAI's form. `param` names the part of the request that is at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)

    model: str
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    avoid_tools: Annotated[list[_Stop], Field(max_length=MAX_TOOLS)] = []
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] = []
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stream: bool = False
    stream_options: dict[str, bool | None] = {}
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None


@dataclass(frozen=True)
class ChatRequest:
    """A request that can be honoured. Under `tool_choice` "none", it has no tools."""

    model: str
    messages: tuple[Message, ...]
    tools: Tools
    rules: ReplyRules
    parallel_calls: bool = True
    avoid_tools: tuple[str, ...] = ()
    choices: int = 1
    streams: bool = False
    streams_usage: bool = False
    seed: int | None = None
    decoding: dict[str, float] = field(default_factory=dict)  # The temperature and the like, where they are given.


class Piece(NamedTuple):
    """More of a choice's content, for a client that streams."""

    choice: int
    text: str


class Answer(NamedTuple):
    """One finished choice."""

    choice: int
    message: Message
    is_cut: bool
    prompt_tokens: int
    reply_tokens: int


def read_request(content: bytes) -> ChatRequest:
    """Read a request's body, or raise `Refusal`.

    >>> read_request(b'{"model": "agent", "messages": [{"role": "user", "content": "Hi."}], "stop": "."}').rules
    ReplyRules(max_tokens=None, stop=('.',), call=None)
    """
    body = _validated(content)
    try:
        tools = read_tools({"tools": body.tools})
    except TypeError:
        raise Refusal("`tools` must be a list of functions, each with a name.", "tools") from None
    messages = []
    for index, given in enumerate(body.messages):
        try:
            messages.append(read_message(given | {"content": given.get("content") or ""}))
        except (TypeError, RecursionError) as error:
            raise Refusal(f"messages[{index}]: {error}.", f"messages[{index}]") from None
    names = [tool["function"]["name"] for tool in tools]
    if unknown := [name for name in body.avoid_tools if name not in names]:
        raise Refusal(f"`avoid_tools` has {unknown[0]!r}, which is none of the request's tools.", "avoid_tools")
    call = _demanded_call(body.tool_choice, [name for name in names if name not in body.avoid_tools])
    stop = (body.stop,) if isinstance(body.stop, str) else tuple(body.stop)
    return ChatRequest(
        model=body.model,
        messages=tuple(messages),
        tools=[] if body.tool_choice == "none" else tools,
        rules=ReplyRules(body.max_completion_tokens or body.max_tokens, stop, call),
        parallel_calls=body.parallel_tool_calls,
        avoid_tools=tuple(body.avoid_tools),
        choices=body.n,
        streams=body.stream,
        streams_usage=bool(body.stream_options.get("include_usage")),
        seed=body.seed,
        decoding=body.model_dump(
            include={"temperature", "top_p", "presence_penalty", "repetition_penalty"}, exclude_none=True
        ),
    )


def answer_to(request: ChatRequest, choice: int, reply: Parsed) -> Answer:
    """Make a choice of a reply, whose text may be a `CountedText`. A call that cannot be read stays text."""
    calls = reply.message.tool_calls[: None if request.parallel_calls else 1]
    # Frameworks refuse an id that a chat has had before.
    message = replace(reply.message, tool_calls=tuple(replace(c, id=f"call_{secrets.token_hex(12)}") for c in calls))
    counts = (getattr(reply.text, name, 0) for name in ("prompt_tokens", "reply_tokens"))
    return Answer(choice, message, getattr(reply.text, "is_cut", False), *counts)


def choice_of(answer: Answer, *, streamed: str | None = None) -> dict[str, Any]:
    """Write a choice, or for a stream what is left of it after the content that was `streamed`."""
    message = answer.message
    content = message.content.removeprefix(streamed or "")
    said: dict[str, Any] = {"role": "assistant", "content": content or (None if message.tool_calls else "")}
    if streamed:
        del said["role"]
    if message.thought and message.thought not in message.content:
        said["reasoning_content"] = message.thought
    for index, call in enumerate(message.tool_calls):
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        written = {"id": call.id, "type": "function", "function": function}
        said.setdefault("tool_calls", []).append(written if streamed is None else written | {"index": index})
    reason = "tool_calls" if message.tool_calls else "length" if answer.is_cut else "stop"
    return {"index": answer.choice, "message" if streamed is None else "delta": said, "finish_reason": reason}


def usage_of(answers: list[Answer]) -> dict[str, int]:
    prompt = answers[0].prompt_tokens
    replies = sum(answer.reply_tokens for answer in answers)
    return {"prompt_tokens": prompt, "completion_tokens": replies, "total_tokens": prompt + replies}


def _validated(content: bytes) -> _Body:
    try:
        given = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not JSON: {error}.") from None
    if not isinstance(given, dict):
        raise Refusal("The body must be a JSON object.")
    acting = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
    try:
        return _Body.model_validate({name: value for name, value in acting.items() if _NEUTRAL.get(name) != value})
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])[:100] if fault["loc"] else None
        if fault["type"] == "extra_forbidden":
            raise Refusal(f"This server cannot honour `{name}`; leave it out.", name, "unsupported_parameter") from None
        raise Refusal(f"`{name}`: {fault['msg']}.", name) from None


def _demanded_call(tool_choice: Any, names: list[str]) -> str | None:
    match tool_choice:
        case "auto" | "none":
            return None
        case "required" if names:
            return names[0] if len(names) == 1 else ""
        case {"type": "function", "function": {"name": name}} if name in names:
            return name
    raise Refusal("`tool_choice` must be auto or none, or demand one of the request's tools.", "tool_choice")
