"""The bookkeeping around the training loops: progress bars, timers, metrics, checkpoints and periodic evaluations."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

from torch.optim import Optimizer
from tqdm import tqdm

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.model.devices import memory_advice
from tjpo_gym.agents.model.reference import Reference
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.policy.base import LanguagePolicy
from tjpo_gym.agents.run import monitor, training_state
from tjpo_gym.agents.run.overlap import side_by_side
from tjpo_gym.agents.run.samplers import Samplers
from tjpo_gym.agents.run.signals import Signals
from tjpo_gym.cases import KnownCases, Template
from tjpo_gym.contract.conventions import is_hindered
from tjpo_gym.coverage import Coverage
from tjpo_gym.credits import Credit, stored_state
from tjpo_gym.errors import NotFiniteError
from tjpo_gym.metrics import left_out, mean_or_none
from tjpo_gym.records import Group, ScoredGroup
from tjpo_gym.store import logs
from tjpo_gym.store.checkpoints import read_progress
from tjpo_gym.store.lock import LockedFolder
from tjpo_gym.store.run_folder import secrets_of
from tjpo_gym.store.sharing import without_secrets

Evaluation = tuple[dict[str, Any], list[Group]]  # The metrics, and the episodes that gave them.

_SFT_STEPS_AN_ITERATION = 20


class Run:
    """A run in progress. As a context, it saves on an interruption or an error, unless an update was half done.

    Only the main process has the `locked` folder, and writes. `saved` is the checkpoint to go on from. With
    `can_be_down`, the run derives `cases` for its constraints and outages.
    """

    def __init__(
        self,
        policy: LanguagePolicy,
        credit: Credit | Coverage,
        config: TrainConfig,
        parallel: DataParallel,
        samplers: Samplers,
        evaluate: Callable[[], Evaluation],
        signals: Signals,
        folder: Path,
        locked: LockedFolder | None,
        saved: Path | None,
        can_be_down: Template | None = None,
    ) -> None:
        self._policy = policy
        self._config = config
        self._parallel = parallel
        self._evaluate = evaluate
        self._signals = signals
        self._folder = folder
        self._locked = locked
        self._saved = saved
        self.credit = credit
        self.sampler = samplers.sampler
        self.overlaps = config.overlap and samplers.has_engine
        self.side_by_side = partial(side_by_side, signals, parallel.device)
        self.progress = read_progress(saved)
        self.last_evaluation: Evaluation | None = None  # Of the present weights.
        self._reference: Reference | None = None
        self._seconds: dict[str, float] = defaultdict(float)
        self._unsaved = self._is_changing = False
        self._monitor = None
        self.cases = KnownCases(can_be_down, self.progress.cases) if can_be_down else None
        if self.progress.credit:
            credit.load_state_dict(deepcopy(self.progress.credit))
        if locked:
            logs.rewind(folder, self.progress.iterations or 0, self.progress.transcript_bytes, afresh=not saved)
            if saved:
                training_state.restore_generators(saved)
            self._monitor = monitor.Monitor(config, folder, self.progress.iterations or 0, policy.renderer.decode)

    @property
    def diversity_weight(self) -> float:
        """The weight of the credit."""
        return self.progress.tuned["weight"] if self.progress.tuned else self._config.diversity_weight

    @property
    def way_names(self) -> tuple[str | None, ...]:
        """The strategies that the tags name. The tiny model could not read those, and keeps its letters."""
        return self.credit.strategy_of_way if isinstance(self.credit, Coverage) and self._config.model else ()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            with self._signals.deferred():
                # Weights that give no finite output would only push out a checkpoint that is still of use.
                can_save = self._unsaved and not isinstance(error, NotFiniteError)
                if error and not self._is_changing:
                    can_save = self._parallel.stop(can_save=can_save)
                if can_save:
                    self._save()
        finally:
            if self._monitor:
                self._monitor.close()

    def sft_steps(self, optimizer: Optimizer) -> tqdm:
        """Restore the optimizer if the run is resumed, and return the steps of the warm start that are left."""
        self._optimizer = optimizer
        if self._saved:
            training_state.restore_state(self._saved, optimizer, None)
        if self._monitor:
            logs.rewind_warm_start(self._folder, self.progress.warm_start_steps)
        self._bar = self._progress_bar("warm start", self.progress.warm_start_steps, self._config.warm_start_steps)
        return self._bar

    def log_sft(self, **line: float) -> None:
        """Write an SFT step's line."""
        if self._monitor:
            self._monitor.record_sft({"step": self.progress.warm_start_steps} | line)
        self._bar.set_postfix(loss=f"{line['loss']:.3f}", refresh=False)

    def iterations(
        self, optimizer: Optimizer, reference: Reference | None, *, before_evaluation: Callable[[], None]
    ) -> Iterator[int]:
        """Restore the optimizer and the reference if the run is resumed, and yield the iterations that are left."""
        self._optimizer = optimizer
        self._reference = reference
        if self._saved and self.progress.iterations is not None:
            training_state.restore_state(self._saved, optimizer, reference)
        else:
            with self._changing():
                self.progress.iterations = 0
        start = self.progress.iterations or 0
        if start and self._parallel.broadcast(lambda: self._monitor and self._monitor.lacks_evaluation()):
            self._evaluate_if_due(start, before_evaluation)
        with self._progress_bar("RL", start, self._config.iterations) as self._bar:
            for iteration in self._bar:
                self._started = perf_counter()
                self._tokens_before = self._policy.packed.tokens_run
                self.last_evaluation = None
                self._seconds = defaultdict(float, rollout_seconds=0.0)  # Under overlap, the last one plays nothing.
                yield iteration
                self._evaluate_if_due(iteration + 1, before_evaluation)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a phase of the iteration, and say which flags to lower if it runs out of memory."""
        started = perf_counter()
        with memory_advice("sampling" if name == "rollout" else "updating"):
            yield
        self._seconds[f"{name}_seconds"] += perf_counter() - started

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Enclose all that one SFT step or RL iteration changes in the weights and the logs, and then count it."""
        with self._changing():
            yield
            if self.progress.iterations is None:
                self.progress.warm_start_steps += 1
            else:
                self.progress.iterations += 1
            if self._locked:
                self._locked.has_trained = True

    def end_iteration(
        self,
        played: Sequence[Group],
        scored: Sequence[ScoredGroup],
        updates: Sequence[Mapping[str, float]],
        **more: Any,
    ) -> None:
        """Write the iteration's line of metrics, and take the state that a checkpoint from now on holds."""
        config = self._config
        progress = self.progress
        line: dict[str, Any] = {"iteration": progress.iterations} | monitor.update_metrics(updates, config)
        line |= monitor.rollout_metrics(scored, config) | left_out(played, config.group_size) | more
        if config.dynamic_sampling:
            line["dropped_groups"] = fmean(not one.teaches for one in scored)
        if config.request_rate or config.outage_rate:
            episodes = [episode for group in played for episode in group.episodes]
            line["hindered_rate"] = fmean(map(is_hindered, episodes))
            line["hindered_success"] = mean_or_none(one.success for one in episodes if is_hindered(one))
        line |= self._seconds | {"seconds": perf_counter() - self._started}
        tokens_run = self._parallel.all_reduce({"run": self._policy.packed.tokens_run - self._tokens_before})["run"]
        line |= monitor.work_metrics(line, tokens_run, config)
        # A copy, since the next iteration changes the credit before its update, and may be interrupted there.
        progress.credit = self.credit.state_dict() if isinstance(self.credit, Coverage) else stored_state(self.credit)
        progress.way_names = list(self.way_names)
        progress.cases = self.cases.state_dict() if self.cases else {}
        if self._monitor:
            self._monitor.record(line, scored[0].group)
        self._bar.set_postfix({name: f"{line[name] or 0:.3f}" for name in ("success", "diversity")}, refresh=False)

    def _progress_bar(self, name: str, start: int, total: int) -> tqdm:
        hidden = None if self._locked else True  # tqdm takes None as "unless on a terminal".
        return tqdm(range(start, total), desc=name, initial=start, total=total, disable=hidden)

    def _evaluate_if_due(self, done: int, before_evaluation: Callable[[], None]) -> None:
        if self._config.eval_every and done % self._config.eval_every == 0:
            before_evaluation()
            started = perf_counter()
            self.last_evaluation = self._evaluate()
            if self._monitor:
                self._monitor.record_evaluation(done - 1, self.last_evaluation[0], perf_counter() - started)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._signals.deferred(), self._parallel.in_lockstep():
            self._unsaved = False
            self._is_changing = True
            yield
            self._unsaved = True
            if self._is_checkpoint_due():
                self._save()
            self._is_changing = False

    def _is_checkpoint_due(self) -> bool:
        config = self._config
        steps = self.progress.warm_start_steps
        iterations = self.progress.iterations
        if iterations is None:
            return steps % (config.checkpoint_every * _SFT_STEPS_AN_ITERATION) == 0 or steps == config.warm_start_steps
        periods = (config.checkpoint_every, config.eval_every)
        return iterations == config.iterations or any(every and iterations % every == 0 for every in periods)

    def _save(self) -> None:
        self._unsaved = False  # If it fails, it is not tried again on the way out.
        if self._locked:
            self.progress.transcript_bytes = logs.flush_logs(self._folder)
        if self._locked or self._parallel.is_sharded:
            # A credit may keep prompts, and an observation may quote a secret.
            kept = json.dumps({"credit": self.progress.credit, "cases": self.progress.cases})
            progress = replace(self.progress, **json.loads(without_secrets(kept, secrets_of(vars(self._config)))))
            state = progress, self._policy, self._optimizer, self._reference
            training_state.save(self._folder, *state, self._parallel, keep=self._config.keep_checkpoints)
