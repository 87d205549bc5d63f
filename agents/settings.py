"""Every setting of a run, by section, with its default. Each docstring is its help and its manual entry."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

HEAD_WIDTH = 16  # Of the tiny model.


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Where the run is kept, and what it runs on."""

    out: Path | None = None
    """The run folder. By default, a new one under runs/."""
    overwrite: bool = False
    """Replace the run that is already in that folder."""
    resume: bool = False
    """Go on with the run in that folder, from its last checkpoint. The command then needs no other flag."""
    preset: str | None = None
    """Named settings, which take the place of the defaults."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the training tasks and every sample."""
    device: str = "auto"
    """Such as cpu, cuda or cuda:1. By default, a CUDA GPU if there is one. A Mac gets its CPU."""
    sharding: Literal["none", "fsdp"] = "none"
    """Under torchrun, fsdp shares the weights and the optimizer's state out among the processes."""
    engine: Literal["local", "vllm"] = "local"
    """What samples free-text replies: the trainer's own model, or a vLLM server."""
    engine_url: str = "http://127.0.0.1:8000"
    """That server's address. It must see the run folder under the same path."""
    overlap: bool = True
    """With an engine, play the next groups during the update, so by weights that are one iteration old."""


@dataclass(frozen=True, kw_only=True)
class EnvironmentConfig:
    """The environment or the dataset."""

    env: str = ""
    """A Gymnasium id. With module:Name-v0, the module is imported first, also from the current folder."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments of the environment, for training and evaluation."""
    dataset: Any = None
    """Train on this file, folder or hub name of prompts, in place of an environment, and evaluate on its test split."""
    prompt_column: str | None = None
    """The dataset's column of prompts. By default prompt, or else messages, question or problem."""
    reward: Any = None
    """The dataset's reward functions, each as module:attribute. They are called as TRL calls them."""
    reward_weights: tuple[float, ...] | None = None
    """A weight for each reward function. By default, 1."""
    tools: Any = None
    """The dataset's tools, as module:attribute: typed Python functions, or a class whose methods are tools."""
    mcp: tuple[str, ...] | None = None
    """An MCP server with more tools for the dataset: its URL, or its command in quotes. Repeat it for several."""
    program: Any = None
    """Your agent, as module:function of (task, base_url, api_key). It returns the answer, or the reward itself."""


@dataclass(frozen=True, kw_only=True)
class PromptConfig:
    """What the model reads, and how its reply is read."""

    context: Literal["auto", "prompt", "messages"] = "auto"
    """One prompt a step, or the episode as a conversation. auto takes messages for an environment with tools."""
    system_prompt: str | None = None
    """The start of the system message."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments of the chat template, such as enable_thinking=False."""
    reply_format: Any = "auto"
    """tags, raw, boxed, tool-calls or a ReplyFormat as module:Class. auto takes tool-calls for tools, or else tags."""
    think: bool | None = None
    """Ask for a thought before a free reply's action. By default yes, unless a random warm start teaches none."""
    prompt: str | None = None
    """A template with any of {rules}, {task}, {history}, {observation}, {actions}, {request} and {info[KEY]}."""
    keep_rules: bool = True
    """False only in stored runs whose prompts had neither the environment's system prompt nor its first observation."""
    history: NonNegativeInt = 2
    """Past steps in the prompt."""
    show_rejected: bool | None = None
    """List rejected commands, and strike their objects out. By default, under outages in a prompt with no history."""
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
    """Charge that penalty for a well-formed reply whose command is rejected."""
    require_thought: bool = False
    """A free-text reply without a thought costs that penalty too."""
    lowercase_commands: bool = False
    """Execute the command of a free-text reply in lower case."""
    no_action_cost: NonNegativeFloat = 0.0
    """What a reply with no action pays besides the penalty. Set it to what the environment charges for a step."""


@dataclass(frozen=True, kw_only=True)
class RunnerConfig:
    """How environments are run."""

    max_envs: PositiveInt | None = None
    """The most environments that a process has open. By default, those of an iteration, up to 64 groups."""
    workers: NonNegativeInt = 0
    """Processes for the environments. 0 runs them in the trainer's, which is fastest unless they are slow."""
    env_threads: NonNegativeInt = 0
    """Environments that each process steps at once, for those that wait on a server or a subprocess."""
    max_env_error_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Drop an episode whose environment raises or times out, until more than this share has been dropped."""
    worker_timeout: PositiveFloat = 600.0
    """Seconds after which a worker's reset or step, a dataset's tool, or a program that asks nothing counts as hung."""


@dataclass(frozen=True, kw_only=True)
class AdvantageConfig:
    """The advantage, and the credit in it."""

    base_advantage: Literal["grpo", "gigpo"] = "gigpo"
    """The advantage to which the diversity credit is added."""
    normalize: Literal["mean", "mean_std"] = "mean_std"
    """Whether the base advantage is only centred, or also divided by its deviation. Coverage only centres."""
    gamma: Annotated[float, Field(ge=0, le=1)] = 0.95
    """The discount of GiGPO's step returns. Coverage has none, since it would charge a longer strategy."""
    step_weight: NonNegativeFloat = 1.0
    """The weight of GiGPO's step term."""
    anchor: Literal["state", "observation"] = "state"
    """What makes steps comparable in that term: the true state where the environment tells it, or the observation."""
    diversity_weight: NonNegativeFloat = 0.5
    """0 turns the credit and the replay off. Its size matters only to pairwise, determinantal and your own credit."""
    descriptor: str | None = None
    """The environment's own, commands, verbs, tools, words, transitions, visits, visits=KEY or module:attribute."""
    functional: Literal["coverage", "pairwise", "determinantal"] = "coverage"
    """coverage keeps every strategy that pays about the best. The other two are the paper's, and need a weight."""
    credit_on_routes: bool = False
    """For the paper's functionals, describe each episode with its loops erased, so that those earn no credit."""
    credit_among_successes: bool | None = False
    """Give their credit only among successes. None means yes, except under the descriptor tools."""
    credit: Any = None
    """Your tjpo_gym.credits.Credit, as module:Class, in place of TJPO's. diversity_weight multiplies its scores."""
    ways: NonNegativeInt = 0
    """The number of strategies that can be asked for. Each gets a tag in the prompt."""
    way_names: tuple[str | None, ...] = ()
    """The strategies that a pretrained model's tags name. Training finds them, and stores them with each model."""
    max_success_drop: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The success, or share of the range of returns, that coverage may give up for variety. By default, 0.03."""
    request_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of training tasks with a constraint, which forbids one strategy."""
    requests_in_rl: bool = True
    """Have those tasks in RL too, and not only in the warm start."""
    outage_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of training tasks in which one strategy's tool or command is down, unannounced. Try 0.25."""
    held_out_outages: tuple[str, ...] = ()
    """Never take these down in training, so that an evaluation shows whether a fallback carries over to them."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The model and its memory."""

    model: str | None = None
    """A Hugging Face causal model, by name or folder. By default, a tiny one is built."""
    trust_remote_code: bool = False
    """Run the model's own code, and any that a run folder names. This is never stored, so pass it again to resume."""
    tiny_layers: PositiveInt = 4
    """Layers of the tiny model."""
    tiny_width: Annotated[int, Field(gt=0, multiple_of=HEAD_WIDTH)] = 64
    """Width of the tiny model, a multiple of 16."""
    lora_rank: NonNegativeInt = 0
    """Above 0, only a LoRA adapter of this rank is trained, on every linear layer."""
    lora_alpha: PositiveFloat | None = None
    """The adapter's output is scaled by this over its rank. By default, twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """Adapt only the layers of these names, such as q_proj v_proj, or the experts' weights, such as gate_up_proj."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the arithmetic. Trained weights stay in fp32. `auto` is bf16 for a pretrained model, if the device has it."""
    gradient_checkpointing: bool | None = None
    """Saves memory by computing each layer again in the backward pass. By default, if the passes would not fit."""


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
    """What a mini-batch's loss is the mean over. By default, sequence for GSPO and token otherwise."""
    clip: PositiveFloat = 0.2
    """How far a probability ratio may move from 1. GSPO's usual value is 3e-4."""
    clip_high: PositiveFloat | None = None
    """How far it may rise, if that differs. Usual values are 0.28 for PPO, 4e-4 for GSPO and 4 for CISPO."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """The most that a ratio counts for where the advantage is negative."""
    importance_cap: PositiveFloat | None = None
    """Weigh a token's loss by the trainer's probability over the sampler's, up to this: 2 with an engine."""
    kl_weight: NonNegativeFloat = 0.0
    """The weight of the penalty on the KL divergence from the model with which RL starts."""
    entropy_weight: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    max_grad_norm: PositiveFloat = 1.0
    """Longer gradients are scaled down to this."""
    token_budget: PositiveInt = 4096
    """The most tokens in a forward pass, or fewer if memory is short. It changes results only by rounding."""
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
