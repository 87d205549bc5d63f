"""Puts a run's wrappers around an environment, so that it gives prompts and takes replies."""

from collections.abc import Iterator
from typing import Any

import gymnasium

from tjpo_gym.agents.config import DEFAULTS, TrainConfig
from tjpo_gym.agents.rendering.renderer import Renderer
from tjpo_gym.contract.conventions import StepLimit, is_dataset, is_program, state_of
from tjpo_gym.contract.registry import closed_on_error
from tjpo_gym.records import Info
from tjpo_gym.replies import ToolCalls
from tjpo_gym.wrappers import AnchorState, Conversation, HistoryPrompt, ParseAction, Ways
from tjpo_gym.wrappers.program_chat import ProgramChat


def wrap(
    bare: gymnasium.Env,
    config: TrainConfig,
    renderer: Renderer | None,
    **which_way: Any,
) -> gymnasium.Env:
    """Wrap an environment, innermost first. Without a `renderer`, a prompt has no limit."""

    def fits(prompt: str) -> bool:
        return not renderer or renderer.fits(env.tagged(prompt) if isinstance(env, Ways) else prompt)

    is_free = config.replies == "free"
    think = is_free and config.chat_template_kwargs.get("enable_thinking", config.think is not False)
    if is_dataset(bare):
        bare.set_wrapper_attr("tool_timeout", bare.get_wrapper_attr("tool_timeout") or config.worker_timeout)
        if renderer:
            bare.set_wrapper_attr("encoder", renderer)
    with closed_on_error(bare):
        env: gymnasium.Env = AnchorState(bare, key=state_of if config.anchor == "state" else "observation")
        env = ParseAction(
            env,
            reply_format=renderer.reply_format if renderer else config.reply_format,
            penalty=config.invalid_penalty,
            penalize_rejected=config.penalize_rejected,
            require_thought=config.require_thought and is_free,
            lowercase=config.lowercase_commands and is_free,
            no_action_cost=config.no_action_cost,
        )
        env = StepLimit(env)
        if is_program(bare):
            env = ProgramChat(env, system_prompt=config.system_prompt, fits=fits)
        elif config.context == "messages":
            env = Conversation(env, system_prompt=config.system_prompt, think=think, fits=fits)
        else:
            layout: dict[str, Any] = {"history": config.history, "template": config.prompt}
            layout["lists_rejected"] = bool(config.show_rejected)
            env = HistoryPrompt(env, think=think, keep_rules=config.keep_rules, fits=fits, **layout)
        if config.ways:
            env = Ways(env, config.ways, names=config.way_names, **which_way)
    return env


def idle_settings(
    config: TrainConfig, renderer: Renderer, prompt: str, info: Info, *, has_tools: bool
) -> Iterator[str]:
    """Say, from the first prompt as the model reads it, which settings cannot act as they were meant to."""
    if unused := [name for name in config.chat_template_kwargs if name not in renderer.template.own_source]:
        yield f"the model's chat template never reads {', '.join(unused)}."
    calls_tools = isinstance(renderer.reply_format, ToolCalls)
    keyword = renderer.reply_format.keyword
    if has_tools and calls_tools and config.context == "prompt":
        keyword = '"arguments"'
    if config.model and config.replies == "free" and keyword not in prompt and not config.warm_start_steps:
        yield f"the prompt never asks for {keyword}; put the format instruction into --prompt, as {{request}}."
    if has_tools and config.reply_format in ("tags", "boxed"):
        yield "the environment has tools, whose calls are read only under --reply-format tool-calls."
    if info["prompt_cut"]:
        yield "the first prompt is already too long, and loses its middle."
    is_watched = config.workers or config.env_threads or config.max_env_error_rate
    if config.worker_timeout != DEFAULTS["worker_timeout"] and not is_watched:
        yield "without workers or env_threads, worker_timeout limits only the calls of a dataset's tools."
