"""Train an agent from a preset, evaluate it, and show its solutions."""

from collections.abc import Sequence
from dataclasses import replace

import tyro

from tjpo_gym import agents
from tjpo_gym.errors import require_choice
from tjpo_gym.scripts.arguments import REGISTRY, Typed, flags_in, refuse_repeats
from tjpo_gym.scripts.presets import PRESETS


def main(arguments: Sequence[str]) -> None:
    config = parse(arguments)
    # Imported late, as they load SciPy and torch, which --help and a wrong flag should not wait for.
    from accelerate import PartialState
    from transformers.utils.logging import disable_progress_bar

    from tjpo_gym.scripts.summary import finish

    disable_progress_bar()
    folder = agents.train(config)
    if PartialState().is_main_process:
        finish(folder)
    PartialState().destroy_process_group()


def parse(arguments: Sequence[str]) -> agents.TrainConfig:
    if arguments and not arguments[0].startswith("-"):
        require_choice("the preset", arguments[0], PRESETS)
    refuse_repeats(arguments)
    config = tyro.extras.overridable_config_cli(
        PRESETS, prog="tjpo train", description=__doc__, args=arguments, registry=REGISTRY
    )
    preset = PRESETS[arguments[0]][1]
    if config.env != preset.env:  # What the preset says of its own game does not hold for another.
        untold = {"descriptor", "eval_split"} - set(flags_in(arguments))
        config = replace(config, **dict.fromkeys(untold))  # type: ignore[arg-type]
    return _keep_preset_arguments(config, preset)


def _keep_preset_arguments(config: agents.TrainConfig, preset: agents.TrainConfig) -> agents.TrainConfig:
    """A flag would replace a whole dict of the preset's. Keep those entries about which the user said nothing."""
    given, given_for_eval = (
        dict(values) if isinstance(values, Typed) else {} for values in (config.env_kwargs, config.eval_env_kwargs)
    )
    if config.env != preset.env:
        return replace(config, env_kwargs=given, eval_env_kwargs=given_for_eval)
    kept_for_eval = {name: value for name, value in preset.eval_env_kwargs.items() if name not in given}
    return replace(config, env_kwargs=preset.env_kwargs | given, eval_env_kwargs=kept_for_eval | given_for_eval)
