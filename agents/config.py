"""Resolves a run's settings: the defaults in `settings.py`, then the preset, then what the user gives.

The command and Python both come through `TrainConfig`, so they give the same run. This module does not import torch.
"""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import MISSING, dataclass, fields, replace
from datetime import date
from difflib import get_close_matches
from typing import Any, get_type_hints

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from tjpo_gym.agents import settings as sections
from tjpo_gym.agents.presets import PRESETS
from tjpo_gym.contract.conventions import DATASET_ENV
from tjpo_gym.errors import InputError, require_choice

# Settings that are short for arguments of a dataset's environment, with their names there.
OF_A_DATASET = {"dataset": "data"}
OF_A_DATASET |= {name: name for name in ("prompt_column", "reward", "reward_weights", "tools", "mcp", "program")}
# With these values, a setting is chosen by `TrainConfig.suited_to` once the environment is open.
UNDECIDED: dict[str, Any] = {"context": "auto", "reply_format": "auto"}
UNDECIDED |= {"descriptor": None, "think": None, "show_rejected": None, "credit_among_successes": None}
# These decide what a model reads, and how its reply is read.
PROMPTING = (
    *("context", "system_prompt", "chat_template_kwargs", "chat_date", "prompt", "keep_rules", "history"),
    *("max_prompt_tokens", "reply_format", "think", "require_thought", "lowercase_commands", "show_rejected"),
)
# These change no result, or only its rounding.
FREE_TO_CHANGE = frozenset(
    {"device", "workers", "worker_timeout", "max_envs", "token_budget", "decode_batch_size", "gradient_checkpointing"}
    | {"checkpoint_every", "keep_checkpoints", "trackers", "transcript_every", "env_threads", "eval_before"}
    | {"engine", "engine_url", "overlap", "sharding"}
)
_OF_A_PROGRAM = ("auto", "tool-calls")  # Reply formats.
_MAX_PROGRAMS = 512  # At once.
_OF_AN_ENVIRONMENT = ("env_kwargs", "eval_env_kwargs", "eval_split", "descriptor")
# These hold for one call. A folder from someone else must not be able to switch on remote code.
_NOT_STORED = ("out", "overwrite", "resume", "trust_remote_code")


@dataclass(frozen=True, init=False)
class TrainConfig(  # A dataclass takes its bases' fields from the last to the first.
    sections.LoggingConfig,
    sections.EvaluationConfig,
    sections.RLConfig,
    sections.WarmStartConfig,
    sections.ModelConfig,
    sections.AdvantageConfig,
    sections.RunnerConfig,
    sections.PromptConfig,
    sections.EnvironmentConfig,
    sections.RunConfig,
):
    """The settings of a run. The fields of all sections are its keyword arguments, and flags of `tjpo train`.

    >>> TrainConfig(preset="tiny", env="tjpo_gym/Sokoban-v0", groups=4).tiny_layers
    2
    """

    def __init__(self, **given: Any) -> None:
        for name in given.keys() - DEFAULTS.keys():
            meant = "".join(f" Did you mean {one}?" for one in get_close_matches(name, DEFAULTS, n=1))
            raise InputError(f"there is no setting {name!r}.{meant} `tjpo train --help-all` lists them.")
        if given.keys() != DEFAULTS.keys():  # `dataclasses.replace` gives them all, so the preset has acted already.
            given = deepcopy(DEFAULTS) | _with_preset(given)
        settings = {name: _validated(name, given[name]) for name in DEFAULTS}
        if any(settings[name] is not None for name in OF_A_DATASET):
            settings = dict.fromkeys(DEFAULTS) | with_dataset(settings)
            settings["eval_split"] = settings["eval_split"] or "test"
        if settings["env"] == DATASET_ENV:  # It lists no actions.
            settings["replies"] = "free"
        if settings["env"] == DATASET_ENV and settings["env_kwargs"].get("program"):
            # Only the end of a process is sure to end what a program has started, or a thread in which it hangs.
            settings |= {"workers": settings["workers"] or 1, "env_threads": settings["env_threads"] or _MAX_PROGRAMS}
        vars(self).update(settings)
        self._check_together()

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], **changes: Any) -> "TrainConfig":
        """Make a config of a folder's settings. Today's presets play no part in it."""
        known = {name: value for name, value in stored.items() if name in DEFAULTS and name not in _NOT_STORED}
        return cls(**merged(deepcopy(DEFAULTS) | known, changes))

    def stored(self) -> dict[str, Any]:
        """Return the settings that a run folder keeps."""
        kept = {name: value for name, value in vars(self).items() if name not in _NOT_STORED}
        return kept | {name: _name_of_code(kept[name]) for name in ("reply_format", "credit")}

    def suited_to(self, *, has_tools: bool, descriptor: str) -> "TrainConfig":
        """Choose the `UNDECIDED` settings for an environment."""
        calls_tools = has_tools and (self.model or self.replies == "free")  # The tiny model can only pick an action.
        chosen: dict[str, Any] = {
            "context": "messages" if calls_tools and not self.prompt else "prompt",
            "reply_format": "tool-calls" if calls_tools else "tags",
            "descriptor": descriptor,
            "think": not (self.warm_start_steps and self.warm_start_from == "random"),
            # An agent can turn to a fallback only if its prompt shows what has failed.
            "show_rejected": bool(self.outage_rate)
            and not (self.history and "{history}" in (self.prompt or "{history}")),
            "credit_among_successes": descriptor != "tools",
        }
        return replace(self, **{name: chosen[name] for name in UNDECIDED if getattr(self, name) == UNDECIDED[name]})

    @property
    def aggregation(self) -> str:
        """The loss aggregation that the settings amount to."""
        return self.loss_aggregation or ("sequence" if self.policy_loss == "gspo" else "token")

    @property
    def has_program(self) -> bool:
        return self.env == DATASET_ENV and bool(self.env_kwargs.get("program"))

    @property
    def scorer(self) -> str:
        """What gives the rewards, for a message."""
        return "the program" if self.has_program and not self.env_kwargs.get("reward") else "the reward functions"

    @property
    def has_coverage(self) -> bool:
        """Whether the coverage credit and its replay act."""
        return bool(self.diversity_weight) and self.functional == "coverage" and not self.credit

    @property
    def method(self) -> str:
        """The name of the algorithm that the settings amount to."""
        base = "GiGPO" if self.base_advantage == "gigpo" and self.step_weight else "GRPO"
        if not self.diversity_weight:
            return base
        if self.credit:
            return f"{base}, custom credit"
        if self.has_coverage:
            return f"TJPO on {base}, coverage"
        limits = {"on routes": self.credit_on_routes, "among successes": self.credit_among_successes}
        named = " ".join(name for name, holds in limits.items() if holds)
        return f"TJPO on {base}, credit {named}" if named else f"TJPO on {base}"

    def _check_together(self) -> None:
        try:
            date.fromisoformat(self.chat_date)
        except ValueError:
            raise InputError(f"chat_date must be a day, such as '2025-12-31'; got {self.chat_date!r}.") from None
        if self.context == "messages" and self.prompt:
            raise InputError(
                "a prompt template cannot act in a conversation; use system_prompt, or the context prompt."
            )
        if self.has_program and (self.context == "prompt" or self.prompt or self.reply_format not in _OF_A_PROGRAM):
            raise InputError("a program writes its own prompts; leave out context, prompt and reply_format.")
        if self.resume and (self.overwrite or not self.out):
            raise InputError("resume needs the run's folder as out, and cannot be combined with overwrite.")
        if not self.engine_url.startswith(("http://", "https://")):
            raise InputError(f"engine_url must be such as {DEFAULTS['engine_url']}; got {self.engine_url!r}.")
        if self.lora_rank and not self.model:
            raise InputError("lora_rank needs a pretrained model to adapt; give one as model, or set lora_rank to 0.")
        if (self.lora_alpha or self.lora_targets) and not self.lora_rank:
            raise InputError("lora_alpha and lora_targets act only on a new adapter; set lora_rank too.")
        if self.warm_start_data and not self.warm_start_steps:
            raise InputError("warm_start_data needs warm_start_steps above 0.")
        if self.max_success_drop and self.diversity_weight and not self.has_coverage:
            raise InputError("max_success_drop is the setting of the functional coverage, and of no other credit.")
        if self.request_rate + self.outage_rate > 1:
            raise InputError(
                "request_rate and outage_rate are shares of the same tasks, so they can add up to 1 at most."
            )
        if self.held_out_outages and not self.outage_rate:
            raise InputError("held_out_outages acts only with an outage_rate above 0.")
        if self.ways == 1:
            raise InputError("one way has no other to differ from; set ways to 2 or more, or to 0.")
        if self.ways > self.group_size:
            raise InputError(f"a group of {self.group_size} rollouts cannot train {self.ways} ways; raise group_size.")
        if self.diversity_weight and not self.credit and self.group_size < 3:
            raise InputError("the credit needs a group_size of at least 3; raise it or set diversity_weight to 0.")


SECTIONS: tuple[Any, ...] = TrainConfig.__bases__[::-1]
DEFAULTS: dict[str, Any] = {one.name: {} if one.default is MISSING else one.default for one in fields(TrainConfig)}
HINTS = get_type_hints(TrainConfig, include_extras=True)
# The others go as they are to Gymnasium, the environment or transformers, which check them.
_VALIDATORS = {
    name: TypeAdapter(hint, config=ConfigDict(allow_inf_nan=False))
    for name, hint in HINTS.items()
    if name not in ("eval_split", "model", "reward_weights", "mcp")
}


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Put one layer of settings on another. Arguments are added to, and those of another environment are dropped."""
    result = dict(base)
    if base.get("env") and changes.get("env", base["env"]) != base["env"]:
        result |= {name: deepcopy(DEFAULTS[name]) for name in _OF_AN_ENVIRONMENT}
    for name, value in changes.items():
        adds = name.endswith("_kwargs") and isinstance(value, dict) and isinstance(result.get(name), dict)
        result[name] = result[name] | value if adds else value
    return result


def with_dataset(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `dataset`, `reward`, `tools` and the like into the `env` and the `env_kwargs` that they are short for."""
    others = {name: value for name, value in settings.items() if name not in OF_A_DATASET}
    arguments = {key: settings[name] for name, key in OF_A_DATASET.items() if settings.get(name) is not None}
    if not arguments:
        return others
    if (settings.get("env") or DATASET_ENV) != DATASET_ENV:
        raise InputError(
            f"dataset, reward, tools and program are for {DATASET_ENV}, and env is {settings['env']!r}; leave one out."
        )
    for name in arguments.keys() & {"reward_weights", "mcp"}:
        arguments[name] = np.atleast_1d(arguments[name]).tolist()
    return others | {"env": DATASET_ENV, "env_kwargs": settings.get("env_kwargs", {}) | arguments}


def _with_preset(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("preset") is None:
        return given
    require_choice("the preset", given["preset"], PRESETS)
    preset = deepcopy(PRESETS[given["preset"]].settings)
    for name in _validated("env_kwargs", given.get("env_kwargs", {})):  # The user's hold for the evaluation too.
        preset.get("eval_env_kwargs", {}).pop(name, None)
    if preset.get("lowercase_commands") and given.get("env", preset["env"]) != preset["env"]:
        preset |= {"lowercase_commands": False, "no_action_cost": 0.0}  # They are rules of the preset's own game.
    if given.get("max_success_drop"):  # No other functional has this setting.
        preset["functional"] = "coverage"
    if given.get("prompt"):  # A template cannot act in a conversation.
        preset["context"] = "prompt"
    if given.get("program") or given.get("env_kwargs", {}).get("program"):  # It writes its own prompts.
        preset |= {"prompt": None, "context": "messages", "reply_format": "tool-calls"}
    return merged(preset, given)


def _validated(name: str, value: Any) -> Any:
    if isinstance(value, bool) and "bool" not in str(HINTS[name]):  # pydantic would take it for a number.
        raise InputError(f"{name} is no switch, so it cannot be {value}.")
    try:
        return _VALIDATORS[name].validate_python(value) if name in _VALIDATORS else value
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"{name} must be {fault['msg'].removeprefix('Input should be ')}; got {fault['input']!r}."
        ) from None


def _name_of_code(code: Any) -> Any:
    """Name a function, a class or an object without attributes as `module:attribute`, by which it can be made again."""
    if code is None or isinstance(code, str):
        return code
    source = code if inspect.isclass(code) or inspect.isfunction(code) else type(code)
    if "<" in source.__qualname__ or (source is not code and getattr(code, "__dict__", True)):
        return f"<withheld {source.__name__.strip('<>')}>"
    return f"{source.__module__}:{source.__qualname__}"
