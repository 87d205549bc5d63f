"""The entry points `train` and `load`. A run locks its folder before it spends seconds on importing torch."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.eval_arguments import with_test_file
from tjpo_gym.agents.run.resuming import as_it_began, check_existing
from tjpo_gym.agents.run.signals import Signals
from tjpo_gym.errors import InputError
from tjpo_gym.garbage import fewer_collections
from tjpo_gym.records import Estimator
from tjpo_gym.rollout.local_pool import EnvFactory
from tjpo_gym.store import run_folder
from tjpo_gym.store.lock import lock_folder
from tjpo_gym.store.sharing import identity_of, is_withheld
from tjpo_gym.store.trust import remember_servers

if TYPE_CHECKING:
    from tjpo_gym.agents.agent import Agent
    from tjpo_gym.agents.sampling.engine import Engine


@fewer_collections()
def train(
    config: TrainConfig,
    *,
    make_env: EnvFactory | None = None,
    make_eval_env: EnvFactory | None = None,
    advantage: Estimator | None = None,
    loss: Callable[[Any, Any, Any], Any] | None = None,
    engine: "Engine | None" = None,
) -> Path:
    """Train a policy and return its run folder. Under torchrun, call it in every process.

    Ctrl-C and SIGTERM save a checkpoint and raise KeyboardInterrupt.

    Args:
        config: The settings.
        make_env: Returns a new environment without our wrappers, in place of `config.env`.
        make_eval_env: The same for the evaluation, whose tasks then count as held out.
        advantage: Gives a group's step advantages, one array for each episode, in place of those in `config`.
        loss: Maps one reply's `logprobs`, `old_logprobs` and `advantages`, each a tensor (tokens,), to the loss of each
            token, in place of `config.policy_loss`.
        engine: Samples the free-text replies, in place of `config.engine`. It has the methods `complete(requests)` and
            `update_weights(folder)`.
    """
    if engine and not all(hasattr(engine, name) for name in ("complete", "update_weights")):
        raise InputError(f"engine must have the methods complete and update_weights; got {engine!r}.")
    if (engine or config.engine == "vllm") and config.replies != "free":
        raise InputError("only the local engine can constrain replies; use it, or set replies to free.")
    if not engine and config.engine == "vllm" and not config.model:
        raise InputError("a vLLM server cannot serve the tiny model; give the one that it serves as model.")
    if not engine and config.engine == "vllm" and is_withheld(config.engine_url):
        raise InputError(f"the folder does not store all of {config.engine_url}; give it again as --engine-url.")
    if is_withheld(config.credit) or is_withheld(config.reply_format):
        raise InputError(
            "the folder cannot name the run's credit or reply format; give it again, as when the run began."
        )
    if advantage and config.credit:
        raise InputError("advantage replaces the whole advantage, and so the credit too; leave one out.")
    if advantage and config.max_success_drop and config.diversity_weight:
        raise InputError("max_success_drop is a setting of the credit, and a custom advantage has none.")
    own = {"advantage": advantage, "loss": loss, "make_env": make_env, "make_eval_env": make_eval_env}
    if config.resume and config.out and run_folder.holds_run(config.out):
        config = as_it_began(config, TrainConfig.from_stored(run_folder.read_config(config.out)))
    config = with_test_file(config)
    if not config.trust_remote_code:  # With it, the settings may be a stranger's.
        remember_servers(vars(config))
    origin = _origin(config, own)
    lock = lock_folder(
        config.out, origin | config.stored(), partial(check_existing, config, origin), resumes=config.resume
    )
    with Signals() as signals, lock if is_main_process() else nullcontext() as locked:
        if config.resume and config.out and run_folder.is_finished(config.out, config.iterations):
            print(f"The run in {config.out} has already finished. To extend it, add --iterations NEW_TOTAL.")
            return config.out
        from tjpo_gym.agents.environments import Environments
        from tjpo_gym.agents.pipeline import run_pipeline

        environments = Environments(config, make_env, make_eval_env)
        origin["method"] = _origin(environments.config, own)["method"]
        return run_pipeline(environments, origin, advantage, loss, engine, locked, signals)


def _origin(config: TrainConfig, own: Mapping[str, Any]) -> dict[str, Any]:
    """Record what is known of a run but is no setting. The report pools runs only if their functions are the same."""
    origin: dict[str, Any] = {"method": "custom advantage" if own["advantage"] else config.method}
    if own["loss"]:
        origin["method"] += ", custom loss"
    if own["make_env"] or own["make_eval_env"]:
        origin["made_env_in_python"] = True
    for name, value in {**own, **config.env_kwargs, "credit": config.credit}.items():
        listed = value if isinstance(value, list | tuple) else [value]
        if functions := [one for one in listed if callable(one) or hasattr(one, "state_dict")]:
            origin.setdefault("functions", {})[name] = ", ".join(map(identity_of, functions))
    return origin


@fewer_collections()
def load(source: str | os.PathLike[str], *, device: str = "auto", trust_remote_code: bool = False) -> "Agent":
    """Load the agent of a run folder, of one of its checkpoints, or of a folder from `tjpo export`.

    The folder's own code, and any that it names but for your own modules, runs only with `trust_remote_code`.
    """
    from tjpo_gym.agents.agent import load_agent

    return load_agent(str(Path(source).expanduser()), device=device, trust_remote_code=trust_remote_code)


def is_main_process() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or int(os.environ.get("RANK", 0)) == 0
