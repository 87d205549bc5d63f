"""Play a few random episodes of an environment, and say what would go wrong in training."""

import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import tyro

from tjpo_gym.contract.registry import make_by_id
from tjpo_gym.errors import InputError
from tjpo_gym.scripts.arguments import REGISTRY, EnvOptions, normalized
from tjpo_gym.text import printable


@dataclass(frozen=True)
class Options(EnvOptions):
    """Each failure comes with its fix, and makes the exit status 1."""


def main(arguments: Sequence[str]) -> int:
    options = tyro.cli(Options, prog="tjpo check", args=normalized(arguments, Options), registry=REGISTRY)
    from tjpo_gym.probing.checker import check  # Late, as --help should not wait for SciPy.

    failures = 0
    try:
        for level, text, fix in check(partial(make_by_id, options.env, options.env_kwargs), options.descriptor):
            print(printable(f"{level:5} {text}" + (f"\n      Fix: {fix}." if fix else "")), flush=True)
            failures += level == "FAIL"
    except InputError:
        raise
    except Exception as error:
        print(printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        print(f"FAIL  {error!r} was raised\n      Fix: mend your last line in the traceback, or what that step gives.")
        failures += 1
    print(f"\n{options.env} " + (f"failed {failures} of the checks." if failures else "passed."))
    return int(failures > 0)
