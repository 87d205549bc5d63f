"""The stages of a run, in order: load the model, warm start, RL, and the evaluations between them."""

import gc
import inspect
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tjpo_gym.agents.agent import eval_decoding, load_model, make_policy
from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.evaluation import conditions, evaluate
from tjpo_gym.agents.model.devices import choose_device, memory_advice
from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.model.precision import uses_bf16
from tjpo_gym.agents.model.pretrained import save_pretrained
from tjpo_gym.agents.model.tiny import build_tiny
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.policy.base import LanguagePolicy
from tjpo_gym.agents.run.monitor import MAX_ENGINE_GAP, check_trackers
from tjpo_gym.agents.run.resources import fit_resources, reusing_memory
from tjpo_gym.agents.run.run import Evaluation, Run
from tjpo_gym.agents.run.samplers import Samplers
from tjpo_gym.agents.run.signals import Signals
from tjpo_gym.agents.sampling.engine import Engine
from tjpo_gym.agents.sampling.vllm_engine import VllmEngine, VllmServer
from tjpo_gym.agents.sft import Demonstrations, gather_demonstrations, sft_targets, texts_of, train_sft
from tjpo_gym.agents.trainer import Loss, train_rl
from tjpo_gym.attempts import AttemptReader
from tjpo_gym.contract.imports import import_attribute
from tjpo_gym.coverage import Coverage
from tjpo_gym.credits import Credit, DiversityCredit, find_credit
from tjpo_gym.descriptors import describe_all
from tjpo_gym.diversity import Determinantal, Pairwise
from tjpo_gym.errors import warn
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Estimator
from tjpo_gym.store import checkpoints, run_folder
from tjpo_gym.store.disk import atomically, writing
from tjpo_gym.store.evaluations import write_evaluation
from tjpo_gym.store.lock import LockedFolder
from tjpo_gym.store.sharing import shareable, without_secrets
from tjpo_gym.wrappers.interventions import WORDINGS
from tjpo_gym.wrappers.ways import Names

_MAX_DROP = 0.03  # Of the coverage credit, unless the settings have one.
_IMPORTANCE_CAP = 2.0  # For an engine's samples, unless the settings have one.


def run_pipeline(
    environments: Environments,
    origin: dict[str, Any],
    advantage: Estimator | None,
    loss: Loss | None,
    engine: Engine | None,
    locked: LockedFolder | None,
    signals: Signals,
) -> Path:
    """Train a policy, and return its run folder. Under torchrun, only rank 0 has the `locked` folder and writes."""
    config = environments.config
    credit = make_credit(environments)
    parallel = _parallelism(config, signals)
    check_trackers(config)
    server = VllmServer(config.engine_url) if config.engine == "vllm" and not engine else None
    folder: Path = parallel.broadcast(lambda: locked and locked.folder)
    saved = parallel.broadcast(lambda: checkpoints.newest_intact(folder) if config.resume else None)
    source = str(saved or config.model or "")
    if source:  # An earlier run's layers refer to themselves, so its weights may still take up the memory.
        gc.collect()
    fitted = fit_resources(config, source, parallel, folder, has_engine=bool(engine or server))
    with memory_advice("loading the model"):
        policy, demonstrations = _starting_policy(fitted, environments, parallel, saved)
    targets = sft_targets(policy, demonstrations.examples, config) if demonstrations else []
    if server:
        engine = VllmEngine(
            server,
            policy.tokenizer,
            batch_size=config.decode_batch_size,
            reply_format=policy.renderer.reply_format,
            sends=bool(locked),
        )
        engine.require_model(policy.packed.config)
    if locked:
        locked.begin(origin | config.stored())
        device = parallel.device if parallel.size == 1 else f"{parallel.size} processes"
        size = f"{policy.model.num_parameters():,} parameters on {device}"
        size += f", LoRA of rank {config.lora_rank}" if config.lora_rank else ""
        place = f"from {saved}" if saved else f"run folder {folder}"
        print(f"{origin['method']}: {config.env}, descriptor {config.descriptor}, {size}, {place}")
        if config.model:
            print(_path_taken(policy.packed, server.url if server else type(engine).__name__ if engine else None))
        if fitted != config:
            checkpointing = " and gradient checkpointing" if fitted.gradient_checkpointing else ""
            print(f"To fit in memory, passes have a budget of {fitted.token_budget:,} tokens{checkpointing}.")
    samplers = Samplers(policy, parallel, engine, folder / run_folder.ENGINE_WEIGHTS)

    def evaluate_policy() -> Evaluation:
        environments.trainer_state.global_step = run.progress.iterations or 0
        environments.config = replace(environments.config, way_names=run.way_names)
        with samplers.sampler(eval_decoding(config)) as sampler:
            return evaluate(sampler, config, environments, parallel)

    can_be_down = environments.what_can_be_down() if environments.derives_cases else None
    with (
        reusing_memory(fitted, source),
        samplers,
        Run(
            policy, credit, config, parallel, samplers, evaluate_policy, signals, folder, locked, saved, can_be_down
        ) as run,
    ):
        gap = samplers.measure_gap(engine) if server and engine else 0.0
        if server and gap > MAX_ENGINE_GAP:
            raise server.error(
                f"has another model, {server.name}: its log-probabilities are {gap:.2f} from those of {config.model}. "
                "Start it again with that one."
            )
        tasks = {"the tasks": environments.tasks_fingerprint}
        if locked and saved and not tasks.items() <= (run.progress.fingerprints or tasks).items():
            warn("the tasks changed since the checkpoint, so the run may not end as an unbroken one would.")
        run.progress.fingerprints = tasks
        earlier = run.progress.evaluations
        if demonstrations and demonstrations.held_out_rows:
            left_out = earlier["warm_start_left_out"] = demonstrations.held_out_rows
            warn(f"{left_out} of the rows of {config.warm_start_data} hold held-out tasks, and are left out.")
        if targets:
            if config.eval_before and config.model and not saved:
                earlier["before_warm_start"], _ = evaluate_policy()
            with memory_advice("updating"):
                train_sft(policy, targets, config, run, parallel)
        if config.iterations:
            if config.eval_before and "before_rl" not in earlier:
                earlier["before_rl"], _ = evaluate_policy()
            with memory_advice("updating"):
                cap = config.importance_cap or (_IMPORTANCE_CAP if engine else None)
                train_rl(policy, environments, replace(config, importance_cap=cap), run, parallel, advantage, loss)
        _save_model(policy, run.way_names, folder / run_folder.MODEL, parallel)
        metrics, groups = run.last_evaluation or evaluate_policy()

    if locked:
        summary = {"method": origin["method"], "model": shareable(folder / run_folder.MODEL, "model")}
        summary |= conditions(config, environments, groups) | metrics
        summary |= ({} if config.iterations else {"before_rl": metrics}) | earlier
        write_evaluation(folder, summary, groups, environments.sketch, secrets=run_folder.secrets_of(vars(config)))
        locked.finish()
    parallel.barrier()
    return folder


def make_credit(environments: Environments) -> Credit | Coverage:
    """Return the user's own credit, or else TJPO's as the settings describe it."""
    config = environments.config
    if config.credit and not config.diversity_weight:
        warn("the credit does not act, since diversity_weight, by which it is multiplied, is 0.")
    descriptor = environments.descriptors[environments.descriptor]
    given = import_attribute("credit", config.credit) if isinstance(config.credit, str) else config.credit
    if config.has_coverage and config.diversity_weight != TrainConfig(preset=config.preset).diversity_weight:
        warn("coverage has no weight, so diversity_weight only turns it on. Did you mean --functional pairwise?")
    is_variant = inspect.isclass(given) and issubclass(given, Coverage) and config.diversity_weight
    if config.has_coverage or is_variant:
        return (given or Coverage)(
            AttemptReader(descriptor, environments.descriptor),
            max_drop=config.max_success_drop or _MAX_DROP,
            penalty=config.invalid_penalty,
            ways=config.ways,
        )
    if given:
        return find_credit(given)
    describe = partial(describe_all, environments.descriptor, descriptor)
    return DiversityCredit(
        functional=Determinantal() if config.functional == "determinantal" else Pairwise(),
        among_successes=bool(config.credit_among_successes),
        by_way=bool(config.ways),
        describe_routes=describe if config.credit_on_routes else None,
    )


def _parallelism(config: TrainConfig, signals: Signals) -> DataParallel:
    if config.sharding == "none":
        return DataParallel(choose_device(config))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        warn("sharding does not act in one process; start more by torchrun.")
        return DataParallel(choose_device(config))
    from tjpo_gym.agents.optim.sharding import ShardedDataParallel  # Slow to import, and most runs do without.

    return ShardedDataParallel(choose_device(config), signals.deferred)


def _path_taken(packed: PackedModel, engine: str | None) -> str:
    """Say which shortcuts the model gets."""
    if packed.supports_trees(1):
        limit = f", in sequences of up to {packed.longest_tree:,} tokens" if packed.longest_tree else ""
        path = f"Shared prefixes are computed once{limit}."
    else:
        path = f"Prefixes are not shared for {packed.config.model_type} models, which run in padded batches."
    return path + (f" Replies come from {engine}." if engine else "")


def _save_model(policy: LanguagePolicy, way_names: Names, folder: Path, parallel: DataParallel) -> None:
    model = parallel.for_saving(policy.model)
    if parallel.rank == 0:
        with writing(folder):
            folder.parent.mkdir(exist_ok=True)
        with atomically(folder) as unfinished:
            save_pretrained(model, policy.tokenizer, unfinished)
            run_folder.write_way_names(unfinished, way_names)


def _starting_policy(
    config: TrainConfig, environments: Environments, parallel: DataParallel, saved: Path | None
) -> tuple[LanguagePolicy, Demonstrations | None]:
    """Load the checkpoint or the pretrained model, or build the tiny one. Also gather what SFT has still to teach."""
    gathered = None
    if saved or config.model:
        model, tokenizer = load_model(str(saved or config.model), config)
    else:
        gathered = gather_demonstrations(config, environments)
        secrets = run_folder.secrets_of(vars(config))  # An observation may quote one, and it would become a token.
        texts = (without_secrets(text, secrets) for text in texts_of(gathered.examples, environments.reply_format))
        more = WORDINGS if config.outage_rate or environments.derives_cases else ()
        seed = derive_seed("weights", config.seed)
        model, tokenizer = build_tiny([*texts, *more], layers=config.tiny_layers, width=config.tiny_width, seed=seed)
    policy = make_policy(parallel.place(model, bf16=uses_bf16(config)), tokenizer, config)
    policy.packed.max_passes = parallel.all_reduce_max if parallel.is_sharded else None
    environments.use_renderer(policy.renderer)
    if config.warm_start_steps <= checkpoints.read_progress(saved).warm_start_steps:
        return policy, None
    # Prompts from before there was a tokenizer were not held to a limit.
    if gathered and all(policy.renderer.fits(example.prompt) for example in gathered.examples):
        return policy, gathered
    return policy, gather_demonstrations(config, environments)
