"""The training run, top to bottom: warm start, RL on groups of rollouts, evaluation."""

from collections import Counter
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

from tqdm import tqdm, trange

from tjpo_gym.agents import warm_start
from tjpo_gym.agents.agent import starting_policy
from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.estimators import custom_terms, samples_with_advantages, tjpo_terms
from tjpo_gym.agents.evaluation import Evaluation, conditions, evaluate
from tjpo_gym.agents.learner import Learner
from tjpo_gym.agents.model.devices import choose_device, memory_advice
from tjpo_gym.agents.model.pretrained import save_pretrained
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.policy.base import Decoding, LanguagePolicy
from tjpo_gym.agents.run import checkpoint, monitor, provenance, run_folder
from tjpo_gym.agents.run.checkpoints import Checkpoints
from tjpo_gym.agents.run.files import atomically
from tjpo_gym.agents.run.lock import LockedFolder
from tjpo_gym.agents.run.signals import Signals
from tjpo_gym.agents.run.stored_evaluation import write_evaluation
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Estimator


def run(
    config: TrainConfig,
    environments: Environments,
    advantage: Estimator | None,
    locked: LockedFolder | None,
    signals: Signals,
) -> Path:
    """Only the leading process has the `locked`, and writes."""
    config = replace(config, descriptor=environments.descriptor)
    parallel = DataParallel(choose_device(config))
    monitor.check_trackers(config)
    folder: Path = parallel.broadcast(lambda: locked and locked.folder)
    saved = parallel.broadcast(
        lambda: checkpoint.newest_whole(folder / run_folder.CHECKPOINTS) if config.resume else None
    )
    with memory_advice("loading the model"):
        policy, sft_targets = starting_policy(config, environments, parallel.device, saved)
    if locked:
        locked.begin(config, replaces=[run_folder.EVALUATION] if config.resume else run_folder.WRITTEN)
        size, device = (
            policy.model.num_parameters(),
            parallel.device if parallel.size == 1 else f"{parallel.size} processes",
        )
        setting = f"{config.env}, descriptor {config.descriptor}, {size:,} parameters on {device}"
        tqdm.write(f"{locked.origin['method']}: {setting}, " + (f"from {saved}" if saved else f"run folder {folder}"))

    last = None
    with (
        Checkpoints(folder, policy, config, signals, saved, parallel.is_main_process) as checkpoints,
        closing(monitor.Monitor(config, folder, checkpoints.progress.iterations or 0))
        if locked
        else nullcontext() as log,
    ):
        fingerprints = provenance.take_fingerprints(environments.tasks_fingerprint, environments.module)
        if locked:
            provenance.warn_of_changes(checkpoints.progress.fingerprints, fingerprints)
            checkpoints.on_update = partial(setattr, locked, "has_trained", True)
        checkpoints.progress.fingerprints = fingerprints
        earlier = checkpoints.progress.evaluations
        if sft_targets:
            if config.model and not saved:
                earlier["before_warm_start"] = evaluate(policy, config, environments, parallel).figures
            with memory_advice("updating"):
                warm_start.run_sft(policy, sft_targets, config, parallel, checkpoints)
        if config.iterations:
            if "before_rl" not in earlier:
                earlier["before_rl"] = evaluate(policy, config, environments, parallel).figures
            last = _reinforce(policy, config, environments, parallel, advantage, log, checkpoints)

    if locked:
        with atomically(folder / run_folder.MODEL) as unfinished:
            save_pretrained(policy.model, policy.tokenizer, unfinished)
    after, groups = last or evaluate(policy, config, environments, parallel)
    if locked:
        about = {"method": locked.origin["method"], "model": str(folder / run_folder.MODEL)}
        about |= conditions(config, environments, groups)
        write_evaluation(folder, about | after | {"before_rl": after} | earlier, groups, environments.sketch)
        locked.finish()
    parallel.wait()
    return folder


def _reinforce(
    policy: LanguagePolicy,
    config: TrainConfig,
    environments: Environments,
    parallel: DataParallel,
    advantage: Estimator | None,
    log: monitor.Monitor | None,
    checkpoints: Checkpoints,
) -> Evaluation | None:
    """Returns the last iteration's evaluation, if it had one."""
    policy = policy.decoded_with(Decoding(temperature=config.temperature))
    descriptor, start, latest = environments.descriptor, checkpoints.progress.iterations or 0, None
    with memory_advice("updating"):
        checkpoints.follow_rl(learner := Learner(policy, config, parallel))
    bar = {"desc": "RL", "initial": start, "total": config.iterations, "disable": parallel.hides_progress}
    with (
        environments.runner(environments.for_training, config.group_size) as runner,
        trange(start, config.iterations, **bar) as progress,
    ):

        def evaluate_if_due(done: int) -> Evaluation | None:
            if not config.eval_every or done % config.eval_every:
                return None
            runner.close()  # Or both sets of environments would be open at once.
            began, result = perf_counter(), evaluate(policy, config, environments, parallel)
            if log:
                figures = monitor.evaluation_metrics(result.figures, descriptor, perf_counter() - began)
                log.record_evaluation(done - 1, figures)
            return result

        if start and parallel.broadcast(lambda: log and log.lacks_evaluation()):
            latest = evaluate_if_due(start)
        for iteration in progress:
            started, policy.packed.tokens_run = perf_counter(), 0
            tasks = [derive_seed("training", config.seed, iteration, index) for index in range(config.groups)]
            with memory_advice("sampling"):
                groups = parallel.collect(runner, policy.sampler(), tasks)
            played = perf_counter()
            terms = [custom_terms(g, advantage) if advantage else tjpo_terms(g, config, environments) for g in groups]
            estimated = perf_counter()

            with checkpoints.iteration(iteration):
                with memory_advice("updating"):
                    line = {"iteration": iteration} | learner.learn(samples_with_advantages(groups, terms))
                updated = perf_counter()
                line |= monitor.rollout_metrics(groups, descriptor) | monitor.advantage_sizes(terms)
                line |= monitor.timings(started, played, estimated, updated)
                line |= monitor.work_metrics(
                    line, parallel.all_reduce(Counter(run=policy.packed.tokens_run))["run"], config
                )
                if log:
                    log.record(line, groups)
            latest = evaluate_if_due(iteration + 1)
            progress.set_postfix({name: f"{line[name] or 0:.3f}" for name in ("success", "diversity")}, refresh=False)
    return latest
