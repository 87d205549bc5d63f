"""The files to which a run adds as it goes: metrics.jsonl and transcripts.txt."""

import json
import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from textwrap import indent
from typing import Any

from tjpo_gym.agents.run.files import atomically, flush, reading, writing
from tjpo_gym.agents.run.run_folder import METRICS, TRANSCRIPTS
from tjpo_gym.records import Episode, decision_points
from tjpo_gym.text import printable


def append_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    _append(folder / METRICS, json.dumps(metrics))


def amend_metrics(folder: Path, iteration: int, more: Mapping[str, Any]) -> None:
    _write_metrics(
        folder, [line | dict(more) if line["iteration"] == iteration else line for line in read_metrics(folder)]
    )


def append_transcript(folder: Path, title: str, episode: Episode) -> None:
    task = " ".join(episode.task_id.splitlines())
    lines = [f"===== {title}, task {task}: {'success' if episode.success else 'failure'} ====="]
    for number, ((prompt, _), step) in enumerate(zip(decision_points(episode), episode.steps, strict=True), start=1):
        outcome = f"reward {step.reward:g}" + ("" if step.valid else ", invalid")
        # Indented, so that no prompt or reply can pass for a heading.
        lines += [
            f"Prompt {number}",
            indent(prompt, "    "),
            f"Reply {number} ({outcome})",
            indent(step.action, "    "),
        ]
    _append(folder / TRANSCRIPTS, *map(printable, lines), "")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Without a last line that the run is still writing, or was killed in."""
    with reading(folder / METRICS) as path:
        data = path.read_bytes() if path.exists() else b""
        whole = data.splitlines()[: None if data.endswith((b"\n", b"\r", b"}")) else -1]
        return [_parsed(line) for line in whole if line.strip()]


def settle(folder: Path) -> int:
    """Put both files on the disk, before a checkpoint that counts on them. Returns the size of the transcripts."""
    for path in (folder / METRICS, folder / TRANSCRIPTS):
        if path.exists():
            with writing(path):
                flush(path)
    return (folder / TRANSCRIPTS).stat().st_size if (folder / TRANSCRIPTS).exists() else 0


def rewind(folder: Path, iterations: int, transcript_bytes: int) -> None:
    """Cut off what was written after a checkpoint, since those iterations are run again."""
    with reading(folder / METRICS) as path:
        lines = path.read_bytes().splitlines() if path.exists() else []
    sound = {}
    for text in lines:
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            line = _parsed(text)
            sound[line["iteration"]] = line
    kept = [sound[iteration] for iteration in range(iterations) if iteration in sound]
    if len(kept) < iterations:
        with writing(path.with_suffix(".damaged")) as copy:
            if lines and not copy.exists():
                shutil.copy(path, copy)
        logging.getLogger(__name__).warning(
            "Warning: %s has no sound line for %d of the %d iterations so far. The run goes on without them.%s",
            *(path, iterations - len(kept), iterations, f" The file as it was is {copy.name}." * copy.exists()),
        )
    _write_metrics(folder, kept)
    with writing(folder / TRANSCRIPTS) as path:
        if path.exists() and path.stat().st_size > transcript_bytes:
            os.truncate(path, transcript_bytes)


def _parsed(text: bytes) -> dict[str, Any]:
    line = json.loads(text)
    for name, value in line.items():
        if not isinstance(value, int | float | None):
            raise TypeError(f"{name} is {value!r}, which is no number")
    return line


def _write_metrics(folder: Path, lines: list[dict[str, Any]]) -> None:
    with atomically(folder / METRICS) as partial:
        partial.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


def _append(path: Path, *lines: str) -> None:
    with writing(path), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        print(*lines, sep="\n", file=file)
