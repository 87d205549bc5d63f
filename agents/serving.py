"""Answers chat requests with a trained agent, by the prompt, the sampler and the parser of its training."""

import hmac
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from tjpo_gym.agents.agent import MAX_REDRAWS, Agent
from tjpo_gym.agents.model.devices import is_out_of_memory
from tjpo_gym.agents.policy.free_text import FreeTextPolicy
from tjpo_gym.agents.sampling.engine import seed_of
from tjpo_gym.agents.sampling.local_engine import Job
from tjpo_gym.cases import request_to_avoid
from tjpo_gym.chat.history import prompt_of_request
from tjpo_gym.chat.protocol import ChatRequest, Piece, Refusal, answer_to
from tjpo_gym.chat.server import Pending, no_such_model
from tjpo_gym.contract.conventions import DATASET_ENV
from tjpo_gym.errors import InputError, NotFiniteError, warn
from tjpo_gym.hashing import derive_seed
from tjpo_gym.text import printable
from tjpo_gym.wrappers.ways import with_tag

MODEL = "agent"
MAX_WAITING = 1024  # Replies.
_MAX_REPLY_TOKENS = 2**15  # For a model that does not tell its context.
_MIN_TEMPERATURE = 1e-3  # A lower one could overflow a logit, and is greedy in effect.
# The start of a reply that is sure to stay content: any of these marks may open a thought or a call.
_PLAIN = re.compile(r"(?!\s)[^<\ufffd]*")
_PLAIN_BESIDE_TOOLS = re.compile(r"(?!\s)[^<{\[\ufffd]*")


@dataclass
class _Choice:
    pending: Pending
    number: int
    redraws: int = 0
    streamed: str = ""


class Service:
    """The backend of a `ChatServer`. With a `key`, it answers only to that."""

    def __init__(self, agent: Agent, key: str = "") -> None:
        if not isinstance(agent.policy, FreeTextPolicy):
            raise InputError(
                "this agent chooses among an environment's admissible actions, which a chat request does not list; "
                "play it by `tjpo solve`, or train with --replies free."
            )
        self._policy = agent.policy
        self._config = config = agent.config
        self._key = key
        self._format = agent.policy.renderer.reply_format
        self._engine = agent.policy.local_engine()
        self._arrived = SimpleQueue[Pending | None]()
        self._choices: dict[Job, _Choice] = {}
        self.models = [MODEL, *(f"{MODEL}/way-{way}" for way in range(config.ways))]

    def backend_of(self, key: str) -> "Service | None":
        return self if not self._key or hmac.compare_digest(key.encode(), self._key.encode()) else None

    def submit(self, pending: Pending) -> None:
        if pending.request.model not in self.models:
            raise no_such_model(self.models)
        if self._arrived.qsize() + len(self._choices) >= MAX_WAITING:
            raise Refusal(f"The server has {MAX_WAITING} replies to write; try again later.", status=429)
        self._arrived.put(pending)

    def note(self, refusal: Refusal) -> None:
        """Only its client needs to know."""

    def stop(self) -> None:
        """Make `run` return. Any thread may call it."""
        self._arrived.put(None)

    def run(self) -> None:
        """Answer requests until `stop`. One that arrives joins the batch after the present pass."""
        while True:
            while not (self._arrived.empty() and self._choices):
                pending = self._arrived.get()
                if pending is None:
                    return
                self._guarded(partial(self._begin, pending), [pending])
            for job in [job for job, choice in self._choices.items() if choice.pending.is_over]:
                self._drop(job)
            if self._choices:
                self._guarded(self._advance, [choice.pending for choice in self._choices.values()])

    def _guarded(self, work: Callable[[], None], affected: list[Pending]) -> None:
        """No request may end the server."""
        try:
            return work()
        except Refusal as error:
            refusal = error
        except InputError as error:
            refusal = Refusal(str(error), "messages")
        except Exception as error:
            warn(printable(f"a request failed with {error!r:.300}"))
            is_known = isinstance(error, NotFiniteError) or is_out_of_memory(error)
            refusal = Refusal(f"The model could not answer{f': {error}' if is_known else '.'}", status=500)
        for job in [job for job, choice in self._choices.items() if choice.pending in affected]:
            self._drop(job)
        for pending in affected:
            pending.post(refusal)

    def _drop(self, job: Job) -> None:
        self._engine.cancel(job)
        del self._choices[job]

    def _begin(self, pending: Pending) -> None:
        request = pending.request
        decoding = self._policy.decoding._replace(**request.decoding)
        if decoding.temperature < _MIN_TEMPERATURE:
            decoding = decoding._replace(temperature=0.0)
        rules = request.rules._replace(max_tokens=min(request.rules.max_tokens or 0, _MAX_REPLY_TOKENS))
        prompt = self._prompt_of(request)
        for number in range(request.choices):
            rng = np.random.default_rng(None if request.seed is None else derive_seed(request.seed, number))
            made = self._policy.request_for(prompt, rules, seed_of(rng))
            self._choices[self._engine.submit(made._replace(decoding=decoding))] = _Choice(pending, number)

    def _prompt_of(self, request: ChatRequest) -> str:
        config = self._config
        way = self.models.index(request.model) - 1
        if config.ways and way < 0:
            # The way must not change within a conversation, so its opening decides.
            opening = next((message.content for message in request.messages if message.role == "user"), "")
            way = derive_seed(request.seed, opening) % config.ways

        def tagged(prompt: str) -> str:
            return with_tag(prompt, way, config.way_names) if config.ways else prompt

        def fits(prompt: str) -> bool:
            return self._policy.renderer.fits(tagged(prompt))

        remark = " ".join(map(request_to_avoid, request.avoid_tools))
        if request.tools and config.reply_format != "tool-calls":
            raise Refusal("This agent was trained without tools.", "tools", "unsupported_parameter")
        prompt: str
        if config.context == "messages":
            options: dict[str, Any] = {"system_prompt": config.system_prompt, "remark": remark}
            is_dataset = config.env == DATASET_ENV and not config.has_program  # Its prompts may hold earlier turns.
            prompt, lost = prompt_of_request(request.messages, request.tools, fits, task_is_last=is_dataset, **options)
        else:
            own = [one for one in request.messages if (one.role, one.content) != ("system", config.system_prompt)]
            if [message.role for message in own] != ["user"] or request.tools:
                raise Refusal("This agent was trained on one prompt a step; send it as one user message.", "messages")
            prompt, lost = own[0].content, "" if fits(own[0].content) else "observation"
        if lost == "observation":
            raise Refusal(
                "The prompt is too long, even without its older turns. The flag --max-prompt-tokens sets the limit.",
                "messages",
                "context_length_exceeded",
            )
        return tagged(prompt)

    def _advance(self) -> None:
        for job in self._engine.advance():
            choice = self._choices[job]
            request = choice.pending.request
            if job.is_done:
                self._finish(self._choices.pop(job), job)
            elif request.streams and not request.avoid_tools and not job.request.open_thought:
                self._stream(choice, self._policy.text_of(job.request, job.tokens))

    def _stream(self, choice: _Choice, text: str) -> None:
        request = choice.pending.request
        text = text[: max(len(text) - max(map(len, request.rules.stop), default=0), 0)]  # A stop may have begun.
        plain = (_PLAIN_BESIDE_TOOLS if request.tools else _PLAIN).match(text)
        sure = plain[0].rstrip() if plain else ""
        if len(sure) > len(choice.streamed):
            choice.pending.post(Piece(choice.number, sure.removeprefix(choice.streamed)))
            choice.streamed = sure

    def _finish(self, choice: _Choice, job: Job) -> None:
        request = choice.pending.request
        answer = answer_to(
            request, choice.number, self._format.parse(self._policy.text_of(job.request, job.tokens), request.tools)
        )
        if not any(call.name in request.avoid_tools for call in answer.message.tool_calls):
            choice.pending.post(answer)
        elif choice.redraws < MAX_REDRAWS:
            choice.redraws += 1
            decoding = job.request.decoding._replace(temperature=max(job.request.decoding.temperature, 1.0), top_p=1.0)
            seed = seed_of(np.random.default_rng(derive_seed(job.request.seed)))
            self._choices[self._engine.submit(job.request._replace(seed=seed, decoding=decoding))] = choice
        else:
            text = f"Each of {MAX_REDRAWS + 1} replies called a tool that was to be avoided."
            choice.pending.post(Refusal(text, "avoid_tools", status=422))
