"""When a run saves a checkpoint, and how it goes on from one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.policy.base import LanguagePolicy
from tjpo_gym.agents.run import checkpoint, logs
from tjpo_gym.agents.run.checkpoint import Progress, Tensors
from tjpo_gym.agents.run.files import PARTIAL, remove, writing
from tjpo_gym.agents.run.run_folder import CHECKPOINTS, METRICS
from tjpo_gym.agents.run.signals import Signals
from tjpo_gym.errors import NotFiniteError

_WARM_START_STEPS_AN_ITERATION = 20


class Stateful(Protocol):
    def state(self) -> Tensors: ...

    def restore(self, state: Tensors) -> None: ...


class Checkpoints:
    """As a context, it saves on the way out of an interruption or an error, unless an update was half done."""

    def __init__(
        self,
        run: Path,
        policy: LanguagePolicy,
        config: TrainConfig,
        signals: Signals,
        saved: Path | None,
        is_main_process: bool,
    ) -> None:
        self._run, self._policy, self._config, self._signals = run, policy, config, signals
        self._saved, self._is_main_process = saved, is_main_process
        self.progress = checkpoint.read_progress(saved) if saved else Progress()
        self._unsaved = False
        self.on_update: Callable[[], None] = lambda: None
        if is_main_process:
            if not saved and (run / METRICS).exists() and (run / METRICS).stat().st_size:  # All are damaged.
                with writing(run / METRICS) as path:
                    path.replace(path.with_suffix(".earlier"))
            logs.rewind(run, self.progress.iterations or 0, self.progress.transcript_bytes)
            with writing(run / CHECKPOINTS) as folder:
                folder.mkdir(exist_ok=True)
            if saved:
                checkpoint.restore_generators(saved)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Weights that give no finite output would only push out a checkpoint that is still of use.
        if self._unsaved and not isinstance(error, NotFiniteError):
            with self._signals.deferred():
                self._save()

    def follow_warm_start(self, optimizer: Stateful) -> None:
        self._learner = optimizer
        if self._saved:
            optimizer.restore(checkpoint.read_tensors(self._saved))

    def follow_rl(self, learner: Stateful) -> None:
        if self._saved and self.progress.iterations is not None:
            self._learner = learner
            learner.restore(checkpoint.read_tensors(self._saved))
        else:
            with self._changing():
                self._learner, self.progress.iterations = learner, 0

    @contextmanager
    def warm_start_step(self) -> Iterator[None]:
        with self._changing():
            yield
            self.progress.warm_start_steps += 1
            self.on_update()

    @contextmanager
    def iteration(self, number: int) -> Iterator[None]:
        """Around all that changes the weights or the logs."""
        with self._changing():
            yield
            self.progress.iterations = number + 1
            self.on_update()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._signals.deferred():
            self._unsaved = False
            yield
            self._unsaved = True
            if self._is_due():
                self._save()

    def _is_due(self) -> bool:
        progress, config = self.progress, self._config
        if progress.iterations is None:
            every = config.checkpoint_every * _WARM_START_STEPS_AN_ITERATION
            return progress.warm_start_steps % every == 0 or progress.warm_start_steps == config.warm_start_steps
        evaluates_next = config.eval_every > 0 and progress.iterations % config.eval_every == 0
        return (
            progress.iterations % config.checkpoint_every == 0
            or progress.iterations == config.iterations
            or evaluates_next
        )

    def _save(self) -> None:
        self._unsaved = False  # If it fails, it is not tried again on the way out.
        if self._is_main_process:
            with writing(self._run / CHECKPOINTS) as folder:
                for left_by_a_kill in folder.glob(f".*{PARTIAL}"):
                    remove(left_by_a_kill)
                self.progress.transcript_bytes = logs.settle(self._run)
                checkpoint.write(folder, self._policy, self.progress, self._learner.state())
                for old in checkpoint.oldest_first(folder)[: -self._config.keep_checkpoints]:
                    remove(old)
