import numpy as np
import pytest
import torch

from plain import COMMANDS, PROMPTS, ppo_loss, random_model, take_gradient
from tjpo_gym import Turn
from tjpo_gym.agents.loss import backward_policy_loss
from tjpo_gym.agents.policy import LanguagePolicy


def sampled_batch(policy):
    """Many repeats, with advantages of both signs and of zero, and some turns that leave no choice."""
    rng = np.random.default_rng(0)
    situations = [(prompt, commands) for prompt in PROMPTS for commands in (COMMANDS, COMMANDS[1:4], COMMANDS[:1])] * 6
    replies = policy.sampler()([Turn(prompt, {"admissible_actions": commands}, rng) for prompt, commands in situations])
    advantages = [0.0 if prompt == "Hm" else float(rng.normal()) for prompt, _ in situations]
    rows = [(*s, r.text, r.extra.log_probs, a) for s, r, a in zip(situations, replies, advantages, strict=True)]
    return [(reply.extra, advantage) for reply, advantage in zip(replies, advantages, strict=True)], rows


@pytest.mark.parametrize("token_budget", [1, 4096])
@pytest.mark.parametrize("entropy_weight", [0, 0.3])
def test_merged_rows_give_the_plain_loss_and_gradient_where_clipping_acts(token_budget, entropy_weight):
    policy = LanguagePolicy(*random_model(), temperature=2, token_budget=token_budget)
    batch, rows = sampled_batch(policy)
    for parameter in policy.model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)

    metrics = backward_policy_loss(policy, batch, clip=0.1, entropy_weight=entropy_weight)
    gradient = take_gradient(policy.model)
    expected = ppo_loss(policy, rows, 0.1, entropy_weight)
    expected.backward()
    assert abs(expected - ppo_loss(policy, rows, 100, entropy_weight)) > 1e-3
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert (gradient - take_gradient(policy.model)).norm() < 1e-4 * gradient.norm()
    assert metrics["merged_rows"] == len({row[:3] for row in rows if entropy_weight or row[4]})


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
@pytest.mark.parametrize("architecture", ["llama", "gpt2-with-dropout"])
def test_the_ratio_is_one_before_the_first_update(architecture, temperature):
    policy = LanguagePolicy(*random_model(architecture), temperature=temperature)
    batch = [(sample, 1.0) for sample, _ in sampled_batch(policy)[0]]
    assert backward_policy_loss(policy, batch, clip=0.2, entropy_weight=0)["loss"] == pytest.approx(-1, abs=1e-5)


def test_a_batch_of_ties_costs_nothing():
    policy = LanguagePolicy(*random_model())
    batch = [(sample, 0.0) for sample, _ in sampled_batch(policy)[0]]
    assert backward_policy_loss(policy, batch, clip=0.2, entropy_weight=0) == {"loss": 0, "merged_rows": 0}
    assert all(parameter.grad is None for parameter in policy.model.parameters())
