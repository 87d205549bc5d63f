"""The stages of a run, in order: load the model, warm start, RL, and the evaluations between them."""

from functools import partial
from pathlib import Path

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
from tjpo_gym.agents.run.monitor import check_trackers
from tjpo_gym.agents.run.run import Run
from tjpo_gym.agents.run.run_folder import atomically
from tjpo_gym.agents.run.signals import Signals
from tjpo_gym.agents.run.stored_evaluation import write_evaluation
from tjpo_gym.agents.trainer import Loss, train_rl
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Estimator


def run_pipeline(
    config: TrainConfig,
    environments: Environments,
    advantage: Estimator | None,
    loss: Loss | None,
    locked: LockedFolder | None,
    signals: Signals,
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
            with memory_advice("updating"):
                train_rl(policy, environments, config, run, parallel, advantage, loss)

    if locked:
        with atomically(folder / run_folder.MODEL) as unfinished:
            save_pretrained(policy.model, policy.tokenizer, unfinished)
    figures, groups = run.last_evaluation or evaluate_policy()
    if locked:
        summary = {"method": locked.origin["method"], "model": str(folder / run_folder.MODEL)}
        summary |= conditions(config, environments, groups) | figures
        summary |= ({} if config.iterations else {"before_rl": figures}) | earlier
        write_evaluation(folder, summary, groups, environments.sketch)
        locked.finish()
    parallel.barrier()
    return folder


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
