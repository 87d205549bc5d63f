from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from plain import ALIKE, COMMANDS, DEVICE, ppo_loss, random_policy, settings, take_gradient, watch_passes
from tjpo_gym import Turn
from tjpo_gym.agents import trainer
from tjpo_gym.agents.agent import make_policy
from tjpo_gym.agents.model.pretrained import load_pretrained
from tjpo_gym.agents.model.reference import Reference
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.optim.optimizer import make_adam
from tjpo_gym.agents.policy.base import Sample
from tjpo_gym.agents.run.monitor import update_metrics
from tjpo_gym.agents.trainer import kl_penalty, policy_loss, update_policy

RECIPE = {"clip": 0.1, "dual_clip": 1.2, "kl_weight": 0.4, "entropy_weight": 0.3}


@pytest.fixture
def gradients(monkeypatch):
    """The gradient of each update, before it is clipped."""
    seen, clip = [], trainer.clip_gradients

    def note(model, limit):
        if trained := [parameter for parameter in model.parameters() if parameter.grad is not None]:
            seen.append(torch.cat([parameter.grad.flatten() for parameter in trained]))
        return clip(model, limit)

    monkeypatch.setattr(trainer, "clip_gradients", note)
    return seen


def sampled_steps(policy, free):
    """Many repeats, with advantages of both signs and of zero, and some turns that leave no choice."""
    rng = np.random.default_rng(0)
    situations = [(p, c) for p in ("Hm", *ALIKE[:2]) for c in ([None] if free else [COMMANDS, COMMANDS[:1]])] * 6
    turns = [Turn(p, {"admissible_actions": c}, np.random.default_rng(rng.integers(3))) for p, c in situations]
    samples = [reply.extra for reply in policy.sampler()(turns)]
    advantages = [0.0 if prompt == "Hm" else float(rng.normal()) for prompt, _ in situations]
    rows = [(*s, x.reply.tokens, x.logprobs, a) for s, x, a in zip(situations, samples, advantages, strict=True)]
    return list(zip(samples, advantages, strict=True)), rows


def learn(policy, steps, config=None, **changes):
    """Makes one iteration's updates, and returns their metrics."""
    config = config or settings(**changes)
    reference, optimizer = (
        Reference(policy.model) if config.kl_weight else None,
        make_adam(policy.model, config.learning_rate),
    )
    updates = update_policy(policy, reference, optimizer, steps, 0, config, DataParallel(torch.device(DEVICE)))
    return update_metrics(updates, config)


def check_against_plain_updates(make, config, gradients):
    """The second of two equal mini-batches is off-policy, so that clipping and KL act."""
    policy, plain, reference = make(), make(), make()
    steps, rows = sampled_steps(policy, config.replies == "free")
    metrics = learn(policy, steps * 2, config)

    losses = []
    for gradient in gradients:
        loss = ppo_loss(plain, reference, rows, config)
        loss.backward()
        losses.append(loss.item())
        assert (gradient - take_gradient(plain.model)).norm() < 2e-4 * gradient.norm()
        if len(losses) == 1:
            stepped = make()
            learn(stepped, steps, replace(config, updates=1))
            del gradients[2:]
            plain.model.load_state_dict(stepped.model.state_dict())
    assert len(losses) == 2
    assert metrics["loss"] == pytest.approx(np.mean(losses), abs=1e-4)
    return metrics, plain, reference, rows


@pytest.mark.parametrize("replies", ["constrained", "free"])
@pytest.mark.parametrize(
    "changes", [{"clip": 0.1}, RECIPE, RECIPE | {"token_budget": 1}], ids=["ppo", "recipe", "recipe-cut-up"]
)
def test_merged_rows_give_the_plain_loss_and_gradient(replies, changes, gradients, joining):
    changes = changes | {"replies": replies, "temperature": 2.0, "max_reply_tokens": 3}
    config = settings(updates=2, learning_rate=0.03, schedule="constant", **changes)
    metrics, plain, reference, rows = check_against_plain_updates(lambda: random_policy(**changes), config, gradients)

    loss = ppo_loss(plain, reference, rows, config)
    for name, off in {"clip": 100.0, "dual_clip": None, "kl_weight": 0.0, "entropy_weight": 0.0}.items():
        if name in changes:
            assert abs(loss - ppo_loss(plain, reference, rows, replace(config, **{name: off}))) > 1e-4, name
    distinct = {row[:3] for row in rows if row[3] and (config.kl_weight or row[4])}
    assert metrics["merged_rows"] == len(distinct) < len(rows) / 2
    assert 0 < metrics["clip_fraction"] <= 0.5
    assert metrics["sampler_gap"] < 1e-5
    if config.kl_weight:
        kl = (loss - ppo_loss(plain, reference, rows, replace(config, kl_weight=0.0))).item() / config.kl_weight
        assert metrics["kl"] == pytest.approx(kl / 2, abs=1e-4)


@pytest.mark.parametrize("warmed", [False, True])
def test_lora_with_checkpointing_gives_the_plain_gradient_and_keeps_its_start(small_model, gradients, warmed):
    config = settings(updates=2, learning_rate=0.03, schedule="constant", replies="free", max_reply_tokens=3, **RECIPE)

    def make():
        model, tokenizer = load_pretrained(small_model, lora_rank=2)
        for name, parameter in model.named_parameters():
            if warmed and "lora_B" in name:
                parameter.data += 0.05
        return make_policy(model.to(DEVICE), tokenizer, replace(config, gradient_checkpointing=True))

    assert check_against_plain_updates(make, config, gradients)[0]["kl"] > 1e-3


@pytest.mark.parametrize("temperature", [0.4, 3])
@pytest.mark.parametrize("architecture", ["llama", "gpt2-with-dropout"])
@pytest.mark.parametrize("replies", ["constrained", "free"])
def test_sampler_and_trainer_agree_before_the_first_update(architecture, temperature, replies):
    policy = random_policy(architecture, temperature=temperature, replies=replies, gradient_checkpointing=True)
    metrics = learn(policy, [(sample, 1.0) for sample, _ in sampled_steps(policy, replies == "free")[0]])
    assert metrics["loss"] == pytest.approx(-1, abs=1e-5)
    assert metrics["sampler_gap"] < 1e-4


def test_a_sampler_that_is_far_off_is_reported_and_not_trusted(gradients):
    exact, off = random_policy(), random_policy()
    steps = sampled_steps(exact, False)[0]
    wrong = [(Sample(choice, tuple(value - 0.5 for value in values)), a) for (choice, values), a in steps]
    learn(exact, steps, updates=2)
    assert learn(off, wrong, updates=2)["sampler_gap"] == pytest.approx(0.5, abs=1e-4)
    torch.testing.assert_close(gradients[:2], gradients[2:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2-eager", "bloom-alibi"])
def test_bf16_keeps_fp32_weights_and_gives_nearly_the_same_gradient(architecture, gradients):
    low = random_policy(architecture, replies="free", precision="bf16", gradient_checkpointing=True)
    steps = sampled_steps(low, True)[0]
    assert learn(low, steps)["clip_fraction"] == 0
    assert 1e-4 < learn(random_policy(architecture, replies="free"), steps)["sampler_gap"] < 0.2
    assert {parameter.dtype for parameter in low.model.parameters()} == {torch.float32}
    assert torch.cosine_similarity(*gradients, dim=0) > 0.98


@pytest.mark.parametrize("excess", [5.0, 200.0])
def test_a_token_that_has_become_very_unlikely_cannot_take_over_the_update(excess):
    logprobs = torch.tensor([-excess - 1], requires_grad=True)
    (penalty,) = kl_penalty(logprobs, torch.tensor([-1.0]))
    assert (penalty.item(), torch.autograd.grad(penalty, logprobs)[0].item()) == (10, 0)


def test_the_clipped_loss_by_hand():
    old, ratios = torch.full((4,), -2.0), torch.tensor([0.5, 1.1, 1.5, 4.0])
    advantages, config = torch.tensor([[2.0] * 4, [-1.0] * 4]), settings(clip=0.2, dual_clip=3.0)
    expected = torch.tensor([[-1.0, -2.2, -2.4, -2.4], [0.8, 1.1, 1.5, 3.0]])
    torch.testing.assert_close(policy_loss(ratios.log(), old + ratios.log(), advantages, config), expected)


def test_the_importance_weight_acts_in_every_update(gradients):
    steps = sampled_steps(random_policy(), False)[0]
    too_sure = [(Sample(reply, tuple(value + np.log(2) for value in values)), a) for (reply, values), a in steps]
    learn(random_policy(), steps, updates=2, learning_rate=1e-9)
    learn(random_policy(), too_sure, updates=2, learning_rate=1e-9, importance_cap=2.0)
    torch.testing.assert_close([gradient / 2 for gradient in gradients[:2]], gradients[2:], atol=1e-4, rtol=0)


def test_under_lora_the_reference_copies_only_the_adapter(small_model):
    reference = Reference(load_pretrained(small_model, lora_rank=2)[0])
    assert {name.split(".")[-3] for name in reference.weights} == {"lora_A", "lora_B"}


def test_a_batch_of_ties_costs_nothing():
    policy = random_policy()
    steps = [(sample, 0.0) for sample, _ in sampled_steps(policy, False)[0]]
    shapes, before = watch_passes(policy.model), deepcopy(policy.model.state_dict())
    metrics = learn(policy, steps)
    assert (metrics["loss"], metrics["merged_rows"], metrics["sampler_gap"], shapes) == (0, 0, None, [])
    torch.testing.assert_close(policy.model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(("changes", "passes"), [({}, 1), ({"kl_weight": 0.1}, 2), ({"minibatch_size": 10}, 4)])
def test_there_is_no_pass_for_old_log_probabilities_and_none_for_an_unused_reference(changes, passes):
    policy = random_policy()
    steps, shapes = sampled_steps(policy, False)[0], watch_passes(policy.model)
    learn(policy, steps, **changes)
    assert (len(steps), len(shapes)) == (36, passes)
