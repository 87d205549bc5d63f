"""The settings of a run. This module does not import torch."""

from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_type_hints

import numpy as np
import tyro
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from tjpo_gym.errors import InputError

DATASET_ENV = "tjpo_gym/Dataset-v0"
HEAD_WIDTH = 16
# With their names in the environment.
_OF_A_DATASET = {"dataset": "data"} | {name: name for name in ("prompt_column", "reward", "reward_weights", "tools")}
# A flag that takes text, where Python may also give the object itself.
_AS_TEXT = tyro.conf.arg(constructor=cast(type, str | None), help_behavior_hint="(default: None)")
# These decide what a model reads, and how its reply is read.
PROMPTING = (
    *("context", "system_prompt", "chat_template_kwargs", "chat_date", "prompt", "keep_rules", "history"),
    *("max_prompt_tokens", "reply_format", "require_thought", "lowercase_commands"),
)
# These change no result, or only its rounding.
FREE_TO_CHANGE = frozenset(
    {"device", "workers", "worker_timeout", "max_envs", "token_budget", "decode_batch_size", "gradient_checkpointing"}
    | {"checkpoint_every", "keep_checkpoints", "trackers", "transcript_every", "env_threads", "eval_before"}
    | {"engine", "engine_url", "sharding"}
)
# These change the rest of a run. A resume takes them all the same, since errors advise it, and says so.
CHANGEABLE_ON_RESUME = frozenset(
    {"iterations", "learning_rate", "warm_start_learning_rate", "max_prompt_tokens", "max_env_error_rate"}
)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Where the run is kept, and what it runs on."""

    out: Path | None = None
    """The run folder. By default, a new one under runs/."""
    overwrite: bool = False
    """Replace the run that is already in that folder."""
    resume: bool = False
    """Go on with the run in that folder, from its last checkpoint. The command then needs no other flag."""
    preset: Annotated[str | None, tyro.conf.Suppress] = None
    """The preset from which the command took these settings."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the training tasks and every sample."""
    device: str = "auto"
    """Such as cpu, cuda or cuda:1. By default, the best one present."""
    sharding: Literal["none", "fsdp"] = "none"
    """Under torchrun, fsdp shares the weights and the optimizer's state out among the processes."""
    engine: Literal["local", "vllm"] = "local"
    """What samples free-text replies: the trainer's own model, or a vLLM server."""
    engine_url: str = "http://127.0.0.1:8000"
    """That server's address. It must see the run folder under the same path."""


@dataclass(frozen=True, kw_only=True)
class EnvironmentConfig:
    """The environment, its prompts and its replies."""

    env: str = ""
    """A Gymnasium id. With module:Name-v0, the module is imported first, also from the current folder."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments of the environment, for training and evaluation."""
    dataset: Annotated[Any, _AS_TEXT] = None
    """Train on this file, folder or hub name of prompts, in place of an environment, and evaluate on its test split."""
    prompt_column: str | None = None
    """The dataset's column of prompts. By default prompt, or else messages, question or problem."""
    reward: Annotated[Any, _AS_TEXT] = None
    """The dataset's reward functions, each as module:attribute. They are called as TRL calls them."""
    reward_weights: tuple[float, ...] | None = None
    """A weight for each reward function. By default, 1."""
    tools: Annotated[Any, _AS_TEXT] = None
    """The dataset's tools, as module:attribute: a list of Python functions with type annotations."""
    context: Literal["prompt", "messages", "auto"] | None = None
    """One prompt a step, or the episode as a conversation. auto takes messages if the environment has tools.
    By default, auto for a dataset and prompt otherwise."""
    system_prompt: str | None = None
    """The start of the system message."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments of the chat template, such as enable_thinking=False."""
    reply_format: str | None = None
    """How the command is taken from a reply: tags, raw, boxed, tool-calls or module:function. auto takes tool-calls
    if the environment has tools, and else tags. By default, auto for a dataset and tags otherwise."""
    prompt: str | None = None
    """A template with any of {rules}, {task}, {history}, {observation}, {actions}, {request} and {info[KEY]}."""
    keep_rules: bool = True
    """Keep in the prompt the environment's system prompt, and its first observation if it has no rules and no task."""
    history: NonNegativeInt = 2
    """Past steps in the prompt."""
    max_prompt_tokens: PositiveInt | None = None
    """A longer prompt loses its oldest history, and then its middle. By default, what the model's context leaves."""
    chat_date: str = "2024-07-26"
    """The day that a chat template takes for today, so that prompts do not follow the clock."""
    replies: Literal["constrained", "free"] = "constrained"
    """Whether the model chooses among the admissible actions, or writes a thought and an action as free text."""
    max_reply_tokens: PositiveInt = 512
    """A free-text reply is cut off here."""
    invalid_penalty: NonNegativeFloat = 0.1
    """Taken off a step whose reply has no action, or whose command is rejected."""
    penalize_rejected: bool = True
    """Whether a well-formed reply whose command is rejected costs that penalty."""
    require_thought: bool = False
    """A free-text reply without a thought costs that penalty too."""
    lowercase_commands: bool = False
    """Execute the command of a free-text reply in lower case."""
    no_action_cost: NonNegativeFloat = 0.0
    """What a reply with no action pays besides the penalty. Set it to what the environment charges for a step."""
    request_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of training tasks that forbid one of their strategies, as the environment's intervention cases do."""
    requests_in_rl: bool = True
    """Whether RL has those tasks too, or only the warm start."""
    max_envs: PositiveInt | None = None
    """The most environments that a process has open at once. By default, as many as an iteration plays, up to 64
    groups, and at least one group of the evaluation."""
    workers: NonNegativeInt = 0
    """Processes for the environments. 0 runs them in the trainer's, which is fastest unless they are slow."""
    env_threads: NonNegativeInt = 0
    """Environments that each process steps at once, for those that wait on a server or a subprocess."""
    max_env_error_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Drop an episode whose environment raises or times out, until more than this share has been dropped."""
    worker_timeout: PositiveFloat = 600.0
    """Seconds after which a worker that is still in one reset or step counts as hung, and after which a dataset's
    tool gives the model an error."""


@dataclass(frozen=True, kw_only=True)
class AdvantageConfig:
    """The three terms of the advantage."""

    base_advantage: Literal["grpo", "gigpo"] = "gigpo"
    """The advantage to which the diversity credit is added."""
    normalize: Literal["mean", "mean_std"] = "mean_std"
    """Whether the base advantage is only centred, or also divided by its deviation."""
    gamma: Annotated[float, Field(ge=0, le=1)] = 0.95
    """The discount of GiGPO's step returns."""
    step_weight: NonNegativeFloat = 1.0
    """The weight of GiGPO's step term."""
    anchor: Literal["state", "observation"] = "state"
    """What makes steps comparable in that term: the true state where the environment tells it, or the observation."""
    diversity_weight: NonNegativeFloat = 0.5
    """The weight of TJPO's diversity credit. 0 leaves the base advantage as it is."""
    descriptor: str | None = None
    """One of the environment's, a template (commands, verbs, tools, words, transitions, visits, visits=KEY) or
    module:attribute. By default, the environment's first, or a template if it has none."""
    functional: Literal["pairwise", "determinantal"] = "pairwise"
    """How the diversity of a group is measured."""
    credit_on_routes: bool = False
    """Describe each episode with its loops erased, so that wasted moves earn no credit."""
    credit_among_successes: bool = False
    """Give the credit only among a group's successes, so that a new way to fail earns none."""
    ways: NonNegativeInt = 0
    """Put one of so many marks in each rollout's prompt, so that each mark can get a strategy of its own."""
    max_success_drop: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Tune the weight, from diversity_weight on, so that success stays this close to that of a run without the credit.
    That run is made first."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The model and its memory."""

    model: str | None = None
    """A Hugging Face causal model, by name or folder. By default, a tiny one is built."""
    trust_remote_code: bool = False
    """Run the model's own code, and any that a run folder names. This is never stored, so pass it again to resume."""
    tiny_layers: PositiveInt = 4
    """Layers of the tiny model."""
    tiny_width: PositiveInt = 64
    """Width of the tiny model, a multiple of 16."""
    lora_rank: NonNegativeInt = 0
    """Above 0, only a LoRA adapter of this rank is trained, on every linear layer."""
    lora_alpha: PositiveFloat | None = None
    """The adapter's output is scaled by this over its rank. By default, twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """Adapt only the layers of these names, such as q_proj v_proj, or the experts' weights, such as gate_up_proj."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Of the arithmetic. The weights that are trained stay in fp32."""
    gradient_checkpointing: bool = False
    """Saves memory by computing each layer again in the backward pass."""


@dataclass(frozen=True, kw_only=True)
class WarmStartConfig:
    """Supervised fine-tuning (SFT) before RL."""

    warm_start_steps: NonNegativeInt = 0
    """SFT updates, before RL."""
    warm_start_from: Literal["expert", "random"] = "expert"
    """Imitate the environment's expert, or teach only the format, from well-formed replies that are drawn at random."""
    warm_start_data: Path | None = None
    """Imitate this file instead: JSON lines with chats as `messages`, or the won episodes of an episodes.jsonl."""
    warm_start_noise: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """The chance of a random move in place of the expert's, so that the model also sees how to get back on its path."""
    warm_start_tasks: PositiveInt = 1000
    """Training tasks that are played for those updates, and for the tiny model's tokenizer."""
    warm_start_batch_size: PositiveInt = 64
    """Replies in each of those updates."""
    warm_start_learning_rate: PositiveFloat = 2e-3
    """The peak learning rate of those updates."""


@dataclass(frozen=True, kw_only=True)
class RLConfig:
    """Rollouts, the loss and the optimizer."""

    iterations: NonNegativeInt = 100
    """Rounds of playing and updating."""
    groups: PositiveInt = 32
    """Tasks in each iteration."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Episodes of each task."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature in training."""
    learning_rate: PositiveFloat = 3e-4
    """The peak learning rate of RL."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """Warmup and then a linear or a cosine decay to 0, or a constant rate with no warmup."""
    warmup_ratio: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of the run that the warmup takes."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled decay of all trained weights."""
    dynamic_sampling: bool = False
    """Drop groups with no advantage, and play more until there are enough, up to four times as many in all."""
    epochs: PositiveInt = 1
    """Passes over each iteration's mini-batches."""
    updates: PositiveInt = 1
    """Mini-batches into which each iteration's steps are cut, with one update for each."""
    minibatch_size: PositiveInt | None = None
    """The most steps in a mini-batch. There are as many more updates as that takes."""
    policy_loss: Literal["ppo", "gspo", "cispo"] = "ppo"
    """PPO clips each token's ratio, and GSPO the whole reply's. CISPO caps a weight, and keeps every gradient."""
    loss_aggregation: Literal["token", "sequence", "constant"] | None = None
    """The mean over all tokens, the mean of each reply's mean, or the sum by replies times max_reply_tokens.
    By default, sequence for GSPO and token otherwise."""
    clip: PositiveFloat = 0.2
    """How far a probability ratio may move from 1. GSPO's usual value is 3e-4."""
    clip_high: PositiveFloat | None = None
    """How far it may rise, if that differs. Usual values are 0.28 for PPO, 4e-4 for GSPO and 4 for CISPO."""
    dual_clip: float | None = None
    """The most that a ratio counts for where the advantage is negative."""
    importance_cap: PositiveFloat | None = None
    """Weigh each token's loss by the trainer's probability over the sampler's, up to this cap.
    By default, 2 with an engine other than the local one."""
    kl_weight: NonNegativeFloat = 0.0
    """The weight of the penalty on the KL divergence from the model with which RL starts."""
    entropy_weight: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    max_grad_norm: PositiveFloat = 1.0
    """Longer gradients are scaled down to this."""
    token_budget: PositiveInt = 4096
    """Tokens in a micro-batch, which is one forward pass. It bounds memory and changes results only by rounding."""
    decode_batch_size: PositiveInt = 64
    """Free-text replies that are decoded at once. It too bounds memory, and changes results only by rounding."""


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """The evaluations before, during and after RL."""

    eval_split: str | None = None
    """The environment's split for the evaluation. By default, the one that is trained on."""
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments of the environment that the evaluation adds or changes."""
    eval_tasks: PositiveInt = 512
    """The most tasks that the evaluation plays, evenly spaced over the environment's list."""
    eval_rollouts: PositiveInt = 8
    """Episodes of each of those tasks."""
    eval_temperature: NonNegativeFloat = 1.0
    """The sampling temperature in the evaluation. 0 takes the likeliest token."""
    eval_presence_penalty: NonNegativeFloat = 0.0
    """In the evaluation, taken off the logit of a token that the reply already has."""
    eval_repetition_penalty: PositiveFloat = 1.0
    """In the evaluation, divides the positive logit of a token that prompt or reply has, or multiplies a negative."""
    eval_every: NonNegativeInt = 0
    """Also evaluate after every so many iterations. 0 evaluates only before and after RL."""
    eval_before: bool = True
    """Evaluate before the warm start and before RL, to show what each adds."""


@dataclass(frozen=True, kw_only=True)
class LoggingConfig:
    """Checkpoints, trackers and transcripts."""

    checkpoint_every: PositiveInt = 10
    """Iterations between checkpoints. In the warm start, 20 updates count as one."""
    keep_checkpoints: PositiveInt = 2
    """Older ones are deleted."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where the metrics go, besides metrics.jsonl."""
    transcript_every: NonNegativeInt = 10
    """Add two episodes to transcripts.txt every so many iterations. 0 adds none."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(  # A dataclass takes its bases' fields from the last to the first.
    LoggingConfig,
    EvaluationConfig,
    RLConfig,
    WarmStartConfig,
    ModelConfig,
    AdvantageConfig,
    EnvironmentConfig,
    RunConfig,
):
    """The settings of a run. The fields of all sections are its keyword arguments, and flags of `tjpo train`."""

    def __post_init__(self) -> None:
        for name, validator in _VALIDATORS.items():
            try:
                object.__setattr__(self, name, validator.validate_python(getattr(self, name)))
            except ValidationError as error:
                fault = error.errors()[0]
                raise InputError(f"{name} must be {_expected(fault)}; got {fault['input']!r}.") from None
        try:
            date.fromisoformat(self.chat_date)
        except (TypeError, ValueError):
            raise InputError(f"chat_date must be a day, such as '2025-12-31'; got {self.chat_date!r}.") from None
        if self.reward_weights is not None:
            object.__setattr__(self, "reward_weights", np.atleast_1d(self.reward_weights).tolist())
        if given := {key: value for name, key in _OF_A_DATASET.items() if (value := getattr(self, name)) is not None}:
            if self.env not in ("", DATASET_ENV):
                raise InputError(
                    f"dataset, reward and tools are for {DATASET_ENV}, and env is {self.env!r}; leave one out."
                )
            # They are short for these settings, which alone are stored.
            settings = {
                "env": DATASET_ENV,
                "env_kwargs": self.env_kwargs | given,
                "eval_split": self.eval_split or "test",
            }
            for name, value in (settings | dict.fromkeys(_OF_A_DATASET)).items():
                object.__setattr__(self, name, value)
        is_dataset = self.env == DATASET_ENV
        object.__setattr__(self, "context", self.context or ("auto" if is_dataset else "prompt"))
        object.__setattr__(self, "reply_format", self.reply_format or ("auto" if is_dataset else "tags"))
        object.__setattr__(self, "replies", "free" if is_dataset else self.replies)  # It lists no actions.
        if self.context == "messages" and self.prompt:
            raise InputError(
                "a prompt template cannot act in a conversation; use system_prompt, or the context prompt."
            )
        if self.resume and (self.overwrite or not self.out):
            raise InputError("resume needs the run's folder as out, and cannot be combined with overwrite.")
        if not self.engine_url.startswith(("http://", "https://")):
            raise InputError(f"engine_url must be such as {RunConfig.engine_url}; got {self.engine_url!r}.")
        if self.dual_clip is not None and self.dual_clip <= 1:
            raise InputError(f"dual_clip must be above 1, or None; got {self.dual_clip}.")
        if self.lora_rank and not self.model:
            raise InputError("lora_rank needs a pretrained model to adapt; give one as model, or set lora_rank to 0.")
        if (self.lora_alpha or self.lora_targets) and not self.lora_rank:
            raise InputError("lora_alpha and lora_targets act only on a new adapter; set lora_rank too.")
        if self.warm_start_data and not self.warm_start_steps:
            raise InputError("warm_start_data needs warm_start_steps above 0.")
        if self.ways == 1:
            raise InputError("one way has no other to differ from; set ways to 2 or more, or to 0.")
        if self.ways > self.group_size:
            raise InputError(f"a group of {self.group_size} rollouts cannot train {self.ways} ways; raise group_size.")
        if self.tiny_width % HEAD_WIDTH:
            raise InputError(f"tiny_width must be a multiple of {HEAD_WIDTH}; got {self.tiny_width}.")
        if self.diversity_weight and self.group_size < 3:
            raise InputError(
                "the diversity credit needs a group_size of at least 3; raise it or set diversity_weight to 0."
            )

    @property
    def aggregation(self) -> str:
        """The loss aggregation that the settings amount to."""
        return self.loss_aggregation or ("sequence" if self.policy_loss == "gspo" else "token")

    @property
    def method(self) -> str:
        """The name of the algorithm that the settings amount to."""
        base = "GiGPO" if self.base_advantage == "gigpo" and self.step_weight else "GRPO"
        credit = " on routes" * self.credit_on_routes + " among successes" * self.credit_among_successes
        return f"TJPO on {base}{credit and ', credit'}{credit}" if self.diversity_weight else base


SECTIONS: tuple[Any, ...] = TrainConfig.__bases__[::-1]
# The others go as they are to Gymnasium, the environment or transformers, which check them.
_VALIDATORS = {
    name: TypeAdapter(hint, config=ConfigDict(allow_inf_nan=False))
    for name, hint in get_type_hints(TrainConfig, include_extras=True).items()
    if name not in ("env", "env_kwargs", "eval_env_kwargs", "eval_split", "model", *_OF_A_DATASET)
}


def _expected(fault: Any) -> str:
    """Say what pydantic expected, with the kind of number where it names only a bound."""
    if fault["type"].startswith("greater_than"):
        ((relation, bound),) = fault["ctx"].items()
        if isinstance(bound, int):
            return f"a whole number of at least {bound + (relation == 'gt')}"
        return f"a finite number {'of at least' if relation == 'ge' else 'above'} {bound:g}"
    return fault["msg"].removeprefix("Input should be ")
