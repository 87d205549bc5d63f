"""Makes an `Episode` of a logged chat, in OpenAI's format or ATIF. A fault raises TypeError, with its cause.

Unlike a file to train on, a log may hold images, and calls whose arguments the model got wrong.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tjpo_gym.chat.logs import read_message
from tjpo_gym.records import Episode, Message, Result, Step, ToolCall

# How Python, our own tools, MCP and OpenAI's Agents SDK begin the result of a failed call.
_ERROR = re.compile(
    r"\s*([\w.]*(error|exception)\s*:|\[?(tool )?error\s*(:|]|$|\d|- |(executing|calling|invoking|running|while|in) )"
    r"|<tool_use_error>|traceback \(|an error occurred|failed to |\{'error': ['\"])",
    re.IGNORECASE,
)
_ROLES_OF_ATIF = {"system": "system", "user": "user", "agent": "assistant"}
_UNREADABLE = "unreadable arguments"


def episode_from_chat(
    messages: Sequence[Any], reward: float, *, task_id: str = "", success: bool | None = None
) -> Episode:
    """Make a step of each of the assistant's messages. The last one gets the reward, of which 1 or more is a success.

    >>> call = {"id": "a", "function": {"name": "add", "arguments": '{"x": 1}'}}
    >>> chat = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Error: no"}]
    >>> episode_from_chat(chat, 0.0).steps[0].valid
    False
    """
    opening: list[Message] = []
    turns: list[tuple[Message, list[tuple[Message, bool]]]] = []
    for given in (one.model_dump() if hasattr(one, "model_dump") else one for one in messages):  # As the client's are.
        message = read_message(_as_text(given))
        if message.role == "assistant":
            turns.append((message, []))
        elif turns:
            turns[-1][1].append((message, is_error(message.content, given)))
        else:
            opening.append(message)
    turns = turns or [(Message("assistant"), [])]  # An agent that crashed at once has still had its trial.
    steps = [
        _step(reply, following, number, reward if number == len(turns) else 0.0)
        for number, (reply, following) in enumerate(turns, start=1)
    ]
    question = "\n\n".join(message.content for message in opening if message.role == "user")
    info = {"task_id": task_id, "task_key": task_id, "state_key": "0"}
    return Episode(task_id, question, info, tuple(steps), reward >= 1 if success is None else success)


def is_atif(value: Any) -> bool:
    return isinstance(value, Mapping) and str(value.get("schema_version")).startswith("ATIF")


def messages_of_atif(trajectory: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Write a trajectory in the Agent Trajectory Interchange Format as OpenAI's messages."""
    try:
        for step in trajectory["steps"]:
            calls = [
                {"id": call["tool_call_id"], "name": call["function_name"], "arguments": call.get("arguments") or {}}
                for call in step.get("tool_calls") or ()
            ]
            said = {"content": step.get("message"), "reasoning_content": step.get("reasoning_content")}
            yield {"role": _ROLES_OF_ATIF[step["source"]], "tool_calls": calls} | said
            for result in (step.get("observation") or {}).get("results") or ():
                answer = {"content": result.get("content"), "tool_call_id": result.get("source_call_id")}
                yield (result.get("extra") or {}) | {"role": "tool" if calls else "user"} | answer
    except (KeyError, AttributeError) as error:
        raise TypeError(f"a step of the ATIF trajectory cannot be read ({error!r:.100})") from None


def _step(reply: Message, following: Sequence[tuple[Message, bool]], number: int, reward: float) -> Step:
    answers = [pair for pair in following if pair[0].role == "tool"]
    ids = {call.id for call in reply.tool_calls if call.id}
    by_id = {message.tool_call_id: (message, failed) for message, failed in answers}
    in_order = (pair for pair in answers if pair[0].tool_call_id not in ids)
    results = []
    for call in reply.tool_calls:
        answer, failed = by_id[call.id] if call.id in ids & by_id.keys() else next(in_order, (Message("tool"), False))
        results.append(Result(call.command, answer.content, 0.0, not failed and _UNREADABLE not in call.arguments))
    command = "\n".join(result.command for result in results) or reply.content
    info = {"action": command, "action_valid": not results or any(result.valid for result in results)}
    # A log does not tell the state, so no step counts as a loop.
    info |= {"tool_results": tuple(results), "state_key": str(number)}
    observation = "\n".join(message.content for message, _ in following)
    said = "\n".join(filter(None, [reply.content, *(result.command for result in results)]))
    return Step(observation, said, reward, info, reply=said, thought=reply.thought)


def _as_text(message: Any) -> Any:
    if not isinstance(message, Mapping) or "role" not in message:
        return message
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content):
        if any(part["type"] in ("tool_use", "tool_result") for part in content):
            raise TypeError("its tool calls are parts of the content, as Anthropic's API has them; OpenAI's are read")
        content = "\n".join(str(part.get("text") or f"[{part['type']}]") for part in content)
    elif not isinstance(content, str):
        content = "" if content is None else json.dumps(content, ensure_ascii=False)
    listed = message.get("tool_calls") or ([message["function_call"]] if message.get("function_call") else [])
    return {**message, "content": content, "tool_calls": list(map(_readable, listed)), "function_call": None}


def _readable(call: Any) -> Any:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        return call
    named = {"id": call.get("id"), "name": function.get("name")}
    arguments = function.get("arguments", function.get("args")) or {}
    if not isinstance(named["name"], str):
        return call
    with suppress(ValueError, RecursionError):
        return named | {"arguments": ToolCall.from_json(named | {"arguments": arguments}).arguments}
    return named | {"arguments": {_UNREADABLE: arguments}}


def is_error(text: str, message: Mapping[str, Any] | None = None) -> bool:
    """Say whether a tool's result reports a failure, by its text or by the other fields of its message."""
    verdict = _verdict_in(message or {})
    if verdict is None and text.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            verdict = _verdict_in(json.loads(text))
    return bool(_ERROR.match(text)) if verdict is None else verdict


def _verdict_in(fields: Mapping[str, Any]) -> bool | None:
    """Say whether a message or a JSON result reports an error, or None if it does not tell."""
    for name, means_error in {"is_error": True, "isError": True, "ok": False, "success": False}.items():
        if isinstance(fields.get(name), bool):
            return fields[name] == means_error
    return True if fields.get("status") == "error" or fields.get("error") or fields.get("errors") else None
