"""Writes an agent as a Hugging Face folder that stands alone: merged weights, its settings, an example and a card."""

import logging
from pathlib import Path
from typing import Any

import jinja2
from transformers import GenerationConfig

from tjpo_gym.agents.agent import Agent, load_agent
from tjpo_gym.agents.model.pretrained import save_pretrained
from tjpo_gym.agents.run import run_folder
from tjpo_gym.agents.run.run_folder import as_json, atomically, writing
from tjpo_gym.contract.replies import ACTION_END
from tjpo_gym.errors import InputError
from tjpo_gym.records import decision_points
from tjpo_gym.rollout.runner import GroupRunner
from tjpo_gym.wrappers.ways import mark_of

_EXAMPLE = "example.json"
_CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [tjpo-gym, reinforcement-learning, agent]
---

# An agent for {{ config.env or "a text environment" }}

It was trained with tjpo-gym, by {{ method }}. `{{ settings }}` has all settings of its run.
{% if config.ways %}
It has {{ config.ways }} ways. One of these lines at the end of the
{{ "first request" if config.context == "messages" else "prompt" }} asks for one: `{{ marks | join("`, `") }}`.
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

It writes free text, in the reply format `{{ config.reply_format }}`.
{% if example %}
`{{ example_file }}` has one turn of an episode: the `prompt` exactly as the model read it, and its `reply`.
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
output = model.generate(**inputs{{ ', stop_strings="%s", tokenizer=tokenizer' % stop if stop }})
reply = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])
```
{% endif %}
{% endif %}
"""


def export(source: str, out: Path, env: str | None, env_kwargs: dict[str, Any], *, trust_remote_code: bool) -> None:
    # Merged into bf16 weights, much of a small adapter would be rounded away.
    agent = load_agent(source, device="cpu", precision="fp32", trust_remote_code=trust_remote_code)
    policy, config, training = agent.policy, agent.config, run_folder.locate_model(source)[1] or {}
    example = _example(agent, env, env_kwargs) if config.replies == "free" else None
    model = policy.model.merge_and_unload() if hasattr(policy.model, "peft_config") else policy.model
    # The base model's own defaults, such as top-k, played no part in training.
    sampling = {"do_sample": True, "temperature": config.eval_temperature, "top_k": 0}
    model.generation_config = GenerationConfig(
        max_new_tokens=config.max_reply_tokens,
        eos_token_id=list(policy.stop_tokens) or None,
        pad_token_id=next(iter(policy.stop_tokens), None),
        repetition_penalty=config.eval_repetition_penalty,
        **sampling if config.eval_temperature else {},
    )
    card = jinja2.Template(_CARD, trim_blocks=True).render(
        config=config,
        method=training["method"],
        settings=run_folder.EXPORTED_CONFIG,
        marks=map(mark_of, range(config.ways)),
        example=example,
        example_file=_EXAMPLE,
        stop=policy.ends_with_action and ACTION_END,
    )
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    with atomically(out.absolute()) as folder:
        save_pretrained(
            model, policy.encode.template.tokenizer if "chat" in (example or ()) else policy.tokenizer, folder
        )
        (folder / "README.md").write_text(card, encoding="utf-8")
        for name, content in ((run_folder.EXPORTED_CONFIG, training), (_EXAMPLE, example)):
            if content:
                (folder / name).write_text(as_json(content, 2) + "\n", encoding="utf-8")


def _example(agent: Agent, env: str | None, env_kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Play an episode, and describe its last turn, which shows how earlier ones are laid out."""
    try:
        with GroupRunner(lambda: agent.wrap(agent.make_env(env, **env_kwargs)), group_size=1) as runner:
            (episode,) = runner.collect(agent, [0])[0].episodes
    except InputError as error:
        if env or env_kwargs:
            raise
        logging.getLogger(__name__).warning("Warning: the export has no example of a prompt, since %s", error)
        return None
    encode, observation = agent.policy.encode, decision_points(episode)[-1][0]
    chat = {"chat": found} if (found := encode.chat_of(observation)) else {}
    return {"prompt": encode.decode(encode(observation)), "reply": episode.steps[-1].reply} | chat
