"""Where in which task an environment is, for the report of an error."""

import reprlib
from typing import Any

from tjpo_gym.conventions import task_of
from tjpo_gym.records import Info

_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


class Place:
    """As a context, it adds itself to any exception, whose type and traceback stay the user's own."""

    def __init__(self, reset_arguments: dict[str, Any]) -> None:
        self._reset_arguments = reset_arguments
        self.start: tuple[Any, Info] | None = None
        self._step, self._action = 0, None

    def advance(self, action: Any) -> None:
        self._step, self._action = self._step + 1, action

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            error.add_note(f"This happened {self}.")

    def __str__(self) -> str:
        reset = f"reset({', '.join(f'{name}={value!r}' for name, value in self._reset_arguments.items())})"
        if self.start is None:
            return f"at step 0 of the task that {reset} starts"
        task = f"task {_SHORT.repr(task_of(*self.start))}, which {reset} starts"
        return f"at step {self._step} of {task}, on the action {_SHORT.repr(self._action)}"
