"""Reads chats as OpenAI's API and its fine-tuning files write them. A fault raises TypeError, with its cause."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tjpo_gym.records import Message, ToolCall, Tools

_ROLES = {name: name for name in ("system", "user", "assistant", "tool")} | {"developer": "system", "function": "tool"}


def read_message(given: Any) -> Message:
    """Read one message. `developer` is a system message, and `function_call` and `function` are a call and its result.

    >>> read_message({"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 1}'}}).tool_calls
    (ToolCall(name='add', arguments={'a': 1}, id=''),)
    """
    text = text_of(given)
    listed = given.get("tool_calls") or ([given["function_call"]] if given.get("function_call") else [])
    try:
        calls = [replace(ToolCall.from_json(one.get("function", one)), id=str(one.get("id") or "")) for one in listed]
    except (ValueError, AttributeError) as error:
        raise TypeError(f"a tool call cannot be read: {error}") from None
    thought = given.get("reasoning_content") or given.get("reasoning") or given.get("thinking") or ""
    name = str(given.get("name") or "")
    return Message(_ROLES[given["role"]], text, str(thought), tuple(calls), name, str(given.get("tool_call_id") or ""))


def read_tools(chat: Mapping[str, Any]) -> Tools:
    """Read a chat's `tools`, or its `functions`. Files for Arrow keep them as JSON text, whole or one by one."""
    try:
        listed = _decoded(chat.get("tools") or chat.get("functions") or [])
        functions = [tool.get("function", tool) for tool in map(_decoded, listed)]
        if all(isinstance(function["name"], str) for function in functions):
            return [{"type": "function", "function": {k: v for k, v in f.items() if k != "type"}} for f in functions]
    except (ValueError, LookupError, AttributeError, TypeError):
        pass
    raise TypeError("its `tools` are no list of JSON schemas, each with a name")


def in_call_order(turn: Sequence[Message]) -> list[Message]:
    """Sort the results that follow an assistant's message as its calls are, since many templates show no ids."""
    reply, *others = turn
    places = {call.id: place for place, call in enumerate(reply.tool_calls) if call.id}
    return [reply, *sorted(others, key=lambda message: places.get(message.tool_call_id, len(places)))]


def one_call_each(turn: Sequence[Message]) -> list[list[Message]]:
    """Split a reply with several calls, and its results in their order, into a turn for each call."""
    reply, *others = turn
    turns = []
    for call in reply.tool_calls[:-1]:
        result = [others.pop(0)] if others and others[0].role == "tool" else []
        turns.append([replace(reply, tool_calls=(call,)), *result])
        reply = Message("assistant", tool_calls=reply.tool_calls[1:])
    return [*turns, [reply, *others]]


def text_of(message: Any) -> str:
    """Return a message's text.

    >>> text_of({"role": "user", "content": [{"type": "text", "text": "Hi."}, {"type": "text", "text": "Help!"}]})
    'Hi.\\nHelp!'
    """
    if not isinstance(message, Mapping) or "role" not in message:
        raise TypeError(f"{message!r:.100} is no message with `role` and `content`")
    if message["role"] not in _ROLES:  # A misspelt role would silently be left out of a prompt, or not be taught.
        raise TypeError(f"the role {message['role']!r:.100} is none of {', '.join(_ROLES)}")
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(map(_text_of_part, content))
    if content is None and any(message.get(key) for key in ("tool_calls", "function_call", "refusal")):
        return message.get("refusal") or ""
    if not isinstance(content, str):
        raise TypeError(f"the content {content!r:.100} is no string")
    return content


def _text_of_part(part: Any) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)} | {"refusal": str(text)}:
            return text
    raise TypeError(f"the part {part!r:.100} is no text, and only text can be trained on")


def _decoded(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value
