"""The stages of a run, in order: load the model, warm start, RL, and the evaluations between them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tjpo_gym.agents import warm_start
from tjpo_gym.agents.agent import load_model, make_policy
from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.demonstrations import Example, gather_examples
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.evaluation import conditions, evaluate
from tjpo_gym.agents.model.devices import choose_device, memory_advice
from tjpo_gym.agents.model.pretrained import save_pretrained
from tjpo_gym.agents.model.tiny import build_tiny
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.policy.base import LanguagePolicy
from tjpo_gym.agents.run import checkpoints, run_folder
from tjpo_gym.agents.run.lock import LockedFolder
from tjpo_gym.agents.run.monitor import check_trackers, read_metrics
from tjpo_gym.agents.run.run import Run
from tjpo_gym.agents.run.run_folder import atomically
from tjpo_gym.agents.run.signals import Signals
from tjpo_gym.agents.run.stored_evaluation import write_evaluation
from tjpo_gym.agents.trainer import Loss, train_rl
from tjpo_gym.errors import InputError
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Estimator
from tjpo_gym.tuning import TunedWeight


def run_pipeline(
    environments: Environments,
    advantage: Estimator | None,
    loss: Loss | None,
    locked: LockedFolder | None,
    signals: Signals,
    train_another: Callable[[TrainConfig], Path],
) -> Path:
    """Train a policy, and return its run folder. Under torchrun, only rank 0 has the `locked` folder and writes."""
    config = environments.config
    parallel = DataParallel(choose_device(config))
    check_trackers(config)
    folder: Path = parallel.broadcast(lambda: locked and locked.folder)
    saved = parallel.broadcast(lambda: checkpoints.newest_intact(folder) if config.resume else None)
    with memory_advice("loading the model"):
        policy, examples = _starting_policy(config, environments, parallel, saved)
    needs_sft = config.warm_start_steps > (checkpoints.read_progress(saved).warm_start_steps if saved else 0)
    targets = warm_start.sft_targets(policy, examples, config, environments) if needs_sft else []
    if locked:
        locked.begin(config, replaces=[run_folder.EVALUATION] if config.resume else run_folder.WRITTEN)
        device = parallel.device if parallel.size == 1 else f"{parallel.size} processes"
        about = (
            f"{config.env}, descriptor {config.descriptor}, {policy.model.num_parameters():,} parameters on {device}"
        )
        print(f"{locked.origin['method']}: {about}, " + (f"from {saved}" if saved else f"run folder {folder}"))

    evaluate_policy = partial(evaluate, policy, config, environments, parallel)
    with Run(policy, config, parallel, evaluate_policy, signals, locked, saved) as run:
        fingerprints = checkpoints.take_fingerprints(environments.tasks_fingerprint, environments.module)
        if locked:
            checkpoints.warn_of_changes(run.progress.fingerprints, fingerprints)
        run.progress.fingerprints, earlier = fingerprints, run.progress.evaluations
        if targets:
            if config.eval_before and config.model and not saved:
                earlier["before_warm_start"], _ = evaluate_policy()
            with memory_advice("updating"):
                warm_start.train_sft(policy, targets, config, run, parallel)
        if config.iterations:
            if config.eval_before and "before_rl" not in earlier:
                earlier["before_rl"], _ = evaluate_policy()
            tunes = config.max_success_drop and config.diversity_weight
            if tunes and len(run.progress.baseline_success) < config.iterations:
                start = folder / run_folder.BASELINE / "start"
                if locked and not run.progress.iterations:
                    _save_model(policy, start)
                parallel.barrier()
                run.progress.baseline_success = _success_without_credit(config, start, train_another)
                run.progress.tuned = run.progress.tuned or TunedWeight(config.diversity_weight)
            with memory_advice("updating"):
                train_rl(policy, environments, config, run, parallel, advantage, loss)

    if locked:
        _save_model(policy, folder / run_folder.MODEL)
    figures, groups = run.last_evaluation or evaluate_policy()
    if locked:
        summary = {"method": locked.origin["method"], "model": str(folder / run_folder.MODEL)}
        summary |= conditions(config, environments, groups) | figures
        summary |= ({} if config.iterations else {"before_rl": figures}) | earlier
        write_evaluation(folder, summary, groups, environments.sketch)
        locked.finish()
    parallel.barrier()
    return folder


def _save_model(policy: LanguagePolicy, folder: Path) -> None:
    with run_folder.writing(folder):
        folder.parent.mkdir(exist_ok=True)
    with atomically(folder) as unfinished:
        save_pretrained(policy.model, policy.tokenizer, unfinished)


def _success_without_credit(config: TrainConfig, start: Path, train: Callable[[TrainConfig], Path]) -> list[float]:
    """Train from the same weights on the same tasks with no credit, and return each iteration's success."""
    changes: dict[str, Any] = {"warm_start_steps": 0, "warm_start_data": None, "eval_before": False, "trackers": ()}
    # The folder may have been moved since, and a resumed run must name the same model.
    model = run_folder.read_config(out)["model"] if run_folder.holds_run(out := start.parent) else str(start.resolve())
    changes |= {"out": out, "resume": True, "overwrite": False, "model": model}
    try:
        lines = read_metrics(train(replace(config, diversity_weight=0, max_success_drop=None, **changes)))
    except KeyboardInterrupt as stop:
        vars(stop).pop("__notes__", None)  # It is resumed through the run that holds it.
        raise
    if len(lines) < config.iterations:
        raise InputError(f"{out / run_folder.METRICS} lacks some iterations; restore it.")
    return [line["success"] for line in lines]


def _starting_policy(
    config: TrainConfig, environments: Environments, parallel: DataParallel, saved: Path | None
) -> tuple[LanguagePolicy, list[Example]]:
    """Load the checkpoint or the pretrained model, or build the tiny one from examples, which are returned too."""
    examples = []
    if source := saved or config.model:
        model, tokenizer = load_model(str(source), config)
    else:
        examples = gather_examples(config, environments)
        texts = warm_start.texts_of(examples, environments.reply_format.writer())
        seed = derive_seed("weights", config.seed)
        model, tokenizer = build_tiny(texts, layers=config.tiny_layers, width=config.tiny_width, seed=seed)
    policy = make_policy(model.to(parallel.device), tokenizer, config)
    environments.fit_prompts_to(policy)
    return policy, examples
