"""Decoding and PPO with no shortcut: a forward pass for every token of every row."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

from tjpo_gym.agents import TrainConfig
from tjpo_gym.agents.agent import make_policy
from tjpo_gym.agents.model import attention, linear, packed_model
from tjpo_gym.agents.model.packed_model import TREE_MODELS
from tjpo_gym.agents.model.tiny import train_tokenizer
from tjpo_gym.agents.sampling.engine import Decoding

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMMANDS = ("go to cabinet 1", "go to cabinet 10", "go to desk 1", "look", "take the red cup", "take the red pen")
PROMPTS = ("You see a desk.", "You see a cabinet and a red cup on the desk.", "Hm")
# They share a start of several lengths, and one is the start of another.
ALIKE = tuple(f"You see a desk. You see a {end}" for end in ("cup", "cup on the desk", "red pen", "red cup", "desk"))
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
LLAMA_SHAPE = SHAPE | {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
ARCHITECTURES = {
    "llama": ("llama", LLAMA_SHAPE),
    "llama-eager": ("llama", LLAMA_SHAPE | {"attn_implementation": "eager"}),
    "qwen2": ("qwen2", LLAMA_SHAPE),
    "qwen3": ("qwen3", LLAMA_SHAPE),
    "gpt2-with-dropout": ("gpt2", SHAPE | {"resid_pdrop": 0.5}),
    "gpt2-eager": ("gpt2", SHAPE | {"attn_implementation": "eager"}),
    "mistral": ("mistral", LLAMA_SHAPE),
    "mistral-short-window": ("mistral", LLAMA_SHAPE | {"sliding_window": 8}),
    "gemma2-capped-logits": ("gemma2", LLAMA_SHAPE | {"final_logit_softcapping": 1.0}),
    "bloom-alibi": ("bloom", SHAPE),
    "mamba-recurrent": ("mamba", {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
}
_COMMON = LLAMA_SHAPE | {"pad_token_id": 0}
_EXPERTS = {"num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_OWN = dict.fromkeys(("gpt_oss", "granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"), _EXPERTS)
_OWN |= {name: {"num_key_value_heads": 2} for name in ("gpt2", "gpt_neox")}
_LINEAR = {f"linear_{name}": size for name, size in (("key_head_dim", 8), ("value_head_dim", 8), ("num_key_heads", 2))}
_LINEAR |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4, "num_local_experts": 0}
_MAMBA |= {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32}
_UNEVEN = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 32}
_UNEVEN |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512}
# Each family that gets trees, and some of each kind that do not.
FAMILIES = {name: (name, _COMMON | _OWN.get(name, {})) for name in sorted(TREE_MODELS)} | {
    "falcon": ("falcon", SHAPE),
    "gemma4_text": ("gemma4_text", _COMMON | _UNEVEN),
    "granitemoehybrid": ("granitemoehybrid", _COMMON | _MAMBA | {"position_embedding_type": "rope"}),
    "lfm2": ("lfm2", _COMMON | {"layer_types": ["conv", "full_attention"]}),
    "mpt": ("mpt", {"d_model": 32, "n_layers": 2, "n_heads": 2, "initializer_range": 0.3}),
    "opt": ("opt", SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3}),
    "qwen3_5_text": ("qwen3_5_text", _COMMON | _LINEAR),
    "rwkv": ("rwkv", {"hidden_size": 16, "num_hidden_layers": 2}),
}


def random_model(architecture="llama"):
    # "10" is not among the words, so its first token is that of "1".
    tokenizer = train_tokenizer([*PROMPTS, *(f"<action>{c.replace('10', '1')}</action>" for c in COMMANDS)])
    model_type, shape = (FAMILIES | ARCHITECTURES)[architecture]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer) + 2, bos_token_id=0, eos_token_id=0, **shape)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # They start at 0, where leaving one out would not show.
            parameter.data.normal_(std=0.1)
    return model.to(DEVICE), tokenizer


def settings(**changes):
    return TrainConfig(
        **{"model": "given", "context": "prompt", "reply_format": "tags", "max_reply_tokens": 6} | changes
    )


def random_policy(architecture="llama", decoding=None, **changes):
    config = settings(**changes)
    policy = make_policy(*random_model(architecture), config)
    return policy.decoded_with(decoding or Decoding(temperature=config.temperature))


def next_logits(policy, prompt, written):
    tokens = torch.tensor([[*policy.renderer.encode_prompt(prompt), *written]], device=policy.model.device)
    logits, decoding = policy.model(tokens).logits[:, -1], policy.decoding
    # Each token once, or the processor's gradient would count it several times.
    logits = RepetitionPenaltyLogitsProcessor(float(decoding.repetition_penalty))(tokens.unique()[None], logits)[0]
    present = logits.new_tensor([token in written for token in range(len(logits))])
    return (logits - decoding.presence_penalty * present) / decoding.temperature


def token_scores(policy, prompt, commands, tokens):
    """The log-probability and entropy of each token that had an alternative. Without commands, the text is free."""
    encode, scores = policy.tokenizer.encode, []
    allowed = [encode(f"<action>{command}</action>", add_special_tokens=False) for command in commands or ()]
    tokens = encode(tokens, add_special_tokens=False) if isinstance(tokens, str) else list(tokens)
    for length, token in enumerate(tokens):
        options = sorted({other[length] for other in allowed if other[:length] == tokens[:length]})
        options = options or list(range(policy.model.config.vocab_size))
        if len(options) > 1:
            distribution = torch.distributions.Categorical(logits=next_logits(policy, prompt, tokens[:length])[options])
            scores.append((distribution.logits[options.index(token)], distribution.entropy()))
    return scores


def ppo_loss(policy, reference, rows, config):
    terms = []
    for prompt, commands, tokens, old_logprobs, advantage in rows:
        with torch.no_grad():
            at_start = token_scores(reference, prompt, commands, tokens)
        now = token_scores(policy, prompt, commands, tokens)
        for (logprob, entropy), (start, _), old in zip(now, at_start, old_logprobs, strict=True):
            ratio = (logprob - old).exp()
            gain = min(ratio * advantage, ratio.clamp(1 - config.clip, 1 + config.clip) * advantage)
            if advantage < 0 and config.dual_clip:
                gain = max(gain, config.dual_clip * advantage)
            kl = ((start - logprob).exp() - (start - logprob) - 1).clamp(max=10)
            terms.append(gain + config.entropy_weight * entropy - config.kl_weight * kl)
    return -torch.stack(terms).mean()


def take_gradient(model):
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])
    model.zero_grad()
    return gradient


def watch_passes(model):
    """The (rows, columns) of each forward pass from now on."""
    shapes = []

    def note(_, args, kwargs):
        shapes.append(tuple(kwargs.get("input_ids", *args).shape))

    model.register_forward_pre_hook(note, with_kwargs=True)
    return shapes


def use_cpu_kernels(monkeypatch):
    """Treat a small model as a large one, whatever the CPU."""
    monkeypatch.setattr(packed_model, "_WEIGHTS_WORTH_JOINING", 0)
    monkeypatch.setattr(linear, "_MIN_WEIGHTS", 0)
    monkeypatch.setattr(linear, "_MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(linear, "_is_mkl_slow", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(attention, "_BLOCK", 4)
    monkeypatch.setattr(attention, "SHORT_ROW", 16)
