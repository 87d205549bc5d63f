"""Named settings that are known to train well. Any flag overrides them."""

from tjpo_gym.agents import TrainConfig

PRESETS = {
    "sokoban-tiny": (
        "A tiny transformer on 6 x 6 Sokoban: minutes on a CPU, no download. "
        "For other boards: --env-kwargs size=7 boxes=2.",
        TrainConfig(
            env="tjpo_gym/Sokoban-v0",
            eval_split="test",
            # The board is the whole state, and a model without pretraining has no use for the rules.
            prompt="{observation}",
            history=0,
            descriptor="direction",
            diversity_weight=1.0,
            warm_start_steps=300,
            warm_start_tasks=4000,
            iterations=150,
        ),
    ),
}
