"""The training run, top to bottom: warm start, RL on groups of rollouts, evaluation."""

from collections import Counter
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from tqdm import tqdm, trange

from tjpo_gym.agents import monitor, run_folder, warm_start
from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.estimators import Estimator, custom_terms, samples_with_advantages, tjpo_terms
from tjpo_gym.agents.evaluation import Evaluation, conditions, evaluate
from tjpo_gym.agents.hardware import choose_device, memory_advice
from tjpo_gym.agents.learner import Learner
from tjpo_gym.agents.policy import Decoding, LanguagePolicy
from tjpo_gym.agents.starting_policy import starting_policy
from tjpo_gym.agents.team import Team
from tjpo_gym.hashing import derive_seed
from tjpo_gym.hosts import EnvFactory
from tjpo_gym.runner import GroupRunner


def train(
    config: TrainConfig,
    *,
    make_env: EnvFactory | None = None,
    make_eval_env: EnvFactory | None = None,
    advantage: Estimator | None = None,
) -> Path:
    """Train a policy and return its run folder. Under torchrun, call it in every process.

    Args:
        config: The settings.
        make_env: Returns a new environment without our wrappers, in place of `config.env`.
        make_eval_env: The same for the evaluation, whose tasks then count as held out.
        advantage: Gives a group's step advantages, one array for each episode, in place of those in `config`.
    """
    # Whatever can be wrong with the settings shows before the folder is touched.
    team = Team(choose_device(config))
    team.from_leader(lambda: run_folder.check_available(config))
    monitor.check_trackers(config)
    environments = Environments(config, make_env, make_eval_env)
    config = replace(config, descriptor=environments.descriptor)
    with memory_advice("loading the model"):
        policy, to_imitate = starting_policy(config, environments, team.device)
    method = config.method if advantage is None else "custom advantage"
    folder = team.from_leader(lambda: run_folder.create(config, method, made_env_in_python=make_env is not None))
    if team.leads:
        size, device = policy.model.num_parameters(), team.device if team.size == 1 else f"{team.size} processes"
        setting = f"{config.env}, descriptor {config.descriptor}, {size:,} parameters on {device}"
        tqdm.write(f"{method}: {setting}, run folder {folder}")

    earlier, last = {}, None
    with closing(monitor.Monitor(config, folder)) if team.leads else nullcontext() as log:
        if to_imitate and config.model:
            earlier["before_warm_start"], _ = evaluate(policy, config, environments, team)
        try:
            if to_imitate:
                with memory_advice("updating"):
                    warm_start.imitate(policy, to_imitate, config, team)
            if config.iterations:
                earlier["before_rl"], _ = evaluate(policy, config, environments, team)
                last = _reinforce(policy, config, environments, team, advantage, log)
        finally:  # An error or Ctrl-C should not lose hours of training.
            if team.leads:
                policy.model.save_pretrained(folder / run_folder.MODEL)
                policy.tokenizer.save_pretrained(folder / run_folder.MODEL)

    after, groups = last or evaluate(policy, config, environments, team)
    earlier.setdefault("before_rl", after)
    about = {"method": method, "model": str(folder / run_folder.MODEL)} | conditions(config, environments, groups)
    team.from_leader(lambda: run_folder.write_evaluation(folder, about | after | earlier, groups, environments.sketch))
    return folder


def _reinforce(
    policy: LanguagePolicy,
    config: TrainConfig,
    environments: Environments,
    team: Team,
    advantage: Estimator | None,
    log: monitor.Monitor | None,
) -> Evaluation | None:
    """Returns the last iteration's evaluation, if it had one."""
    policy = policy.decoded_with(Decoding(temperature=config.temperature))
    descriptor = environments.descriptor
    with memory_advice("updating"):
        learner = Learner(policy, config, team)
    with (
        GroupRunner(environments.for_training, group_size=config.group_size, workers=config.workers) as runner,
        trange(config.iterations, desc="RL", disable=team.hides_progress) as progress,
    ):
        for iteration in progress:
            started, policy.network.tokens_run = perf_counter(), 0
            tasks = [derive_seed("training", config.seed, iteration, index) for index in range(config.groups)]
            with memory_advice("sampling"):
                groups = team.collect(runner, policy.sampler(), tasks)
            played = perf_counter()
            terms = [custom_terms(g, advantage) if advantage else tjpo_terms(g, config, environments) for g in groups]
            estimated = perf_counter()
            with memory_advice("updating"):
                line = {"iteration": iteration} | learner.learn(samples_with_advantages(groups, terms))
            updated = perf_counter()

            line |= monitor.rollout_metrics(groups, descriptor) | monitor.advantage_sizes(terms)
            line |= {
                "rollout_seconds": played - started,
                "advantage_seconds": estimated - played,
                "update_seconds": updated - estimated,
                "seconds": perf_counter() - started,
            }
            line |= monitor.work_metrics(line, team.total(Counter(run=policy.network.tokens_run))["run"], config)
            is_due = config.eval_every and (iteration + 1) % config.eval_every == 0
            if latest := evaluate(policy, config, environments, team) if is_due else None:
                line |= monitor.evaluation_metrics(latest.figures, descriptor) | {
                    "eval_seconds": perf_counter() - updated
                }
            if log:
                log.record(line, groups)
            progress.set_postfix({name: f"{line[name] or 0:.3f}" for name in ("success", "diversity")}, refresh=False)
    return latest
