"""Calls the user's functions, which may be asynchronous, and may never return."""

import asyncio
import ctypes
import gc
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FrameType
from typing import Any

from tjpo_gym.contract.imports import import_attribute
from tjpo_gym.errors import InputError

_SECONDS_BETWEEN_ALARMS = 0.5  # A function may catch the first one.
_SECONDS_FOR_A_LOOP_TO_ANSWER = 1.0
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class OutOfTime(BaseException):
    """Stops a call. It is no `Exception`, so that the function's own `except Exception` lets it through."""


def find_functions(setting: str, given: Any) -> list[Callable]:
    """Return the functions that a function, a list or `module:attribute,module:attribute` stands for."""
    found = [import_attribute(setting, name) for name in given.split(",")] if isinstance(given, str) else given
    if isinstance(found, list | tuple):
        return [function for one in found for function in find_functions(setting, one)]
    if not callable(found):
        raise InputError(f"{setting} must be a function or a list of functions; got {found!r:.100}.")
    return [found]


def name_of(function: Callable) -> str:
    return getattr(function.func if isinstance(function, partial) else function, "__name__", type(function).__name__)


def start(coroutine: Coroutine) -> Future:
    """Run a coroutine in the background."""
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


def attempt(function: Callable[[], Any], seconds: float) -> Future:
    """Call a function, and return a finished future with its result, what it raised, or `OutOfTime` after `seconds`.

    In the main thread the function runs in place, since an SQLite connection or a signal handler works only there.
    """
    deadline = time.monotonic() + seconds
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer"):
        outcome: Future = Future()
        with _passing_on_signals():
            _settle(outcome, partial(_with_alarm, function, seconds))
    else:
        outcome = _in_a_thread(function, seconds)
    if outcome.exception() is None and inspect.iscoroutine(outcome.result()):
        outcome = _on_the_loop(outcome.result(), deadline - time.monotonic())
    # An interrupted function may fail with an error of its own.
    return _out_of_time() if time.monotonic() >= deadline and outcome.exception() is not None else outcome


def interrupt(thread: threading.Thread) -> None:
    """End a loop of Python code, which would slow the run down for good. A thread that only waits is left behind."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(OutOfTime))


def _in_a_thread(function: Callable[[], Any], seconds: float) -> Future:
    outcome: Future = Future()
    thread = threading.Thread(target=_settle, args=(outcome, function), daemon=True)
    thread.start()
    if wait([outcome], seconds).done:
        return outcome
    interrupt(thread)
    return _out_of_time()


def _on_the_loop(coroutine: Coroutine, seconds: float) -> Future:
    outcome: Future = Future()

    async def settle() -> None:
        try:
            outcome.set_result(await coroutine)
        except BaseException as error:
            outcome.set_exception(error)

    task = start(settle())
    if wait([outcome], seconds).done:
        return outcome
    task.cancel()
    if not wait([start(asyncio.sleep(0))], _SECONDS_FOR_A_LOOP_TO_ANSWER).done:
        _event_loop.cache_clear()  # The coroutine blocks its loop, so later ones get a new loop.
    return _out_of_time()


def _out_of_time() -> Future:
    outcome: Future = Future()
    outcome.set_exception(OutOfTime())
    return outcome


def _settle(outcome: Future, function: Callable[[], Any]) -> None:
    try:
        outcome.set_result(function())
    except BaseException as error:
        outcome.set_exception(error)


def _with_alarm(function: Callable[[], Any], seconds: float) -> Any:
    is_running = True
    alarms = 0
    own_frame, earlier_trace = sys._getframe(), sys.gettrace()

    def ring(number: int, frame: FrameType | None) -> None:
        nonlocal alarms
        if not is_running:
            return
        alarms += 1
        if alarms > 2:  # A bare `except:` in a loop catches each alarm, so it is raised again in that handler.
            sys.settrace(lambda *event: None)
            while frame and frame is not own_frame:
                frame.f_trace = raise_at_next_line
                frame = frame.f_back
        raise OutOfTime

    def raise_at_next_line(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            raise OutOfTime
        return raise_at_next_line

    watchdog = threading.Timer(seconds, _interrupt_queries)
    earlier_handler = signal.signal(signal.SIGALRM, ring)
    earlier_timer = signal.setitimer(signal.ITIMER_REAL, seconds, _SECONDS_BETWEEN_ALARMS)
    try:
        watchdog.start()
        return function()
    finally:
        is_running = False
        sys.settrace(earlier_trace)
        watchdog.cancel()
        signal.setitimer(signal.ITIMER_REAL, *earlier_timer)
        signal.signal(signal.SIGALRM, earlier_handler)


def _interrupt_queries() -> None:
    """Stop SQLite, which heeds no signal, and to which a model can easily give a query that never ends."""
    if sqlite := sys.modules.get("sqlite3"):
        for connection in (one for one in gc.get_objects() if issubclass(type(one), sqlite.Connection)):
            with suppress(sqlite.ProgrammingError):  # It is closed.
                connection.interrupt()


@contextmanager
def _passing_on_signals() -> Iterator[None]:
    """Raise again what Ctrl-C or SIGTERM raised in the block. A function may raise the same types itself."""
    raised: list[BaseException] = []
    handlers = {number: handler for number in _STOP_SIGNALS if callable(handler := signal.getsignal(number))}

    def handle(number: Any, frame: Any) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            raised.append(error)
            raise

    for number in handlers:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if raised:
        raise raised[0]


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Start the one loop for all calls, since a client that they share belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            # A coroutine's exit() leaves the loop, and is its result too.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


if hasattr(os, "register_at_fork"):  # A forked worker has the loop without its thread.
    os.register_at_fork(after_in_child=_event_loop.cache_clear)
