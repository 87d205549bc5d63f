"""Calls the user's reward functions and tools, which may be asynchronous."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from tjpo_gym.contract.descriptor_names import import_attribute
from tjpo_gym.errors import InputError


def find_functions(setting: str, given: Any) -> list[Callable]:
    """Return the functions that `module:attribute`, a function or a list of either stands for."""
    found = import_attribute(setting, given) if isinstance(given, str) else given
    if isinstance(found, list | tuple):
        return [function for one in found for function in find_functions(setting, one)]
    if not callable(found):
        raise InputError(f"{setting} must be a function or a list of functions; got {found!r:.100}.")
    return [found]


class Reward:
    """A reward function as TRL calls it, by keyword, for a batch of one completion."""

    def __init__(self, function: Callable) -> None:
        self._function, self.name = function, _name_of(function)
        self._parameters = inspect.signature(function).parameters
        named = [one for one in self._parameters.values() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        self.required = [one.name for one in named if one.default is one.empty]
        self._takes_all = any(one.kind is one.VAR_KEYWORD for one in self._parameters.values())

    def __call__(self, columns: Mapping[str, Any], *, may_abstain: bool) -> float:
        arguments = {name: value for name, value in columns.items() if self._takes_all or name in self._parameters}
        given = _awaited(self._function(**arguments))
        match given.tolist() if hasattr(given, "tolist") else given:
            case [Real() | np.bool_() as value] if math.isfinite(value):
                return float(value)
            case [None] if may_abstain:  # In TRL, that says that this function does not apply.
                return 0.0
        raise InputError(
            f"the reward function {self.name} must give a list with a finite number for each completion; "
            f"for one completion it gave {given!r}."
        )


class Tool:
    """A typed function with its JSON schema. A call's arguments are checked against the annotations."""

    def __init__(self, function: Callable) -> None:
        self.name, plain = _name_of(function), _as_plain_function(function)
        if not self.name.isidentifier():
            raise InputError(f"a tool needs a name for the model to call, so write it with def; got {self.name}.")
        try:
            self._adapter = TypeAdapter[Any](plain)
            self.schema = self._schema_of(plain)
        except PydanticUserError as error:
            raise InputError(f"the tool {self.name} has arguments that JSON cannot hold: {error.message}") from error

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        try:
            return _awaited(self._adapter.validate_python(arguments))
        except ValidationError as error:  # Its own text has links, which would take up much of the model's prompt.
            faults = (": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
            raise TypeError("; ".join(faults)) from error

    def _schema_of(self, function: Callable) -> dict[str, Any]:
        """Describe it as transformers does, or by its annotations alone if its docstring leaves an argument out."""
        from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

        with suppress(DocstringParsingException, TypeHintParsingException):
            return get_json_schema(function)
        parameters = self._adapter.json_schema()
        parameters.pop("additionalProperties", None)
        for one in parameters.get("properties", {}).values():
            one.pop("title", None)
        described = {"name": self.name, "description": inspect.getdoc(function) or "", "parameters": parameters}
        return {"type": "function", "function": described}


def _name_of(function: Callable) -> str:
    return getattr(function.func if isinstance(function, partial) else function, "__name__", type(function).__name__)


def _as_plain_function(tool: Callable) -> Any:
    """Wrap a partial, a cached function or a callable object, which neither transformers nor pydantic describes."""
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        return tool
    inner, bound = (tool.func, tool.keywords) if isinstance(tool, partial) else (tool, {})
    free = [one for one in inspect.signature(tool, eval_str=True).parameters.values() if one.name not in bound]

    def function(*arguments: Any, **options: Any) -> Any:
        return tool(*arguments, **options)

    function.__name__, function.__doc__ = _name_of(tool), inner.__doc__
    function.__annotations__ = {one.name: one.annotation for one in free if one.annotation is not one.empty}
    vars(function)["__signature__"] = inspect.Signature(free)
    return function


def _awaited(value: Any) -> Any:
    return asyncio.run_coroutine_threadsafe(value, _event_loop()).result() if inspect.iscoroutine(value) else value


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Start the one loop for all calls, since a client that they share belongs to the loop that first used it."""
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    return loop
