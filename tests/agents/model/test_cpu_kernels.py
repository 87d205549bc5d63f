from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from plain import random_model, settings, take_gradient
from tjpo_gym.agents.agent import make_policy
from tjpo_gym.agents.model import attention, linear
from tjpo_gym.agents.model.reference import Reference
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
        calls["gathered"] += bool(blocks and blocks.keys is not None)
        return blocks

    monkeypatch.setattr("tjpo_gym.agents.model.packed_model._WEIGHTS_WORTH_JOINING", 0)
    monkeypatch.setattr(linear, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(linear, "_prepacked_forward", lambda *given: calls.update(["prepacked"]) or prepacked(*given))
    monkeypatch.setattr(attention, "_BLOCK", 4)
    monkeypatch.setattr(attention, "blocks_of", counted_blocks)
    return calls


def policy_and_untouched_model(architecture, adapter, **changes):
    model, tokenizer = random_model(architecture)
    if ADAPTERS[adapter]:
        model = get_peft_model(model, LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **ADAPTERS[adapter]))
    untouched = deepcopy(model.cpu()).eval()
    return make_policy(model, tokenizer, settings(replies="free", **changes)), untouched


def plain_logprobs(model, prompt, tokens):
    logprobs = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(dim=1)
    return logprobs[range(len(tokens)), tokens]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("architecture", "adapter"),
    [*(("qwen2", adapter) for adapter in ADAPTERS), *((name, "whole") for name in ("qwen3", "gpt2-with-dropout"))],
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
    assert used["gathered"]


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


def test_the_reference_keeps_its_own_adapter(used):
    policy, untouched = policy_and_untouched_model("llama", "lora")
    reference = Reference(policy.model)
    for weight in filter(lambda weight: weight.requires_grad, policy.model.parameters()):
        weight.data.zero_()
    with reference.swapped_in():
        torch.testing.assert_close(plain_logprobs(policy.model, (5,), (6, 7)), plain_logprobs(untouched, (5,), (6, 7)))
    assert not any(weight.any() for weight in policy.model.parameters() if weight.requires_grad)
