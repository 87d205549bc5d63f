"""A conversation as it grows, and as much of it as a prompt can hold. RL and the warm start both use this."""

import json
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count, pairwise
from typing import Any

from tjpo_gym.chat.logs import in_call_order, read_message
from tjpo_gym.records import Message, ToolCall, Tools
from tjpo_gym.text import cut_middle, paragraphs


class Chat(str):
    """Messages and tools. It is also a string, their JSON, so that it can be an ordinary text observation."""

    messages: tuple[Message, ...]
    tools: Tools
    task_index: int  # Of the message that poses the task.

    def __new__(cls, messages: Sequence[Message], tools: Tools = (), task_index: int = -1) -> "Chat":
        as_json = {"messages": [message.as_json() for message in messages], "tools": list(tools)}
        chat = super().__new__(cls, json.dumps(as_json, ensure_ascii=False))
        vars(chat).update(messages=tuple(messages), tools=tools, task_index=task_index)
        return chat

    @classmethod
    def from_json(cls, text: str, task_index: int = -1) -> "Chat":
        given = json.loads(text)
        return cls(list(map(read_message, given["messages"])), given["tools"], task_index)

    def __getnewargs__(self) -> Any:
        return self.messages, self.tools, self.task_index

    def with_content(self, index: int, content: str) -> "Chat":
        messages = list(self.messages)
        messages[index] = replace(messages[index], content=content)
        return Chat(messages, self.tools, self.task_index)


class History:
    """The `opening` of a conversation, which poses its task, and its turns: each a reply and what followed it."""

    def __init__(self, opening: Sequence[Message], tools: Tools, fits: Callable[[str], bool]) -> None:
        self._opening = opening
        self._tools = tools
        self._fits = fits
        self._turns: list[Sequence[Message]] = []
        self._has_lost_turns = False

    def add(self, turn: Sequence[Message]) -> None:
        self._turns.append(turn)

    def prompt(self) -> tuple[Chat, str]:
        """Return the chat so far, and what it has lost to fit: nothing, "history" or also part of an "observation".

        The oldest turns go first, for good. Then the longest messages lose their middle.
        """
        chat = self._whole()
        if len(self._turns) > 1 and not self._fits(chat):
            lost_turns = range(1, len(self._turns) - 1)
            del self._turns[: 1 + bisect(lost_turns, False, key=lambda lost: self._fits(self._whole(lost)))]
            self._has_lost_turns = True
            chat = self._whole()
        lost = "history" if self._has_lost_turns else ""
        for index in sorted(range(len(chat.messages)), key=lambda index: -len(chat.messages[index].content)):
            if self._fits(chat):
                break
            chat = self._with_cut(chat, index)
            lost = "observation"
        return chat, lost

    def _whole(self, first_turn: int = 0) -> Chat:
        later = [message for turn in self._turns[first_turn:] for message in turn]
        return Chat([*self._opening, *later], self._tools, len(self._opening) - 1)

    def _with_cut(self, chat: Chat, index: int) -> Chat:
        shorter = cut_middle(chat.messages[index].content, lambda text: self._fits(chat.with_content(index, text)))
        return chat.with_content(index, shorter or "[...]")


def prompt_of_request(
    messages: Sequence[Message],
    tools: Tools,
    fits: Callable[[str], bool],
    *,
    system_prompt: str | None = None,
    remark: str = "",
    task_is_last: bool = False,
) -> tuple[Chat, str]:
    """Write a client's messages as `Conversation` would have, and return what `History.prompt` does.

    The task is posed by the messages before the first reply, or with `task_is_last` by the user's last message. It gets
    the `remark`.
    """
    messages = with_system_prompt(_with_numbered_calls(messages), system_prompt)
    users = [at for at, message in enumerate(messages) if message.role == "user"] or [0]
    task = users[-1 if task_is_last else 0]
    starts = [at for at, message in enumerate(messages) if message.role == "assistant" and at > task]
    opening = messages[: min(starts, default=None)]
    if remark:
        opening[-1] = replace(opening[-1], content=f"{opening[-1].content} {remark}")
    history = History(opening, tools, fits)
    for start, end in pairwise([*starts, len(messages)]):
        history.add(in_call_order(messages[start:end]))
    return history.prompt()


def with_system_prompt(messages: Sequence[Message], system_prompt: str | None) -> list[Message]:
    """Put the run's system prompt before the chat's own, unless that begins with it already."""
    has_one = messages[0].role == "system"
    own = messages[0].content if has_one else ""
    system = own if own.startswith(system_prompt or "") else paragraphs(system_prompt, own)
    return [Message("system", system), *messages[has_one:]] if system != own else list(messages)


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's template wants nine characters.


def _with_numbered_calls(messages: Sequence[Message]) -> list[Message]:
    """Replace the ids of calls, with which no two episodes would share a prompt, and name each result's tool."""
    numbers = count()
    renamed: dict[str, ToolCall] = {}
    numbered = []
    for message in messages:
        calls = tuple(replace(call, id=call_id(next(numbers))) for call in message.tool_calls)
        renamed |= {old.id: new for old, new in zip(message.tool_calls, calls, strict=True)}
        if message.role == "tool" and (call := renamed.get(message.tool_call_id)):
            message = replace(message, name=call.name, tool_call_id=call.id)
        numbered.append(replace(message, tool_calls=calls))
    return numbered
