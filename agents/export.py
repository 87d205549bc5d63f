"""Writes an agent as a Hugging Face folder that stands alone: merged weights, its settings, an example and a card."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gymnasium
import jinja2
import numpy as np
import torch
from transformers import GenerationConfig

from tjpo_gym.agents.agent import Agent, load_agent
from tjpo_gym.agents.config import FREE_TO_CHANGE, PROMPTING, TrainConfig
from tjpo_gym.agents.model.pretrained import save_pretrained
from tjpo_gym.contract.conventions import listed_actions, max_steps_of, optional_attribute, system_prompt_of, tools_of
from tjpo_gym.errors import InputError, warn
from tjpo_gym.hashing import fingerprint
from tjpo_gym.probing.probe import example_call
from tjpo_gym.records import Info, Turn
from tjpo_gym.store import run_folder
from tjpo_gym.store.disk import as_json, flush, writing
from tjpo_gym.store.sharing import NOT_EXPORTED, secrets_in, without_secrets
from tjpo_gym.wrappers.ways import tag_of

_EXAMPLE = "example.json"
_KEPT = (
    *("method", "made_env_in_python", "env", "seed", "precision", "descriptor", "anchor", "ways", "way_names"),
    *PROMPTING,
    *("replies", "max_reply_tokens", "invalid_penalty", "penalize_rejected", "no_action_cost"),
    *("eval_split", "eval_tasks", "eval_rollouts", "eval_temperature", "eval_presence_penalty"),
    *("eval_repetition_penalty", "group_size", "diversity_weight"),
)
_NAME = re.compile(r"[\w-]+|[\w.,-]+:[\w.,:-]+")  # Of a choice, a game or a function, and of no file.
_CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [tjpo-gym, reinforcement-learning, agent]
---

# An agent for {{ config.env or "a text environment" }}

It was trained with tjpo-gym, by {{ method }}. `{{ settings }}` has the settings by which it is prompted.
{% if config.ways %}
It has {{ config.ways }} ways. One of these lines at the end of the
{{ "first user message" if config.context == "messages" else "prompt" }} asks for one: `{{ tags | join("`, `") }}`.
{% endif %}

```python
from tjpo_gym.agents import load

solutions = load("FOLDER").solve(env, seed=0)
```

{% if config.replies == "constrained" %}
**This agent needs `load`.** It was trained to choose among an environment's admissible actions, with all other tokens
masked. Under plain `generate()`, it will seldom write a valid reply.
{% else %}
## Without tjpo-gym

`tjpo serve FOLDER` serves it with training's prompt and parser.
It writes free text, in the reply format `{{ config.reply_format }}`.
{% if has_own_tools %}
Its chat template renders `apply_chat_template(messages, tools=...)` as training did, and its response template reads
its calls. So a server such as `transformers serve FOLDER` answers OpenAI's API with `tool_calls`.
{% endif %}
{% if example %}
`{{ example_file }}` has a `prompt` as the model reads it, with placeholders for a task, and its `reply`.
Lay your own prompts out in the same way.

```python
import json
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

model, tokenizer = AutoModelForCausalLM.from_pretrained("FOLDER"), AutoTokenizer.from_pretrained("FOLDER")
example = json.loads(Path("FOLDER", "{{ example_file }}").read_bytes())
{% if "chat" in example %}
inputs = tokenizer.apply_chat_template(**example["chat"], add_generation_prompt=True, return_tensors="pt")
{% else %}
inputs = tokenizer(example["prompt"], add_special_tokens=False, return_tensors="pt")
{% endif %}
output = model.generate(**inputs{{ ", stop_strings=%r, tokenizer=tokenizer" % stop if stop }})
reply = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])
```
{% endif %}
{% endif %}
"""
_TASKS_COMPARED = 16


def export(source: str, out: Path, env: str | None, env_kwargs: dict[str, Any], *, trust_remote_code: bool) -> None:
    # Merged into bf16 weights, much of a small adapter would be rounded away.
    agent = load_agent(source, device="cpu", precision="fp32", trust_remote_code=trust_remote_code)
    policy = agent.policy
    config = agent.config
    training = run_folder.locate_model(source)[1] or {}
    renderer = policy.renderer
    example = example_of(agent, env, env_kwargs) if config.replies == "free" and not config.has_program else None
    model = _merged(policy.model) if hasattr(policy.model, "peft_config") else policy.model
    # The base model's own defaults, such as top-k, played no part in training.
    sampling = {"do_sample": True, "temperature": config.eval_temperature, "top_k": 0}
    model.generation_config = GenerationConfig(
        max_new_tokens=config.max_reply_tokens,
        eos_token_id=list(renderer.stop_tokens) or None,
        pad_token_id=next(iter(renderer.stop_tokens), None),
        repetition_penalty=config.eval_repetition_penalty,
        **sampling if config.eval_temperature else {},
    )
    card = jinja2.Template(_CARD, trim_blocks=True).render(
        config=config,
        method=training["method"],
        settings=run_folder.EXPORTED_CONFIG,
        tags=[tag_of(way, config.way_names) for way in range(config.ways)],
        example=example,
        example_file=_EXAMPLE,
        stop=renderer.reply_format.stop,
        has_own_tools=config.context == "messages" and config.reply_format == "tool-calls",
    )
    with _filling(out) as folder:
        save_pretrained(model, renderer.template.tokenizer if renderer.has_template else policy.tokenizer, folder)
        (folder / "README.md").write_text(card, encoding="utf-8")
        run_folder.write_settings(folder / run_folder.EXPORTED_CONFIG, _settings(training))
        if example:
            secrets = run_folder.secrets_of(vars(config)) | set(secrets_in(env_kwargs))
            (folder / _EXAMPLE).write_text(without_secrets(as_json(example, 2), secrets) + "\n", encoding="utf-8")


def _merged(adapted: Any) -> Any:
    """Merge an adapter in. A head that shares the embedding's weights gets its own first, if either is adapted."""
    ends = [adapted.get_input_embeddings(), adapted.get_output_embeddings()]
    embedding, head = (getattr(layer, "base_layer", getattr(layer, "original_module", layer)) for layer in ends)
    if [embedding, head] != ends and head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        adapted.config.tie_word_embeddings = adapted.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload()


def _settings(training: dict[str, Any]) -> dict[str, Any]:
    """Keep the settings by which the agent is prompted and played. Of a user's arguments, that is no text."""
    shared = run_folder.shareable_settings(training | TrainConfig.from_stored(training).stored())
    settings = {name: shared[name] for name in _KEPT if name in shared}
    for name in ("env_kwargs", "eval_env_kwargs"):
        settings[name] = {key: _exported(key, value, shared["env"]) for key, value in shared[name].items()}
    # It stands for the rest, so that the report pools two exports only if they were trained alike.
    rest = {
        name: value for name, value in shared.items() if name not in {*FREE_TO_CHANGE, "seed", "preset", "way_names"}
    }
    return settings | {"training_hash": training.get("training_hash") or fingerprint(as_json(rest))}


def _exported(name: str, value: Any, env: str) -> Any:
    def is_harmless(part: Any) -> bool:
        if isinstance(part, list | tuple):
            return all(map(is_harmless, part))
        if isinstance(part, str):  # Only of our own environments is it known that a name is no data.
            return (name == "split" or env.startswith("tjpo_gym/")) and bool(_NAME.fullmatch(part))
        return part is None or isinstance(part, int | float)

    return value if is_harmless(value) else NOT_EXPORTED


@contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """Yield where to write the files, and then move them into `out`, which stays the link or the folder that it is."""
    with writing(out):
        out = out.resolve()
        is_new = not out.exists()
        out.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as partial:
                yield Path(partial)
                # The settings come last, so that a folder which has them is whole.
                for path in sorted(Path(partial).iterdir(), key=lambda path: path.name == run_folder.EXPORTED_CONFIG):
                    flush(path)
                    path.rename(out / path.name)
        finally:
            if is_new and not any(out.iterdir()):
                out.rmdir()


def example_of(agent: Agent, env: str | None, env_kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Lay out a second turn, which shows how earlier ones look, with a placeholder for all that is a task's own."""
    renderer = agent.policy.renderer
    try:
        with agent.make_env(env, **env_kwargs) as bare:
            blank = _Blank(bare)
            wrapped = agent.wrap(blank, way=0 if agent.config.ways else None)
            observation, info = wrapped.reset(seed=0)
            if max_steps_of(bare) > 1:
                with suppress(InputError):  # The user's reply format may not write replies.
                    observation, *_, info = wrapped.step(renderer.reply_format.write(blank.first_command))
    except InputError as error:
        if env or env_kwargs:
            raise
        warn(f"the export has no example of a prompt, since {error}")
        return None
    (reply,) = agent([Turn(observation, info, np.random.default_rng(0))])
    example: dict[str, Any] = {"prompt": renderer.decode(renderer.encode_prompt(observation)), "reply": reply.text}
    if renderer.has_template:
        chat = renderer.chat_of(observation)
        example["chat"] = {"conversation": [one.as_json() for one in chat.messages], "tools": list(chat.tools) or None}
    return example


class _Blank(gymnasium.Wrapper):
    """Has an environment's rules and tools, and placeholders for its tasks. The environment takes no step."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        system_prompts = set()
        rules = set()
        offers = set()
        for task_seed in range(_TASKS_COMPARED):
            _, info = self.env.reset(seed=task_seed)
            system_prompts.add(system_prompt_of(self.env))
            rules.add(str(optional_attribute(self.env, "rules") or ""))
            offers.add(listed_actions(info))
        # What all tasks share is part of the prompt's layout.
        if len(optional_attribute(self.env, "task_ids") or ()) == 1 and any(system_prompts):  # It may be the task's.
            system_prompts.clear()
        self.system_prompt = system_prompts.pop() if len(system_prompts) == 1 else "<system prompt>"
        self.rules = rules.pop() if len(rules) == 1 else "<rules>"
        self.earlier_messages = ()
        self._info = {key: _placeholder(key, value) for key, value in info.items()}
        self._info |= {"is_success": False, "action_valid": True}
        if "admissible_actions" in info:
            self._info["admissible_actions"] = offers.pop() if len(offers) == 1 else ("<command>",)
        self.first_command = next(iter(listed_actions(self._info)), "<command>")
        if tools := tools_of(self.env):
            self.first_command = example_call(tools[0], (), np.random.default_rng(0))
        return "<first observation>", self._info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        return "<next observation>", 0.0, False, False, self._info


def _placeholder(name: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _placeholder(key, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_placeholder(name, part) for part in value]
    return type(value)() if isinstance(value, int | float | np.number) else f"<{name}>"
