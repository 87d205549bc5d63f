"""Ctrl-C, SIGTERM and a closed terminal stop a run at once, except in the middle of an update."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


class Signals:
    """A context that turns those signals into the exception `Interrupted`."""

    def __init__(self) -> None:
        self._deferring = False
        self._is_expendable = False
        self._pending = 0

    def __enter__(self) -> "Signals":
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under nohup.
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        self._earlier = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold a signal until the block ends. Only a second Ctrl-C is not held, since launchers repeat SIGTERM."""
        if self._deferring:
            yield
            return
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
            pending = self._pending
            self._pending = 0
        if pending:
            raise Interrupted(pending)

    @contextmanager
    def expendable(self) -> Iterator[None]:
        """Within `deferred`, let a signal end this block at once. It is still held for the outer one."""
        if self._pending:
            raise Interrupted(self._pending)
        self._is_expendable = True
        try:
            yield
        finally:
            self._is_expendable = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._deferring or self._pending == number == signal.SIGINT:
            raise Interrupted(number)
        self._pending = number
        if self._is_expendable:
            self._is_expendable = False  # A repeated SIGTERM must not cut the environments' closing short.
            raise Interrupted(number)
