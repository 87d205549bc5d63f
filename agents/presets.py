"""Named settings that are known to train well. Whatever the user sets overrides them, and changes nothing else."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    description: str
    settings: dict[str, Any]


# GiGPO's published recipe, with the credit added.
_RECIPE: dict[str, Any] = dict(
    model="Qwen/Qwen2.5-1.5B-Instruct",
    replies="free",
    max_prompt_tokens=2048,
    anchor="observation",
    warm_start_learning_rate=1e-5,  # For those who add a warm start. The tiny model's would ruin a pretrained one.
    iterations=150,
    groups=16,
    learning_rate=1e-6,
    schedule="constant",
    minibatch_size=256,
    dual_clip=3.0,
    kl_weight=0.01,
    entropy_weight=0.001,
    token_budget=8192,
    decode_batch_size=256,
    eval_tasks=140,
    eval_temperature=0.4,
    eval_every=25,
    checkpoint_every=5,
)

# Lower case and a required thought would break tool calls, so only the two games get its rules for replies.
_GAME_RECIPE = _RECIPE | dict(
    functional="pairwise",
    context="prompt",
    reply_format="tags",
    penalize_rejected=False,
    require_thought=True,
    lowercase_commands=True,
)

# SmolLM2 in free text on a CPU. The warm start teaches it only the format, and RL does the rest.
_SMOL: dict[str, Any] = dict(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    replies="free",
    context="messages",  # Each turn extends the last, so the model reads it only once.
    think=False,
    max_reply_tokens=128,
    max_prompt_tokens=1024,
    # Standardised, the penalty for a rejected call would weigh as much as a win. The model would then give up the tools
    # that fail in the first turn before it has tried them in the second.
    normalize="mean",
    invalid_penalty=0.15,
    no_action_cost=0.05,
    lora_rank=16,
    warm_start_from="random",
    warm_start_steps=48,
    warm_start_tasks=300,
    warm_start_batch_size=8,
    warm_start_learning_rate=1e-3,
    credit_on_routes=True,
    iterations=48,
    groups=6,
    learning_rate=1.5e-4,
    schedule="cosine",
    warmup_ratio=0.03,
    minibatch_size=28,
    token_budget=1536,
    eval_tasks=32,
)

_SOKOBAN: dict[str, Any] = dict(
    env="tjpo_gym/Sokoban-v0", eval_split="test", descriptor="direction", functional="pairwise", normalize="mean"
)
_HELPDESK = dict(env="tjpo_gym/Helpdesk-v0", eval_split="test", descriptor="tools", credit_on_routes=True)

_SOKOBAN_TINY: dict[str, Any] = _SOKOBAN | dict(
    # Half of all levels take one or two moves and teach little, so only the evaluation plays those.
    env_kwargs={"outer_wall": False, "min_solution_length": 3},
    eval_env_kwargs={"min_solution_length": 1},
    # The board is the whole state, and a model without pretraining has no use for the rules.
    prompt="Board\n{observation}",
    history=0,
    diversity_weight=1.5,
    warm_start_steps=330,
    warm_start_tasks=3000,
    iterations=180,
    groups=48,
    learning_rate=4e-4,
)

_SOKOBAN_ROUTES = _SOKOBAN_TINY | dict(
    # Such levels are rare and slow to find, so training too plays a fixed list.
    env_kwargs=_SOKOBAN_TINY["env_kwargs"] | {"size": 7, "min_solutions": 3, "num_levels": 2400},
    eval_env_kwargs=_SOKOBAN_TINY["eval_env_kwargs"] | {"num_levels": 256},
    descriptor="spatial",
    diversity_weight=6.0,
    credit_on_routes=True,
    credit_among_successes=True,
    warm_start_steps=900,
    warm_start_tasks=4000,
    iterations=400,
    groups=32,
    learning_rate=8e-4,
)

_SOKOBAN_SMOL = _SOKOBAN | dict(
    env_kwargs={"outer_wall": False},
    # On a CPU every token counts, and a model this small gets nothing out of the rules.
    prompt="{observation}",
    history=0,
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    warm_start_steps=240,
    warm_start_tasks=2000,
    warm_start_batch_size=16,
    warm_start_learning_rate=1e-4,
    iterations=40,
    groups=16,
    learning_rate=1e-5,
    token_budget=1024,
    eval_tasks=256,
)

_ALFWORLD_TINY: dict[str, Any] = dict(
    env="tjpo_gym/ALFWorld-v0",
    eval_split="valid_unseen",
    # The notes say what has been searched, in far fewer tokens than the history would.
    prompt="{task}\n{info[notes]}",
    history=0,
    descriptor="location",
    functional="pairwise",
    tiny_layers=3,
    warm_start_steps=2500,
    warm_start_tasks=6000,
    iterations=80,
    groups=24,
    learning_rate=1.5e-4,
)

_ALFWORLD_FIXED = _ALFWORLD_TINY | dict(
    env_kwargs={"expert": "fixed", "max_steps": 30},  # A lost episode would take most of an iteration's time.
    eval_env_kwargs={"max_steps": 50},
    request_rate=0.25,
    diversity_weight=4.0,
    credit_on_routes=True,
    credit_among_successes=True,
    warm_start_steps=3000,  # After fewer, the model neither keeps to the expert's order nor reads a constraint.
    warm_start_tasks=8000,
    warm_start_noise=0.0,
    updates=2,
    learning_rate=5e-4,
)

_TINY: dict[str, Any] = dict(
    prompt="{task}\n{history}\n{observation}",
    # These three act only under the paper's functionals. Standardised, a shorter route stands a whole deviation ahead.
    diversity_weight=2.0,
    credit_on_routes=True,
    credit_among_successes=True,
    tiny_layers=2,
    warm_start_tasks=200,
    iterations=150,
    groups=16,
    learning_rate=1e-3,
    eval_tasks=128,
)

PRESETS = {
    "tiny": Preset("A tiny transformer on your --env, which needs only admissible actions.", _TINY),
    "smol": Preset(
        "SmolLM2-135M with LoRA on your --env or --dataset, in free text on a CPU.",
        _SMOL | dict(credit_among_successes=None),
    ),
    "llm": Preset("Qwen2.5-1.5B on your --env or --dataset, by GiGPO's recipe. It needs a GPU.", _RECIPE),
    "sokoban-tiny": Preset("A tiny transformer on 6 x 6 Sokoban, after SFT on an expert.", _SOKOBAN_TINY),
    "sokoban-routes": Preset("The same on 7 x 7 levels with three or more shortest solutions.", _SOKOBAN_ROUTES),
    "sokoban-smol": Preset("SmolLM2-135M on 6 x 6 Sokoban, choosing among the moves.", _SOKOBAN_SMOL),
    "sokoban-llm": Preset(
        "GiGPO's recipe on Sokoban.", _GAME_RECIPE | _SOKOBAN | dict(no_action_cost=0.1, groups=32, minibatch_size=64)
    ),
    "alfworld-tiny": Preset("A tiny transformer on ALFWorld, after SFT on an expert.", _ALFWORLD_TINY),
    "alfworld-fixed": Preset("The same from one fixed demonstration a task, with constraints.", _ALFWORLD_FIXED),
    "alfworld-llm": Preset(
        "GiGPO's recipe on ALFWorld.",
        _GAME_RECIPE | dict(env="tjpo_gym/ALFWorld-v0", eval_split="valid_seen", descriptor="location"),
    ),
    "helpdesk-smol": Preset(
        "SmolLM2-135M learns Helpdesk's tools in free text on a CPU.", _SMOL | _HELPDESK | dict(max_reply_tokens=32)
    ),
    "helpdesk-llm": Preset("GiGPO's recipe on Helpdesk.", _RECIPE | _HELPDESK),
}
