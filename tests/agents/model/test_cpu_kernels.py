import os
import pickle
import re
import subprocess
import sys
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from plain import COMMANDS, PROMPTS, random_model, settings, take_gradient, use_cpu_kernels
from tjpo_gym import Turn
from tjpo_gym.agents.agent import make_policy
from tjpo_gym.agents.model import attention, linear
from tjpo_gym.agents.model.packed_model import TREE_MODELS, PackedModel
from tjpo_gym.agents.model.reference import Reference
from tjpo_gym.agents.model.sizes import read_sizes
from tjpo_gym.agents.policy.free_text import FreeTextReply
from tjpo_gym.agents.sampling.engine import Decoding, Request
from tjpo_gym.agents.sampling.local_engine import LocalEngine

ADAPTERS = {
    "whole": None,
    "lora": {"target_modules": "all-linear"},
    "some-layers": {"target_modules": ["q_proj"], "use_rslora": True},
    "dora": {"target_modules": "all-linear", "use_dora": True},
}


@pytest.fixture
def used(monkeypatch):
    """Treats a small model as a large one, and counts the calls of each kernel."""
    calls, blocks_of, prepacked = Counter(), attention.blocks_of, linear._prepacked_forward

    def counted_blocks(*arguments):
        blocks = blocks_of(*arguments)
        calls["gathered"] += isinstance(blocks, attention.Blocks)
        return blocks

    use_cpu_kernels(monkeypatch)
    monkeypatch.setattr(linear, "_prepacked_forward", lambda *given: calls.update(["prepacked"]) or prepacked(*given))
    monkeypatch.setattr(attention, "blocks_of", counted_blocks)
    return calls


def policy_and_untouched_model(architecture, adapter, **changes):
    model, tokenizer = random_model(architecture)
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):  # They start at 1, where leaving one out would not show.
            weight.data += 0.1 * torch.randn_like(weight)
    if ADAPTERS[adapter]:
        model = get_peft_model(model, LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **ADAPTERS[adapter]))
    untouched = deepcopy(model.cpu()).eval()
    return make_policy(model, tokenizer, settings(**{"replies": "free"} | changes)), untouched


def plain_logprobs(model, prompt, tokens):
    logprobs = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(dim=1)
    return logprobs[range(len(tokens)), tokens]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("architecture", "adapter"),
    [
        *(("qwen2", adapter) for adapter in ADAPTERS),
        *((name, "whole") for name in (*sorted(TREE_MODELS - {"qwen2"}), "gpt2-with-dropout")),
    ],
)
def test_wide_trees_give_the_stock_models_log_probabilities_and_gradients(architecture, adapter, checkpointing, used):
    policy, untouched = policy_and_untouched_model(architecture, adapter, gradient_checkpointing=checkpointing)
    rng = np.random.default_rng(0)
    replies = [
        FreeTextReply((start, 8, 9), tuple(rng.integers(10, 40, size=rng.integers(1, 8)).tolist()))
        for start, count in ((5, 13), (6, 16))
        for _ in range(count)
    ]
    for indices, logprobs, _ in policy.score(replies):
        plain = torch.cat([plain_logprobs(untouched, *replies[index]) for index in indices])
        torch.testing.assert_close(logprobs, plain, atol=1e-4, rtol=0)
        (logprobs.sum() + plain.sum()).backward()
    gradient = take_gradient(untouched)
    assert (gradient - take_gradient(policy.model)).norm() < 1e-4 * gradient.norm()
    assert bool(used["gathered"]) == (untouched.config._attn_implementation == "sdpa")  # Gemma 2's is eager.


@pytest.mark.parametrize("architecture", ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "gpt_oss"])
def test_a_mixture_that_was_saved_with_its_router_loss_on_is_scored_as_a_tree(architecture):
    policy, untouched = policy_and_untouched_model(architecture, "whole")
    policy.model.config.output_router_logits = True
    replies = [FreeTextReply((5, 6, 7), (10, 11, 12)), FreeTextReply((5, 6, 7), (12, 11, 10))]
    ((indices, logprobs, _),) = policy.score(replies)
    plain = torch.cat([plain_logprobs(untouched, *replies[index]) for index in indices])
    torch.testing.assert_close(logprobs, plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize("adapter", ["whole", "lora"])
def test_the_last_mlp_runs_only_on_the_tokens_that_are_scored(adapter):
    policy, _ = policy_and_untouched_model("qwen2", adapter)
    tokens = []
    for name, layer in policy.model.named_modules():
        if name.endswith(".mlp"):
            layer.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[:-1].numel()))
    list(policy.score([FreeTextReply((5, 6, 7, 8, 9), (10, 11))]))
    assert tokens == [6, 2]


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_each_new_engine_samples_from_the_present_weights_and_leaves_the_model_trainable(adapter, used):
    policy, untouched = policy_and_untouched_model("qwen2", adapter)
    requests = [Request((5, 8, 9, seed)[: 3 + seed % 2], seed << 100, Decoding(), 5) for seed in range(6)]
    for _ in range(2):
        completions = LocalEngine(policy.packed, policy.tokenizer, batch_size=4).complete(requests)
        for request, (tokens, logprobs) in zip(requests, completions, strict=True):
            assert logprobs == pytest.approx(plain_logprobs(untouched, request.prompt, tokens).tolist(), abs=1e-4)
        for model in (policy.model, untouched):
            plain_logprobs(model, (5, 8), (9, 10)).sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.02).step()
            model.zero_grad()
    assert used["prepacked"] or not torch.backends.mkldnn.is_available()


@pytest.mark.parametrize("adapter", ["whole", "lora"])
def test_each_new_constrained_sampler_has_the_present_weights(adapter, used):
    policy, _ = policy_and_untouched_model("qwen2", adapter, replies="constrained")
    turn = Turn(PROMPTS[0], {"admissible_actions": COMMANDS}, np.random.default_rng(0))
    for _ in range(2):
        (reply,) = policy.sampler()([turn])
        (scores,) = policy.score([reply.extra.reply])
        assert reply.extra.logprobs == pytest.approx(scores.logprobs.tolist(), abs=1e-4)
        scores.logprobs.sum().backward()
        torch.optim.SGD(policy.model.parameters(), lr=0.02).step()
    assert used["prepacked"] or not torch.backends.mkldnn.is_available()


@pytest.mark.parametrize("architecture", sorted(TREE_MODELS))
def test_the_gradient_in_bf16_is_that_of_the_stock_model_in_fp32_but_for_rounding(architecture, used):
    policy, untouched = policy_and_untouched_model(architecture, "whole", precision="bf16")
    replies = [FreeTextReply((5, 8, 9), (start, 11, 12, 13)) for start in range(14, 22)]
    for scores in policy.score(replies):
        scores.logprobs.sum().backward()
    sum(plain_logprobs(untouched, *reply).sum() for reply in replies).backward()
    assert torch.cosine_similarity(take_gradient(untouched), take_gradient(policy.model), dim=0) > 0.98


def test_a_cpu_without_onednn_such_as_a_macs_samples_and_scores_as_the_stock_model(used, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(linear, "_is_mkl_slow", lambda: False)
    policy, untouched = policy_and_untouched_model("llama", "lora")
    ((tokens, sampled),) = policy.local_engine().complete([Request((5, 8, 9), 1 << 100, Decoding(), 5)])
    (scores,) = policy.score([FreeTextReply((5, 8, 9), tokens)])
    plain = pytest.approx(plain_logprobs(untouched, (5, 8, 9), tokens).tolist(), abs=1e-4)
    assert (list(sampled), scores.logprobs.tolist(), used["prepacked"]) == (plain, plain, 0)


def bytes_kept_for_backward(model):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.base_model(torch.arange(5, 25)[None], use_cache=False)
    return sum(storage.nbytes() for storage in kept.values())


def test_each_norm_and_each_mlp_keeps_one_tensor_fewer_than_the_stock_one(used):
    policy, untouched = policy_and_untouched_model("llama", "whole")
    shape = untouched.config
    numbers = shape.num_hidden_layers * (2 * shape.hidden_size + shape.intermediate_size) + shape.hidden_size
    assert bytes_kept_for_backward(untouched) - bytes_kept_for_backward(policy.model) == 4 * 20 * numbers


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "phi3", "gemma3_text"])
def test_the_count_of_activations_bounds_what_a_pass_keeps(architecture, tmp_path):
    shape = {"hidden_size": 96, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        architecture, vocab_size=32, pad_token_id=0, num_hidden_layers=4, head_dim=24, **shape
    )
    config.save_pretrained(tmp_path)
    model = PackedModel(AutoModelForCausalLM.from_config(config)).model
    kept = bytes_kept_for_backward(model) - sum(weight.nbytes for weight in model.base_model.parameters())
    assert 0.6 < kept / (4 * 20 * read_sizes(str(tmp_path), 0).activations) < 1.1


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float, True), (torch.bfloat16, False), (torch.double, False)])
def test_a_model_with_our_layers_can_be_pickled_and_run_in_another_precision(dtype, autocast, used):
    policy, untouched = policy_and_untouched_model("qwen2", "whole")
    results = []
    for model in (policy.model, untouched):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            results.append(pickle.loads(pickle.dumps(model)).to(dtype)(torch.tensor([[5, 6, 7]])).logits)
        results[-1].sum().backward()
    torch.testing.assert_close(*results, atol=1e-6 if dtype == torch.double else 0.1, rtol=0)


def test_the_reference_keeps_its_own_adapter(used):
    policy, untouched = policy_and_untouched_model("llama", "lora")
    reference = Reference(policy.model)
    for weight in filter(lambda weight: weight.requires_grad, policy.model.parameters()):
        weight.data.zero_()
    with reference.swapped_in():
        torch.testing.assert_close(plain_logprobs(policy.model, (5,), (6, 7)), plain_logprobs(untouched, (5,), (6, 7)))
    assert not any(weight.any() for weight in policy.model.parameters() if weight.requires_grad)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_kernel_of_an_old_shape_is_let_go_and_that_of_a_recent_one_kept():
    program = """
import torch, tjpo_gym.agents.model.linear
for rows in [*range(1, 301), 250, 2]:
    torch.ops.mkldnn._linear_pointwise(torch.ones(rows, 8), torch.ones(8, 8), None, "none", [], "")
"""
    own = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    log = subprocess.check_output([sys.executable, "-c", program], env=own | {"ONEDNN_VERBOSE": "profile_create"})
    made = [int(rows) for rows in re.findall(rb"cache_miss,cpu,inner_product.*,mb(\d+)ic", log)]
    assert made == [*range(1, 301), 2]
