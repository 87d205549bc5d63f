"""The entry point of the `tjpo` command."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from traceback import format_exception

from tjpo_gym.errors import InputError, NotFiniteError, WorkerError, require_choice
from tjpo_gym.garbage import fewer_collections
from tjpo_gym.scripts import audit, check, compare, evaluate, export, play, report, serve, solve, train
from tjpo_gym.store.sharing import without_secrets
from tjpo_gym.text import printable

_SUBCOMMANDS = {
    "train": train,
    "eval": evaluate,
    "audit": audit,
    "compare": compare,
    "solve": solve,
    "serve": serve,
    "export": export,
    "report": report,
    "check": check,
    "play": play,
}
_USAGE_ERROR = 2
_SIGNALLED = 128


@fewer_collections()
def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    atexit.register(gc.freeze)  # Or the exit would spend a second on a last collection.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected on Windows, it holds few characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    # An environment's exception may quote its text.
    sys.excepthook = lambda *error: print(printable("".join(format_exception(*error))), end="", file=sys.stderr)
    try:
        if name in ("-h", "--help"):
            print("usage: tjpo COMMAND [--help]\n")
            for command, module in _SUBCOMMANDS.items():
                print(f"  {command:9}{module.__doc__}")
        else:
            require_choice("the command", name, _SUBCOMMANDS)
            return _SUBCOMMANDS[name].main(rest) or 0
    except (InputError, NotFiniteError, WorkerError) as error:
        print(printable(without_secrets(f"tjpo: {error}")), file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt as stop:
        print("tjpo: interrupted.", *getattr(stop, "__notes__", ()), file=sys.stderr)
        return _SIGNALLED + getattr(stop, "signal_number", signal.SIGINT)
    return 0
