"""Where in which task an environment is, for the report of an error."""

import reprlib
from typing import Any

from tjpo_gym.contract.conventions import task_of
from tjpo_gym.errors import InputError, WorkerError
from tjpo_gym.records import Info

_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


class StepContext:
    """As a context, it adds itself to any exception, whose type and traceback stay the user's own."""

    def __init__(self, reset_arguments: dict[str, Any], start: tuple[Any, Info] | None = None, step: int = 0) -> None:
        self._reset_arguments, self.start = reset_arguments, start
        self._step, self._action = step, None

    def advance(self, action: Any) -> None:
        self._step, self._action = self._step + 1, action

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, SystemExit):  # With the status 0, it would pass for the end of a run.
            raise WorkerError(f"the environment called exit({error.code!r}) {self}.") from error
        if type(error) is InputError:  # The command shows only its message.
            error.args = (f"{error} This happened {self}.",)
        elif isinstance(error, Exception):
            error.add_note(f"This happened {self}.")

    def __str__(self) -> str:
        reset = f"reset({', '.join(f'{name}={value!r}' for name, value in self._reset_arguments.items())})"
        if self.start is None:
            return f"at step 0 of the task that {reset} starts"
        task = f"task {_SHORT.repr(task_of(*self.start))}, which {reset} starts"
        action = "" if self._action is None else f", on the action {_SHORT.repr(self._action)}"
        return f"at step {self._step} of {task}{action}"
