"""A dataset whose episodes the user's program plays: each of its chat requests is an observation."""

import inspect
import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from numbers import Real
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator

from tjpo_gym.calling import find_functions, name_of
from tjpo_gym.chat.episodes import is_error
from tjpo_gym.chat.protocol import Answer, ChatRequest, answer_to
from tjpo_gym.chat.server import Pending
from tjpo_gym.envs.dataset.completions import Exchange, Transcript, completion_of
from tjpo_gym.envs.dataset.env import DEFAULT_TOOL_TIMEOUT, DatasetEnv
from tjpo_gym.envs.program.running import Ended, Running, host
from tjpo_gym.envs.tools.functions import Result
from tjpo_gym.errors import InputError, WorkerError, warn
from tjpo_gym.records import Info, Message, Score, ToolCall, Tools, TrainerState, Unscored
from tjpo_gym.replies import Command
from tjpo_gym.text import printable

_MAX_STEPS = 32
# What agent frameworks raise when the model, and not the program, has gone wrong.
_FAULTS_OF_THE_MODEL = {"MaxTurnsExceeded", "ModelBehaviorError", "GraphRecursionError", "OutputParserException"}
_FAULTS_OF_THE_MODEL |= {"UsageLimitExceeded", "UnexpectedModelBehavior", "LengthFinishReasonError"}
_FAULTS_OF_A_TEXT = {"JSONDecodeError", "ValidationError"}  # Where the program reads a reply as data.
_WARNED: set[tuple[str, str]] = set()  # Each program is named once for each kind of trouble.


class _Played(NamedTuple):
    transcript: Transcript
    has_returned: bool  # If not, the model has lost the episode by a bad reply, or by too many.
    value: Any


class ProgramEnv(DatasetEnv):
    """`DatasetEnv` with a `program`, which is called as `program(row, base_url, api_key)` at each reset.

    `info["chat_request"]` is the request that waits for a reply, and the observation is what the program has added to
    it: the results of the last reply's calls, or else its last message.
    """

    runs_a_program = True

    def __init__(self, *, program: Any, reward: Any = None, **arguments: Any) -> None:
        if arguments.get("tools") or arguments.get("mcp"):
            raise InputError("a program offers its own tools; leave out tools and mcp.")
        if arguments.get("data") is None:
            raise InputError("a program needs its tasks: --dataset FILE.")
        self._program, *others = find_functions("program", program)
        self._name = name_of(self._program)
        try:
            inspect.signature(self._program).bind(*others, {}, "", "")
        except TypeError as error:
            raise InputError(f"the program {self._name} must take (task, base_url, api_key): {error}.") from None
        self._returns_reward = not reward
        self._running: Running | None = None
        arguments["max_steps"] = _MAX_STEPS if arguments.get("max_steps") is None else arguments["max_steps"]
        super().__init__(program=program, reward=reward or program_reward, **arguments)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, Info]:
        self._stop()
        question, _ = super().reset(seed=seed, options=options)
        self.system_prompt = ""
        self._answered = 0
        self._choices: list[Answer] = []
        self._unheard: tuple[ChatRequest, list[Answer]] | None = None
        self._ended: Ended | None = None
        self._last_reply: Message | None = None
        self._is_model_at_fault = False
        self._running = Running(
            self._program, deepcopy(dict(self._rows.by_id[self._task_id].columns)), host().url_for(self)
        )
        self._wait()
        if self._ended:
            cure = "give its client the base_url and the api_key that it gets, and use the API for chat completions."
            cause = f"its request was refused: {self._refusal}" if self._refusal else cure
            raise InputError(
                f"the program {self._name} returned for task {self._task_id!r} without calling the model; {cause}"
            )
        return question, self._info() | self._of_the_request()

    def step(self, action: str) -> tuple[str, float, bool, bool, Info]:
        action = self._as_command(action, self._answered)
        if not action.position:
            self._results = self._answer(action)
        is_one_of_several = len(action.reply.commands) > 1
        results = [self._results[action.position]] if is_one_of_several else self._results
        valid = any(result.valid for result in results)
        if valid:  # Nothing says that a call leaves the program as it was, so none counts as a loop.
            self._changes.append(str(action) if action.reply.message.tool_calls else "")
        observation = "\n".join(result.text for result in results)
        info = self._info(action_valid=valid) | self._of_the_request()
        is_last = action.position + 1 >= len(action.reply.commands)
        if is_last and (self._ended or action.step + 1 >= self.max_steps):
            info |= {"leaked_threads": len(self._ended.leaked)} if self._ended and self._ended.leaked else {}
            return self._ending(observation, info, answered=bool(self._ended))
        return observation, 0.0, False, False, info

    def transcript(self) -> Any:
        self._stop()
        ended = self._ended
        value: Any = ended.value if ended and not ended.error else None
        has_returned = bool(ended and not ended.error)
        if self._returns_reward:
            value = value.item() if getattr(value, "ndim", None) == 0 else value
            if has_returned and not (value is None or (isinstance(value, Real) and math.isfinite(value))):
                raise InputError(
                    f"the program {self._name} returned {value!r:.100}; return the reward as a finite number, or "
                    "score that answer by --reward."
                )
        elif isinstance(value, dict | list):
            value = json.dumps(value, ensure_ascii=False, default=str)
        else:
            value = "" if value is None else str(value)
        return _Played(Transcript(self._task_id, tuple(self._exchanges)), has_returned, value)

    def score_group(self, episodes: Sequence[Unscored], state: TrainerState) -> Callable[[], list[Score]]:
        played: list[_Played] = [episode.transcript for episode in episodes]
        # With costs for rewards, 0 would pay an episode for never finishing.
        lowest = min([0.0, *(float(one.value) for one in played if isinstance(one.value, Real))])
        completions = []
        for one, episode in zip(played, episodes, strict=True):
            completion = completion_of(one.transcript, episode.tokens, self.encoder, has_tools=True)
            if self._returns_reward:
                completion = completion._replace(instance=one.value if one.has_returned else lowest)
            else:  # What the program has made of the last reply is the answer.
                is_answer = "tool_calls" not in completion.messages[-1]
                completion.messages[len(completion.messages) - is_answer :] = [
                    Message("assistant", one.value).as_json()
                ]
            completions.append(completion)
        return self._rewards.call(self._rows.by_id[played[0].transcript.task_id], completions, state)

    def close(self) -> None:
        self._stop()
        host().leave(self)

    def _answer(self, action: Command) -> list[Result]:
        """Send a reply to the program, and return what it says has come of each call, or else of the text."""
        pending = self._pending
        request = pending.request
        answer = answer_to(request, len(self._choices), action.reply)
        calls = answer.message.tool_calls
        self._answered += 1
        self._last_reply = answer.message
        self._choices.append(answer)
        # For the rest of the episode. A bug of the program's own still shows in one whose replies are all sound.
        self._is_model_at_fault |= not action.reply.commands or not all(_fits(call, request.tools) for call in calls)
        following: Sequence[Message] = ()
        if len(self._choices) == request.choices:
            # A client that has run out of patience asks again, and that is no new step.
            self._unheard = (request, self._choices) if pending.is_over else None
            for choice in self._choices:
                pending.post(choice)
            self._choices = []
            self._wait()
            following = () if self._ended else self._pending.request.messages
        texts = {message.tool_call_id: message.content for message in following if message.role == "tool"}
        # Some programs give a result as the user's message. One that ends, or asks something else first, gives none.
        earlier = len(request.messages)
        goes_on = len(following) > earlier and following[:earlier] == request.messages
        last = following[-1].content if following else ""
        offered = {tool["function"]["name"] for tool in request.tools}
        results = []
        for call in calls:
            text = texts.get(call.id, last if goes_on else "")
            is_crash = bool(self._ended and self._ended.error) and not _fits(call, request.tools)
            results.append(Result(text, text, call.name in offered and not is_error(text) and not is_crash))
        self._exchanges.append(Exchange(action.step, action.reply, list(zip(calls, results, strict=True))))
        unsent = [Result("", "", False)] * (len(action.reply.message.tool_calls) - len(calls))
        return results + unsent or [Result(last, last, bool(action.reply.commands))]

    def _wait(self) -> None:
        """Let the program run until it asks the model, or ends."""
        assert self._running is not None
        seconds = self.tool_timeout or DEFAULT_TOOL_TIMEOUT
        deadline = time.monotonic() + seconds
        while isinstance(event := self._running.next_event(deadline - time.monotonic()), Pending):
            if event.is_over:
                continue
            if not self._unheard or self._unheard[0] != event.request:
                self._pending = event
                self.tools = list(event.request.tools)
                return
            for choice in self._unheard[1]:
                event.post(choice)
            self._unheard = None
        self._refusal = self._running.refusal
        if self._refusal:  # The program may have caught that error, and its episode would then seem to be sound.
            self._warn("refusal", f"made a request that was refused: {self._refusal}")
        self._stop(at_once=event is None)
        if event is None:
            raise WorkerError(
                f"the program {self._name} ran for {seconds:g} seconds on task {self._task_id!r} without calling the "
                "model or returning; raise --worker-timeout if it is only slow."
            )
        self._ended = event
        self._report(event)

    def _report(self, ended: Ended) -> None:
        """Raise what the program has raised, unless the model has caused it. Such an episode is lost, and teaches."""
        if ended.leaked:
            self._warn("leak", f"left the thread {ended.leaked[0]!r:.100} running. If those add up, it is restarted.")
        error = ended.error
        if error is None:
            return
        if not isinstance(error, Exception):
            raise WorkerError(
                f"the program {self._name}, on task {self._task_id!r}, ended by {error!r:.200}."
            ) from error
        kinds = {kind.__name__ for kind in type(error).__mro__}
        was_text = bool(self._last_reply and not self._last_reply.tool_calls)
        is_known = kinds & _FAULTS_OF_THE_MODEL or (was_text and kinds & _FAULTS_OF_A_TEXT)
        if not (self._last_reply and (is_known or self._is_model_at_fault)):
            error.add_note(f"The program {self._name} raised this on task {self._task_id!r}.")
            if self._last_reply:
                error.add_note(
                    "If a reply has caused it, catch it and return a failure's reward, so that the model learns."
                )
            raise error
        self._warn("error", f"raised {error!r:.200} after a bad reply. Such episodes are lost; see program_error_rate.")

    def _warn(self, kind: str, text: str) -> None:
        if (self._name, kind) not in _WARNED:
            _WARNED.add((self._name, kind))
            warn(printable(f"the program {self._name}, on task {self._task_id!r}, {text}"))

    def _of_the_request(self) -> Info:
        request = self._pending.request
        info: Info = {"chat_request": request, "reply_rules": request.rules, "requests_answered": self._answered}
        if self._ended:
            info["program_error"] = f"{self._ended.error!r:.300}" if self._ended.error else ""
        return info

    def _stop(self, *, at_once: bool = False) -> None:
        if self._running:
            self._running.stop(at_once=at_once)
            self._running = None


def program_reward(environments: Sequence[Any]) -> Sequence[Any]:
    """Give what the program has returned in each episode."""
    return environments


def _fits(call: ToolCall, tools: Tools) -> bool:
    for function in (tool["function"] for tool in tools if tool["function"]["name"] == call.name):
        with suppress(Exception):  # A schema that is itself wrong cannot show the call to be right.
            schema = {"additionalProperties": False} | (function.get("parameters") or {})
            return Draft202012Validator(schema).is_valid(call.arguments)
    return False
