"""TJPO, top to bottom: play groups of episodes, compute their advantages, and update the policy by PPO.

A group is several episodes of one task. Every token of the reply at step t of episode i is trained with

    A[i, t] = episode[i] + step_weight * step[i, t] + diversity_weight * credit[i]

GRPO is the first term, GiGPO the first two, and TJPO all three. The default credit, coverage, is a bonus on the reward
instead, so it reaches both of GiGPO's terms, and it adds kept steps of rare strategies to the update.

Each `config.NAME` is a field in `settings.py`, and so a flag of `tjpo train`. `pipeline.py` loads the model, runs the
warm start, calls `train_rl` and evaluates.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tjpo_gym.advantages import EpisodeStats, gigpo, grpo
from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.model.reference import Reference
from tjpo_gym.agents.optim.batches import MicroBatch, Minibatch, make_minibatches, micro_batches, recompute_old_logprobs
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.optim.optimizer import clip_gradients, lr_schedule, make_adam, require_finite_update
from tjpo_gym.agents.policy.base import LanguagePolicy, Sample
from tjpo_gym.agents.replay import with_replays
from tjpo_gym.agents.run.monitor import strategy_metrics
from tjpo_gym.agents.run.run import Run
from tjpo_gym.agents.sampling.engine import Decoding
from tjpo_gym.coverage import EXPLORATION, Coverage, Shaped
from tjpo_gym.credits import Credit
from tjpo_gym.descriptors import describe_all
from tjpo_gym.errors import InputError
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Estimator, Group, Policy, ScoredGroup, decision_points

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # One reply's logprobs, old logprobs and advantages, to its losses.

MAX_SAMPLING_ROUNDS = 4
MAX_TASKS_WITHOUT_REWARD = 256
MAX_KL = 10.0  # As in verl. Without a cap, one token that has become very unlikely would take over the update.
MAX_SAMPLER_GAP = 0.2  # As a share of the clip. bf16's rounding is within that of PPO's, and not of GSPO's.


def train_rl(
    policy: LanguagePolicy,
    environments: Environments,
    config: TrainConfig,
    run: Run,
    parallel: DataParallel,
    custom_advantage: Estimator | None = None,
    custom_loss: Loss | None = None,
) -> None:
    """Run the RL iterations: collect groups, compute advantages, update the policy.

    `run` keeps the checkpoints and the metrics, and the credit, whose state is a part of a checkpoint. `parallel`
    shares the work among the processes that torchrun has started, and changes nothing where there is one.
    """
    policy = policy.decoded_with(Decoding(temperature=config.temperature))
    reference = Reference(policy.model) if config.kl_weight else None
    optimizer = make_adam(policy.model, config.learning_rate, config.weight_decay)

    descriptor = environments.descriptors[environments.descriptor]
    credit = Credit() if custom_advantage else run.credit

    def score(groups: Sequence[Group], iteration: int) -> list[ScoredGroup]:
        # A descriptor turns an episode into a vector, such as how often it gave each command.
        described = [(group, describe_all(environments.descriptor, descriptor, group.episodes)) for group in groups]
        if custom_advantage:
            return [score_by(custom_advantage, *one) for one in described]
        if isinstance(credit, Coverage):
            rewards = credit.shape(groups, progress=iteration / config.iterations)
            return [score_with_bonus(*one, shaped, config) for one, shaped in zip(described, rewards, strict=True)]
        return [score_group(*one, credit, run.diversity_weight, config) for one in described]

    def play(sampler: Policy, iteration: int, tasks: Sequence[int]) -> list[Group]:
        runner.trainer_state.global_step = iteration
        runner.reset_options = reset_options(tasks, iteration, config, run)
        with run.phase("rollout"):
            return runner.collect(sampler, parallel.own_tasks(tasks))

    def update(steps: Sequence[tuple[Sample, float]], iteration: int) -> list[dict[str, float]]:
        with run.phase("update"):
            return update_policy(policy, reference, optimizer, steps, iteration, config, parallel, custom_loss)

    ahead: list[Group] | None = None  # Groups that an engine has played during the last update.
    with environments.runner(environments.for_training, config.group_size) as runner:
        for iteration in run.iterations(optimizer, reference, before_evaluation=runner.close):
            played: list[Group] = []
            scored: list[ScoredGroup] = []  # Those with an episode that did not fail and has a reward.
            with run.sampler(policy.decoding) as sampler:
                for rounds in count(1):
                    # Dynamic sampling plays a new task for each group in which no term, the credit included, teaches.
                    wanted = config.groups - sum(one.teaches for one in scored)
                    tasks = tasks_of(iteration, config, range(len(played), len(played) + wanted))
                    own = ahead if ahead is not None and rounds == 1 else play(sampler, iteration, tasks)
                    groups = parallel.all_groups(own)
                    if run.cases:
                        run.cases.learn(dict(zip(tasks, groups, strict=True)))
                    played += groups
                    with run.phase("advantage"):
                        scored += score([group for group in groups if group.episodes], iteration)
                    if has_enough(scored, rounds, config):
                        break
            play_next = None
            # An engine keeps the weights from before the update, so its sampler goes on serving.
            if run.overlaps and iteration + 1 < config.iterations:
                play_next = partial(play, sampler, iteration + 1, tasks_of(iteration + 1, config, range(config.groups)))
            del sampler  # Its KV caches.

            steps = steps_with_advantages([one for one in scored if one.teaches or not config.dynamic_sampling])
            more = strategy_metrics(scored, descriptor)
            if run.overlaps:
                more["staleness"] = int(ahead is not None)
            if isinstance(credit, Coverage):
                replays = credit.replay([one.group for one in scored], derive_seed(config.seed, iteration))
                steps = with_replays(steps, replays, policy, thinks=bool(config.think), names=run.way_names)
                more["replayed_steps"] = sum(
                    not sample.logprobs for sample, _ in steps if sample.reply.num_scored_tokens
                )
            with run.updating():  # Ctrl-C waits for the end of this block, and a checkpoint follows if one is due.
                updates, next_groups = run.side_by_side(partial(update, steps, iteration), play_next)
                run.end_iteration(played, scored, updates, **more)
            ahead = next_groups.result() if next_groups else None  # Only now, so that an error loses no update.


def tasks_of(iteration: int, config: TrainConfig, numbers: range) -> list[int]:
    return [derive_seed("training", config.seed, iteration, number) for number in numbers]


def reset_options(tasks: Sequence[int], iteration: int, config: TrainConfig, run: Run) -> dict[int | str, Any]:
    """Give the wrappers what they need to know of the run so far."""
    # Under request_rate or outage_rate, some tasks give way to an earlier one with a strategy blocked.
    options = run.cases.offers(tasks) if run.cases else {}
    # A tag that names no strategy yet would only distract a pretrained model from its task.
    if run.way_names:
        of_ways = {"way_names": run.way_names} if iteration / config.iterations >= EXPLORATION else {"way": None}
        return {task: options.get(task, {}) | of_ways for task in tasks}
    return options


def has_enough(scored: Sequence[ScoredGroup], rounds: int, config: TrainConfig) -> bool:
    """Say whether an iteration has its groups, after so many rounds of playing."""
    if not scored:  # Every reward so far was None.
        if rounds * config.groups >= MAX_TASKS_WITHOUT_REWARD:
            raise InputError(f"{config.scorer} gave None for all of {rounds * config.groups} tasks in a row.")
        return False
    is_full = sum(one.teaches for one in scored) == config.groups
    return is_full or not config.dynamic_sampling or rounds >= MAX_SAMPLING_ROUNDS


def score_group(
    group: Group, descriptors: np.ndarray, credit: Credit, weight: float, config: TrainConfig
) -> ScoredGroup:
    """Compute the advantage of each step of a group, from the rewards, penalties and anchors that the wrappers left."""
    episodes = group.episodes
    rewards = [[step.env_reward for step in episode.steps] for episode in episodes]
    penalties = [[step.penalty for step in episode.steps] for episode in episodes]
    if is_unread(group):
        rewards = penalties = [[0.0] * len(episode.steps) for episode in episodes]

    # 1. GRPO: the episode's total reward, normalised within the group.
    is_gigpo = config.base_advantage == "gigpo"
    stats: EpisodeStats = "steps" if is_gigpo else "episodes"
    advantages = np.concatenate(grpo(rewards, penalties=penalties, normalize=config.normalize, episode_stats=stats))
    terms = {"episode": advantages}

    # 2. GiGPO adds the step's discounted return, normalised among the group's steps from the same state, their anchor.
    if is_gigpo:
        anchors = [[info["anchor"] for _, info in decision_points(episode)] for episode in episodes]
        options: dict[str, Any] = {"gamma": config.gamma, "normalize": config.normalize, "penalties": penalties}
        advantages = np.concatenate(gigpo(rewards, anchors, step_weight=config.step_weight, **options))
        terms["step"] = advantages - terms["episode"]

    # 3. TJPO adds the credit: how much the episode adds to the group's diversity. See `tjpo_gym/credits.py`.
    if weight:
        credits = np.asarray(credit.score(group, descriptors), dtype=np.float64)
        if credits.shape != (len(episodes),) or not np.isfinite(credits).all():
            raise InputError(
                f"{type(credit).__name__}.score must give one finite number for each of {len(episodes)} episodes; "
                f"for task {group.task_id!r} it gave {credits.tolist()}."
            )
        terms["diversity"] = weight * np.repeat(credits, [len(episode.steps) for episode in episodes])
        advantages = advantages + terms["diversity"]
    return ScoredGroup(group, descriptors, advantages, terms)


def score_with_bonus(group: Group, descriptors: np.ndarray, shaped: Shaped, config: TrainConfig) -> ScoredGroup:
    """Compute the advantages under the coverage credit. See `tjpo_gym/coverage.py`."""
    if is_unread(group):
        zeros = [np.zeros(len(episode.steps)) for episode in group.episodes]
        shaped = shaped._replace(rewards=zeros, bonuses=zeros, penalties=zeros)
    anchors = [[info["anchor"] for _, info in decision_points(episode)] for episode in group.episodes]
    is_gigpo = config.base_advantage == "gigpo"
    # Only centred, since the bonus is in units of the reward. A discount would charge a strategy for being longer.
    options: dict[str, Any] = {"normalize": "mean", "episode_stats": "steps" if is_gigpo else "episodes"}
    of_steps: dict[str, Any] = {"gamma": 1.0, "step_weight": config.step_weight * is_gigpo}
    base = np.concatenate(gigpo(shaped.rewards, anchors, penalties=shaped.penalties, **options, **of_steps))
    terms = {"episode": np.concatenate(grpo(shaped.rewards, penalties=shaped.penalties, **options))}
    if is_gigpo:
        terms["step"] = base - terms["episode"]
    terms["diversity"] = np.concatenate(gigpo(shaped.bonuses, anchors, **options, **of_steps))
    return ScoredGroup(group, descriptors, base + terms["diversity"], terms, shaped.strategies)


def is_unread(group: Group) -> bool:
    """Say whether no reply parsed and no reward function read any, in which case none is better than another."""
    return not any(step.command or "reward_by_function" in step.info for one in group.episodes for step in one.steps)


def score_by(advantage: Estimator, group: Group, descriptors: np.ndarray) -> ScoredGroup:
    """Take a group's advantages from the user's own function, in place of the three terms."""
    arrays = [np.asarray(values, dtype=np.float64) for values in advantage(group)]
    expected = [(len(episode.steps),) for episode in group.episodes]
    if [array.shape for array in arrays] != expected or not all(np.isfinite(array).all() for array in arrays):
        raise InputError(
            f"advantage must give one finite number for each step, so the shapes {expected}; "
            f"for task {group.task_id!r} it gave {[array.tolist() for array in arrays]}."
        )
    advantages = np.concatenate(arrays)
    return ScoredGroup(group, descriptors, advantages, {"custom": advantages})


def steps_with_advantages(scored: Sequence[ScoredGroup]) -> list[tuple[Sample, float]]:
    """Pair each step's advantage with its sampled tokens, which the policy left in `extra`."""
    samples = [step.extra for one in scored for episode in one.group.episodes for step in episode.steps]
    return list(zip(samples, (value for one in scored for value in one.advantages.tolist()), strict=True))


def update_policy(
    policy: LanguagePolicy,
    reference: Reference | None,
    optimizer: torch.optim.Optimizer,
    steps: Sequence[tuple[Sample, float]],
    iteration: int,
    config: TrainConfig,
    parallel: DataParallel,
    custom_loss: Loss | None = None,
) -> list[dict[str, float]]:
    """Make one optimizer step for each mini-batch, and return the sums that the metrics need of each."""
    # A reply whose advantage is 0 has no gradient, and is skipped, unless the loss has a term without the advantage.
    # The user's loss may have one, and may not be linear in the advantage, so its steps are not merged either.
    keep_zero_advantages = bool(config.kl_weight or config.entropy_weight or custom_loss)
    epoch = make_minibatches(steps, config, parallel, keep_zero_advantages=keep_zero_advantages, merge=not custom_loss)
    minibatches = epoch * config.epochs
    scheduler = lr_schedule(
        optimizer,
        total=config.iterations * config.updates,
        done=iteration * config.updates,
        stride=config.updates / len(minibatches),  # Scheduled updates for each optimizer step.
        shape=config.schedule,
        warmup=config.warmup_ratio,
    )
    updates = []
    is_first_update = True

    for index, minibatch in enumerate(minibatches):
        sums: dict[str, float] = defaultdict(float)
        # Each micro-batch is one forward pass. Their gradients add up to that of the whole mini-batch.
        # Steps with the same prompt and reply are merged and scored once. `batch.counts` says how many steps each
        # token stands for, and `batch.total(x)` is the sum of `counts * x`.
        for batch in micro_batches(policy, reference, minibatch, entropy=bool(config.entropy_weight)):
            # In the first update, the old policy is this one, so its log-probabilities need no pass of their own.
            old_logprobs = batch.logprobs.detach() if is_first_update else batch.old_logprobs
            log_ratio = batch.logprobs - old_logprobs
            if config.policy_loss == "gspo":  # Every token of a reply gets the geometric mean of their ratios.
                log_ratio = batch.reply_mean(log_ratio)
            if custom_loss:
                loss = apply_to_each_reply(custom_loss, batch, old_logprobs)
            else:  # The sum adds the rows of the positive and the negative advantages, which gives (tokens,).
                loss = policy_loss(log_ratio, batch.logprobs, batch.advantages, config).sum(dim=0)
            if config.importance_cap:  # Truncated importance sampling corrects for tokens that another policy drew.
                weights = (old_logprobs - batch.sampler_logprobs).exp().clamp(max=config.importance_cap)
                loss = loss * weights
                sums["importance_weight"] += batch.total(weights)
            loss = loss - config.entropy_weight * batch.counts * batch.entropy
            if batch.reference_logprobs is not None:
                kl = kl_penalty(batch.logprobs, batch.reference_logprobs)
                loss = loss + config.kl_weight * batch.counts * kl
                sums["kl"] += batch.total(kl)
            loss = aggregate(loss, batch, minibatch, config)
            loss.backward()

            sums["loss"] += loss.item()
            sums["tokens"] += batch.total(1)
            sums["clipped"] += batch.total(log_ratio.exp() != log_ratio.exp().clamp(*clip_range(config)))
            sums["sampler_gap"] += batch.total((batch.logprobs - batch.sampler_logprobs).abs())

        sums = parallel.all_reduce(sums)
        if sums["tokens"] and is_first_update:
            is_first_update = False
            # Later mini-batches use the sampler's log-probabilities as the old ones. If those are too far off, this is
            # the last chance to score them under the old weights.
            if sums["sampler_gap"] / sums["tokens"] > MAX_SAMPLER_GAP * config.clip:
                recompute_old_logprobs(policy, minibatches[index + 1 :][: len(epoch)])

        parallel.all_reduce_gradients(policy.model)
        grad_norm = clip_gradients(policy.model, config.max_grad_norm)
        require_finite_update(optimizer, sums["loss"], grad_norm)
        sums.update(grad_norm=grad_norm, learning_rate=float(scheduler.get_last_lr()[0]), merged_rows=minibatch.size)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        updates.append(sums)
    return updates


def policy_loss(log_ratio: Tensor, logprobs: Tensor, advantages: Tensor, config: TrainConfig) -> Tensor:
    """Compute the clipped loss for each token, in the shape of `advantages`.

    The advantages of merged steps are summed, the positive and the negative ones apart, because PPO clips by sign.
    So a new loss must be linear in the advantage within each sign.

    Args:
        log_ratio: (tokens,) of the probability now to that at the start of the iteration.
        logprobs: (tokens,) under the policy as it is now.
        advantages: (2, tokens): the sum of the merged steps' positive advantages, and the sum of their negative ones.
    """
    ratio = log_ratio.exp()
    (low, high) = clip_range(config)
    if config.policy_loss == "cispo":
        return -ratio.clamp(max=high).detach() * advantages * logprobs
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(low, high))
    if config.dual_clip:  # With a negative advantage, the loss would otherwise grow with the ratio without bound.
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * config.dual_clip), loss)
    return loss


def clip_range(config: TrainConfig) -> tuple[float, float]:
    return 0.0 if config.policy_loss == "cispo" else 1 - config.clip, 1 + (config.clip_high or config.clip)


def aggregate(loss: Tensor, batch: MicroBatch, minibatch: Minibatch, config: TrainConfig) -> Tensor:
    """Reduce a micro-batch's losses (tokens,) to its share of the mini-batch's loss."""
    if config.aggregation == "sequence":
        return (loss / batch.reply_lengths()).sum() / minibatch.num_replies
    if config.aggregation == "constant":
        return loss.sum() / (minibatch.num_replies * config.max_reply_tokens)
    return loss.sum() / minibatch.num_tokens


def apply_to_each_reply(loss: Loss, batch: MicroBatch, old_logprobs: Tensor) -> Tensor:
    """Call the user's own loss for each reply, and join the results as (tokens,)."""
    columns = (values.split(batch.lengths) for values in (batch.logprobs, old_logprobs, batch.advantages.sum(dim=0)))
    losses = [loss(*reply) for reply in zip(*columns, strict=True)]
    if [getattr(values, "shape", None) for values in losses] != [(length,) for length in batch.lengths]:
        raise InputError(f"loss must give a tensor with a number for each token of the reply; it gave {losses[0]!r}.")
    return torch.cat(losses)


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Estimate each token's KL divergence from the reference policy, by the k3 estimator. All shapes are (tokens,)."""
    # The first cap keeps exp() finite, since infinity would turn the second cap's zero gradient into NaN.
    log_ratio = (reference_logprobs - logprobs).clamp(max=MAX_KL)
    return (log_ratio.exp() - log_ratio - 1).clamp(max=MAX_KL)
