"""Builds the policy that a run starts from."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from tjpo_gym.agents import warm_start
from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.model import pretrained, tiny
from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.policy.base import LanguagePolicy, TokenizedReply
from tjpo_gym.agents.policy.constrained import ConstrainedPolicy
from tjpo_gym.agents.policy.free_text import FreeTextPolicy
from tjpo_gym.agents.policy.prompts import PromptEncoder
from tjpo_gym.agents.run.checkpoint import read_progress
from tjpo_gym.contract.conventions import admissible_actions
from tjpo_gym.errors import InputError
from tjpo_gym.hashing import derive_seed

_ROOM_FOR_A_COMMAND = 64


def starting_policy(
    config: TrainConfig, environments: Environments, device: torch.device, saved: Path | None = None
) -> tuple[LanguagePolicy, list[TokenizedReply]]:
    """A pretrained model, a tiny one or a `saved` checkpoint, and what its warm start is still to imitate."""
    seed, examples = derive_seed("weights", config.seed), []
    if name := saved or config.model:
        model, tokenizer = pretrained.load_pretrained(
            str(name),
            lora_rank=config.lora_rank,
            bf16=config.precision == "bf16",
            seed=seed,
            trust_remote_code=config.trust_remote_code,
        )
    else:
        examples = warm_start.gather_examples(config, environments)
        texts = warm_start.texts_of(examples)
        model, tokenizer = tiny.build_tiny(texts, layers=config.tiny_layers, width=config.tiny_width, seed=seed)
    policy = make_policy(model.to(device), tokenizer, config)
    environments.fits = policy.encode.fits
    # What would fail at the first step fails now, before a run folder has been replaced.
    prompt, info = environments.first_turn(environments.for_training)
    policy.encode(prompt)
    if info["prompt_cut"] == "prompt":
        raise InputError(
            "the first prompt is too long even without its observation; use a shorter prompt, "
            "or raise max_prompt_tokens as far as the model's context holds it and the reply."
        )
    if isinstance(policy, ConstrainedPolicy):
        policy.trie(admissible_actions(info))
    if config.warm_start_steps == (read_progress(saved).warm_start_steps if saved else 0):
        return policy, []
    # The tiny model's examples are older than its tokenizer, so their prompts have not been cut to fit.
    if not examples or not all(policy.encode.fits(example.prompt) for example in examples):
        examples = warm_start.gather_examples(config, environments)
    return policy, warm_start.sft_targets(policy, examples)


def make_policy(model: Any, tokenizer: PreTrainedTokenizerBase, config: TrainConfig) -> LanguagePolicy:
    if config.gradient_checkpointing:
        pretrained.checkpoint_layers(model)
    packed = PackedModel(model, token_budget=config.token_budget, bf16=config.precision == "bf16")
    limit, embeddings = _prompt_limit(config, packed.context), model.get_input_embeddings().num_embeddings
    encode = PromptEncoder(tokenizer, limit, embeddings, config.chat_date)
    if config.replies == "constrained":
        return ConstrainedPolicy(packed, encode)
    return FreeTextPolicy(packed, encode, max_reply_tokens=config.max_reply_tokens, batch_size=config.decode_batch_size)


def _prompt_limit(config: TrainConfig, context: int | None) -> int | None:
    if context is None:
        return config.max_prompt_tokens
    reply = config.max_reply_tokens if config.replies == "free" else min(_ROOM_FOR_A_COMMAND, context // 8)
    if reply >= context:
        raise InputError(f"the model holds {context} tokens, which leaves none for a prompt; lower max_reply_tokens.")
    return min(config.max_prompt_tokens or context, context - reply)
