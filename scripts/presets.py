"""Named settings that are known to train well. Any flag overrides them."""

from tjpo_gym.agents import TrainConfig

PRESETS = {
    "sokoban-tiny": (
        "A tiny transformer on 6 x 6 Sokoban: minutes on a CPU, no download. "
        "For other boards: --env-kwargs size=7 boxes=2.",
        TrainConfig(
            env="tjpo_gym/Sokoban-v0",
            # Half of all levels take one or two moves and teach little, so only the evaluation plays those.
            env_kwargs={"outer_wall": False, "min_solution_length": 3},
            eval_env_kwargs={"min_solution_length": 1},
            eval_split="test",
            # The board is the whole state, and a model without pretraining has no use for the rules.
            prompt="Board\n{observation}",
            history=0,
            normalize="mean",
            descriptor="direction",
            diversity_weight=1.5,
            warm_start_steps=330,
            warm_start_tasks=3000,
            iterations=180,
            groups=48,
            learning_rate=4e-4,
        ),
    ),
    "alfworld-tiny": (
        "A tiny transformer on ALFWorld's games, which `alfworld-download` fetches: under 20 minutes on a CPU.",
        TrainConfig(
            env="tjpo_gym/ALFWorld-v0",
            eval_split="valid_unseen",
            # The notes say what has been searched, in far fewer tokens than the history would.
            prompt="{task}\n{info[notes]}",
            history=0,
            descriptor="location",
            tiny_layers=3,
            warm_start_steps=2500,
            warm_start_tasks=6000,
            iterations=80,
            groups=24,
            learning_rate=1.5e-4,
        ),
    ),
}
