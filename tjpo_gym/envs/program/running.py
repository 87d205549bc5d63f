"""Runs the user's program, each episode in a thread of its own, against the process's one chat server."""

import asyncio
import inspect
import os
import secrets
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tjpo_gym.calling import interrupt
from tjpo_gym.chat.protocol import Refusal
from tjpo_gym.chat.server import LOOPBACK, ChatServer, Pending

_SECONDS_TO_END = 2.0  # For a program whose episode is over, before it is interrupted.
_SECONDS_FOR_A_THREAD = 0.2  # To end after its program, before it counts as leaked.
_MAX_WAITING = 256  # Requests of one episode.
_OPEN_FILES = 8192  # Each program takes about five, and a process may start with only 256.
_POOLS = ("concurrent.", "anyio.")  # Their threads are few, and serve many episodes.

# The threads that have come from each program's, and their children.
_OFFSPRING: WeakKeyDictionary[threading.Thread, list[threading.Thread]] = WeakKeyDictionary()
_START = threading.Thread.start


class Ended(NamedTuple):
    value: Any
    error: BaseException | None
    leaked: list[str]  # The names of the threads that it has left running.


class Host:
    """The server is open from the first episode until the last environment that uses it is closed."""

    def __init__(self) -> None:
        self.episodes: dict[str, Running] = {}  # By their keys.
        self._lock = threading.Lock()
        self._server: ChatServer | None = None
        self._users: set[int] = set()
        self._ending: dict[threading.Thread, float] = {}  # With the time at which each is interrupted.

    def url_for(self, user: object) -> str:
        with self._lock:
            self._users.add(id(user))
            if not self._server:
                _prepare_process()
                self._server = ChatServer(self.episodes.get)
            return self._server.url

    def see_out(self, thread: threading.Thread, seconds: float) -> None:
        """Give a thread so long to end. Those whose time is up are interrupted, again and again if they catch it."""
        with self._lock:
            self._ending[thread] = time.monotonic() + seconds
            self._ending = {one: deadline for one, deadline in self._ending.items() if one.is_alive()}
            for one, deadline in self._ending.items():
                if deadline <= time.monotonic():
                    interrupt(one)

    def leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(id(user))
            if self._users or not self._server:
                return
            for thread, deadline in self._ending.items():
                thread.join(max(deadline - time.monotonic(), 0))
                if thread.is_alive():
                    interrupt(thread)
                    thread.join(0.01)
            self._ending.clear()
            self._server.close()
            self._server = None


_HOSTS: dict[int, Host] = {}


def host() -> Host:
    """Return that of this process. A forked worker has its parent's server without the thread."""
    return _HOSTS.setdefault(os.getpid(), Host())


class Running:
    """One episode of a program. It is the server's backend for the episode's key, and answers to any model's name."""

    models = ("agent",)

    def __init__(self, program: Callable[..., Any], task: dict[str, Any], url: str) -> None:
        self.refusal = ""  # The cause of the latest.
        self._key = secrets.token_urlsafe(24)
        self._events = SimpleQueue[Pending | Ended]()
        self._open: list[Pending] = []
        self._cancel: Callable[[], object] = lambda: None
        host().episodes[self._key] = self
        call = partial(program, task, url, self._key)
        self._thread = threading.Thread(target=self._run, args=(call,), name="program", daemon=True)
        self._thread.start()

    def submit(self, pending: Pending) -> None:
        if pending.request.avoid_tools:
            raise Refusal("Only `tjpo serve` honours `avoid_tools`.", "avoid_tools", "unsupported_parameter")
        self._open = [one for one in self._open if not one.is_over]
        if len(self._open) >= _MAX_WAITING:
            raise Refusal(f"An episode can have {_MAX_WAITING} requests waiting.", status=429)
        self._open.append(pending)
        self._events.put(pending)
        if self._key not in host().episodes:  # It has ended while the request was read.
            self._refuse_all()

    def note(self, refusal: Refusal) -> None:
        self.refusal = str(refusal)

    def next_event(self, seconds: float) -> Pending | Ended | None:
        """Wait for the program's next request, or its end."""
        with suppress(Empty):
            return self._events.get(timeout=max(seconds, 0))
        return None

    def stop(self, *, at_once: bool = False) -> None:
        """End the key. A program that waits for the model then gets an error, by which it can end in good order."""
        host().episodes.pop(self._key, None)
        self._refuse_all()
        with suppress(RuntimeError):  # Its loop has closed.
            self._cancel()
        host().see_out(self._thread, 0 if at_once else _SECONDS_TO_END)

    def _refuse_all(self) -> None:
        for pending in self._open:
            pending.post(Refusal("The episode has ended.", code="invalid_api_key", status=401))

    def _run(self, call: Callable[[], Any]) -> None:
        offspring = _OFFSPRING[threading.current_thread()] = []
        value = error = None
        try:
            value = call()
            if inspect.isawaitable(value):  # On a loop of its own, so that one which blocks holds up no other.
                value = asyncio.run(self._awaited(value))
        except BaseException as raised:
            error = raised
        threads = [one for one in offspring if one.is_alive() and not _module_of(one).startswith(_POOLS)]
        deadline = time.monotonic() + _SECONDS_FOR_A_THREAD
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        offspring.clear()
        self._events.put(Ended(value, error, [thread.name for thread in threads if thread.is_alive()]))

    async def _awaited(self, awaitable: Awaitable[Any]) -> Any:
        task = asyncio.ensure_future(awaitable)
        self._cancel = partial(asyncio.get_running_loop().call_soon_threadsafe, task.cancel)
        return await task


def _module_of(thread: threading.Thread) -> str:
    return str(getattr(getattr(thread, "_target", None) or type(thread), "__module__", ""))


def _start_as_offspring(thread: threading.Thread) -> None:
    offspring = _OFFSPRING.get(threading.current_thread())
    if offspring is not None:
        offspring.append(thread)
        _OFFSPRING[thread] = offspring
    _START(thread)


@cache
def _prepare_process() -> None:
    # Nothing else tells which thread has started another.
    threading.Thread.start = _start_as_offspring  # type: ignore[method-assign, assignment]
    # A client would send its requests, and its key, to the user's proxy.
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if bypassed != "*" and any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, [bypassed, LOOPBACK]))
    with suppress(ImportError, ValueError):  # Windows has no such limit.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard), hard))
