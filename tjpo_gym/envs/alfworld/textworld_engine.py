"""The stock engine of the alfworld package, which is the reference."""

import importlib.util
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tjpo_gym.envs.alfworld.games import GameFile, View, damaged, read_game
from tjpo_gym.envs.alfworld.household import CHANGING
from tjpo_gym.envs.alfworld.pddl import Fact
from tjpo_gym.errors import InputError

# Each new engine maps a 33 MB copy of the planner for good, so finished ones wait here for their next user.
_IDLE: list[Any] = []
_LOCK = threading.Lock()  # All engines share one parser and the planner's options.


class TextWorldEngine:
    def __init__(self) -> None:
        if importlib.util.find_spec("alfworld") is None:
            raise InputError('engine="textworld" needs the alfworld extra; run `pip install ".[alfworld]"` in a clone.')
        self._stock: Any = None
        self._loaded: GameFile | None = None

    def start(self, file: GameFile) -> View:
        with _contained():
            if self._stock is None:
                self._stock = _IDLE.pop() if _IDLE else _new_stock_engine()
                self._give_back = weakref.finalize(self, _IDLE.append, self._stock)
            state = self._reset(file)
        self._start = _changing_facts(state)
        return self._view(state)

    def step(self, command: str) -> View:
        with _contained():
            state, _, _ = self._stock.step(command)
        return self._view(state)

    def close(self) -> None:
        if self._stock is not None:
            self._give_back()
        self._stock = self._loaded = None

    def _reset(self, file: GameFile) -> Any:
        game = None if file == self._loaded else read_game(file.path)
        self._loaded = None
        try:
            if game:
                self._stock.load(game)
            state = self._stock.reset()
        except (Exception, SystemExit) as error:  # The planner exits on some faults.
            raise damaged(file.path, f"TextWorld cannot start it ({type(error).__name__}: {error})") from error
        self._loaded = file
        return state

    def _view(self, state: Any) -> View:
        changes = _changing_facts(state) ^ self._start
        return View(state.feedback, tuple(state["admissible_commands"]), bool(state["won"]), changes)


@contextmanager
def _contained() -> Iterator[None]:
    with _LOCK:
        arguments = sys.argv  # The planner replaces it.
        try:
            yield
        finally:
            sys.argv = arguments


def _new_stock_engine() -> Any:
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs import PddlEnv

    return AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True)))


def _changing_facts(state: Any) -> set[Fact]:
    entities = state["_entity_infos"]
    return {
        (fact.name, *(entities[argument.name].name.strip() for argument in fact.arguments))
        for fact in state["_facts"]
        if fact.name in CHANGING
    }
