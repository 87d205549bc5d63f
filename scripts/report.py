"""Compare runs and evaluations in one HTML file that works offline."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from tjpo_gym.errors import InputError


@dataclass(frozen=True)
class Options:
    """Folders that differ only in their seed are pooled."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Folders from `tjpo train` or `tjpo eval`."""
    out: Path = Path("report.html")
    """The file to write. An earlier report is replaced, but no other file."""


def main(arguments: Sequence[str]) -> None:
    options = tyro.cli(Options, prog="tjpo report", args=arguments)
    if not options.runs:
        raise InputError("name at least one folder, as in `tjpo report runs/first runs/second`.")
    from tjpo_gym.scripts.page.build import write_report  # Late, as --help should not wait for matplotlib.

    write_report(options.runs, options.out.resolve() if options.out.is_symlink() else options.out)
    print(f"Saved {options.out}")
