"""Plays the next iteration's groups during an update, while an engine samples from the weights before it."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from tjpo_gym.agents.run.signals import Signals

Updated = TypeVar("Updated")
Played = TypeVar("Played")


def side_by_side(
    signals: Signals, device: torch.device, update: Callable[[], Updated], play: Callable[[], Played] | None
) -> tuple[Updated, Future[Played] | None]:
    """Run both. An error in `play` waits in its future, and a signal ends it, so that the update is saved first.

    It is the update that gets a thread, since environments and reward functions may use signals for their time-outs.
    """
    if not play:
        return update(), None
    updated: Future[Updated] = Future()
    played: Future[Played] = Future()

    def update_on_its_device() -> None:
        index = None if device.type == "cpu" else device.index
        try:
            with torch.accelerator.device_index(index):  # Each thread has its own.
                updated.set_result(update())
        except BaseException as error:
            updated.set_exception(error)

    thread = Thread(target=update_on_its_device, daemon=True)
    thread.start()
    try:
        with signals.expendable():
            played.set_result(play())
    except BaseException as error:
        played.set_exception(error)
    try:
        return updated.result(), played
    except KeyboardInterrupt:  # A second one. The update is made to end as it enters its next layer.
        with register_module_forward_pre_hook(_interrupt):
            thread.join()
        raise


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt
