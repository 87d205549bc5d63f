"""Loads a model as a policy, with the prompt and the decoding of its run."""

from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
from transformers import PreTrainedTokenizerBase

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.environments import wrap
from tjpo_gym.agents.model.devices import choose_device, memory_advice
from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.model.pretrained import checkpoint_layers, load_pretrained
from tjpo_gym.agents.policy.base import LanguagePolicy
from tjpo_gym.agents.policy.constrained import ConstrainedPolicy
from tjpo_gym.agents.policy.free_text import FreeTextPolicy
from tjpo_gym.agents.policy.prompts import PromptEncoder
from tjpo_gym.agents.run import run_folder
from tjpo_gym.agents.sampling.engine import Decoding
from tjpo_gym.contract.descriptor_names import find_reply_format
from tjpo_gym.errors import InputError
from tjpo_gym.hashing import derive_seed

_ROOM_FOR_A_COMMAND = 64


class Agent(NamedTuple):
    """A policy, and the settings under which it plays."""

    policy: LanguagePolicy
    config: TrainConfig

    def wrap(self, env: gymnasium.Env) -> gymnasium.Env:
        """Put the run's wrappers around a bare environment, so that it gives the prompts that the policy knows."""
        return wrap(env, self.config, self.policy.encode)


def load_agent(source: str, config: TrainConfig | None = None) -> Agent:
    """Load a run folder, a checkpoint or a Hugging Face model, to play as in the run's evaluation or in `config`'s."""
    name, training = run_folder.locate_model(source)
    if not (config := config or (run_folder.as_train_config(training) if training else None)):
        raise InputError(f"{source} belongs to no run, so it needs settings for its prompt.")
    config = replace(config, model=name, lora_rank=0, lora_alpha=None, lora_targets=(), gradient_checkpointing=False)
    with memory_advice("loading the model"):
        model, tokenizer = load_model(name, config)
        policy = make_policy(model.to(choose_device(config)), tokenizer, config)
    return Agent(policy.decoded_with(eval_decoding(config)), config)


def eval_decoding(config: TrainConfig) -> Decoding:
    return Decoding(config.eval_temperature, config.eval_presence_penalty, config.eval_repetition_penalty)


def load_model(name: str, config: TrainConfig) -> tuple[Any, PreTrainedTokenizerBase]:
    seed, bf16 = derive_seed("weights", config.seed), config.precision == "bf16"
    return load_pretrained(
        name,
        lora_rank=config.lora_rank,
        lora_alpha=config.lora_alpha,
        lora_targets=config.lora_targets,
        bf16=bf16,
        seed=seed,
        trust_remote_code=config.trust_remote_code,
    )


def make_policy(model: Any, tokenizer: PreTrainedTokenizerBase, config: TrainConfig) -> LanguagePolicy:
    """Make a constrained or a free-text policy of a model, as the settings say."""
    if config.gradient_checkpointing:
        checkpoint_layers(model)
    packed = PackedModel(
        model,
        token_budget=config.token_budget,
        bf16=config.precision == "bf16",
        conversations=config.context == "messages",
    )
    limit, embeddings = _prompt_limit(config, packed.context), model.get_input_embeddings().num_embeddings
    encode = PromptEncoder(tokenizer, limit, embeddings, config)
    reply_format = find_reply_format(config.reply_format)
    if config.replies == "constrained":
        return ConstrainedPolicy(packed, encode, reply_format)
    return FreeTextPolicy(
        packed, encode, reply_format, max_reply_tokens=config.max_reply_tokens, batch_size=config.decode_batch_size
    )


def _prompt_limit(config: TrainConfig, context: int | None) -> int | None:
    if context is None:
        return config.max_prompt_tokens
    reply = config.max_reply_tokens if config.replies == "free" else min(_ROOM_FOR_A_COMMAND, context // 8)
    if reply >= context:
        raise InputError(f"the model holds {context} tokens, which leaves none for a prompt; lower max_reply_tokens.")
    return min(config.max_prompt_tokens or context, context - reply)
