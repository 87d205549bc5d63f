"""The files to which a run adds as it goes: metrics.jsonl and transcripts.txt."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from textwrap import indent
from typing import Any

from tjpo_gym.agents.files import flush, reading, writing
from tjpo_gym.agents.run_folder import METRICS, TRANSCRIPTS
from tjpo_gym.records import Episode, decision_points


def append_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    _append(folder / METRICS, json.dumps(metrics))


def append_transcript(folder: Path, title: str, episode: Episode) -> None:
    lines = [f"===== {title}, task {episode.task_id}: {'success' if episode.success else 'failure'} ====="]
    for number, ((prompt, _), step) in enumerate(zip(decision_points(episode), episode.steps, strict=True), start=1):
        outcome = f"reward {step.reward:g}" + ("" if step.valid else ", invalid")
        # Indented, so that no prompt or reply can pass for a heading.
        lines += [
            f"Prompt {number}",
            indent(prompt, "    "),
            f"Reply {number} ({outcome})",
            indent(step.action, "    "),
        ]
    _append(folder / TRANSCRIPTS, *lines, "")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Without a last line that the run is still writing, or was killed in."""
    with reading(folder / METRICS) as path:
        data = path.read_bytes() if path.exists() else b""
        whole = data.splitlines()[: None if data.endswith((b"\n", b"\r", b"}")) else -1]
        lines = [json.loads(line) for line in whole if line.strip()]
        for name, value in (item for line in lines for item in line.items()):
            if not isinstance(value, int | float | None):
                raise TypeError(f"{name} is {value!r}, which is no number")
        return lines


def settle(folder: Path) -> int:
    """Put both files on the disk, before a checkpoint that counts on them. Returns the size of the transcripts."""
    for path in (folder / METRICS, folder / TRANSCRIPTS):
        if path.exists():
            with writing(path):
                flush(path)
    return (folder / TRANSCRIPTS).stat().st_size if (folder / TRANSCRIPTS).exists() else 0


def rewind(folder: Path, iterations: int, transcript_bytes: int) -> None:
    """Cut off what was written after a checkpoint, since those iterations are run again."""
    with writing(folder / METRICS) as path, path.open("a+b") as file:
        file.seek(0)
        file.truncate(sum(len(file.readline()) for _ in range(iterations)))
    with writing(folder / TRANSCRIPTS) as path:
        if path.exists() and path.stat().st_size > transcript_bytes:
            os.truncate(path, transcript_bytes)


def _append(path: Path, *lines: str) -> None:
    with writing(path), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        print(*lines, sep="\n", file=file)
