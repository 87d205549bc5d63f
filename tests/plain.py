"""Constrained decoding and PPO with no shortcut: a forward pass for every token of every row."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tjpo_gym.agents.models import train_tokenizer

COMMANDS = ("go to cabinet 1", "go to cabinet 10", "go to desk 1", "look", "take the red cup", "take the red pen")
PROMPTS = ("You see a desk.", "You see a cabinet and a red cup on the desk.", "Hm")
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
LLAMA_SHAPE = SHAPE | {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
ARCHITECTURES = {
    "llama": ("llama", LLAMA_SHAPE),
    "llama-eager": ("llama", LLAMA_SHAPE | {"attn_implementation": "eager"}),
    "qwen2": ("qwen2", LLAMA_SHAPE),
    "qwen3": ("qwen3", LLAMA_SHAPE),
    "gpt2-with-dropout": ("gpt2", SHAPE | {"resid_pdrop": 0.5}),
    "mistral": ("mistral", LLAMA_SHAPE),
    "mistral-short-window": ("mistral", LLAMA_SHAPE | {"sliding_window": 8}),
    "gemma2-capped-logits": ("gemma2", LLAMA_SHAPE | {"final_logit_softcapping": 1.0}),
    "bloom-alibi": ("bloom", SHAPE),
    "mamba-recurrent": ("mamba", {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
}


def random_model(architecture="llama"):
    # "10" is not among the words, so its first token is that of "1".
    tokenizer = train_tokenizer([*PROMPTS, *(f"<action>{c.replace('10', '1')}</action>" for c in COMMANDS)])
    model_type, settings = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **settings)
    return AutoModelForCausalLM.from_config(config), tokenizer


def token_scores(policy, prompt, commands, reply):
    """The log-probability and entropy of each token of `reply` that had an alternative."""
    encode = policy.tokenizer.encode
    allowed = [encode(f"<action>{command}</action>", add_special_tokens=False) for command in commands]
    tokens, scores = encode(reply, add_special_tokens=False), []
    for length, token in enumerate(tokens):
        options = sorted({other[length] for other in allowed if other[:length] == tokens[:length]})
        if len(options) > 1:
            logits = policy.model(torch.tensor([[*policy.encode(prompt), *tokens[:length]]])).logits[0, -1]
            distribution = torch.distributions.Categorical(logits=logits[options] / policy.temperature)
            scores.append((distribution.logits[options.index(token)], distribution.entropy()))
    return scores


def ppo_loss(policy, rows, clip, entropy_weight):
    terms = []
    for prompt, commands, reply, old_log_probs, advantage in rows:
        for (log_prob, entropy), old in zip(token_scores(policy, prompt, commands, reply), old_log_probs, strict=True):
            ratio = (log_prob - old).exp()
            terms.append(min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage) + entropy_weight * entropy)
    return -torch.stack(terms).mean()


def take_gradient(model):
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return gradient
