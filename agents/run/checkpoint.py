"""One checkpoint: a Hugging Face folder, the state of the training beside it, and a checksum of every file."""

import hashlib
import logging
import random
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tjpo_gym.agents.model.pretrained import as_os_error, save_pretrained
from tjpo_gym.agents.policy.base import LanguagePolicy
from tjpo_gym.agents.run.files import as_json, atomically, read_json, reading, remove, writing

Tensors = dict[str, torch.Tensor]

_STATE, _TENSORS, _SUMS = "training.json", "training.safetensors", "SHA256SUMS"
_NAME = re.compile(r"(warm-start|iteration)-(\d+)")


@dataclass
class Progress:
    """Our own random streams and the order of tasks follow from the seed and these counts."""

    warm_start_steps: int = 0
    iterations: int | None = None  # None until RL has begun.
    evaluations: dict[str, Any] = field(default_factory=dict)
    transcript_bytes: int = 0
    fingerprints: dict[str, str] = field(default_factory=dict)  # Of the tasks, and of each module of the code.

    @property
    def name(self) -> str:
        return (
            f"warm-start-{self.warm_start_steps:06}" if self.iterations is None else f"iteration-{self.iterations:06}"
        )


def write(folder: Path, policy: LanguagePolicy, progress: Progress, tensors: Mapping[str, torch.Tensor]) -> Path:
    # The user's environment, descriptor or estimator may draw from the global generators.
    generators = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state().numpy()}  # noqa: NPY002
    with atomically(path := folder / progress.name) as partial:
        save_pretrained(policy.model, policy.tokenizer, partial)
        with as_os_error():
            save_file(dict(tensors), partial / _TENSORS)
        (partial / _STATE).write_text(as_json(asdict(progress) | {"generators": generators}), encoding="utf-8")
        names = sorted(file.relative_to(partial).as_posix() for file in partial.rglob("*") if file.is_file())
        (partial / _SUMS).write_bytes("".join(f"{_sum(partial / name)}  {name}\n" for name in names).encode())
    return path


def read_progress(path: Path) -> Progress:
    with reading(path / _STATE):
        return Progress(**{key: value for key, value in read_json(path / _STATE).items() if key != "generators"})


def read_tensors(path: Path) -> Tensors:
    return load_file(path / _TENSORS)


def restore_generators(path: Path) -> None:
    stored = read_json(path / _STATE)["generators"]
    version, words, next_gaussian = stored["python"]
    random.setstate((version, tuple(words), next_gaussian))
    np.random.set_state(tuple(stored["numpy"]))  # noqa: NPY002
    torch.set_rng_state(torch.tensor(stored["torch"], dtype=torch.uint8))


def oldest_first(folder: Path) -> list[Path]:
    named = [(name, path) for path in folder.glob("*") if (name := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(named, key=lambda item: (item[0][1] == "iteration", int(item[0][2])))]


def newest_whole(folder: Path) -> Path | None:
    """A damaged one is set aside, so that it does not count among those that are kept."""
    for path in reversed(oldest_first(folder)):
        if (fault := _fault_in(path)) is None:
            return path
        with writing(aside := path.with_suffix(".damaged")):
            remove(aside)
            path.rename(aside)
        before = "the one before it" if oldest_first(folder) else "the start"
        logging.getLogger(__name__).warning(
            "Warning: checkpoint %s is damaged (%s). It is now %s, and the run goes on from %s.",
            *(path, fault, aside.name, before),
        )
    return None


def _fault_in(path: Path) -> str | None:
    with reading(path):
        lines = (path / _SUMS).read_bytes().decode(errors="replace") if (path / _SUMS).is_file() else ""
        sums = {name: digest for digest, name in re.findall(r"^(\w{64})  ([\w./-]+)$", lines, re.MULTILINE)}
        if len(sums) != lines.count("\n") or not {_STATE, _TENSORS} <= sums.keys():
            return f"{_SUMS} is not whole"
        for name, digest in sums.items():
            if not (path / name).is_file() or _sum(path / name) != digest:
                return f"{name} is not as it was written"
    return None


def _sum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
