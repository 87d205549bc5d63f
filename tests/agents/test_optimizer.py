import pytest
import torch

from tjpo_gym.agents.optimizer import Optimizer


def test_the_learning_rate_rises_and_then_falls():
    optimizer = Optimizer(torch.nn.Linear(1, 1), learning_rate=2, updates=100, max_grad_norm=1)
    rates = [optimizer.step()["learning_rate"] for _ in range(100)]
    assert [rates[index] for index in (0, 1, 50, 99)] == pytest.approx([0.4, 0.8, 1, 0.02])


def test_a_gradient_that_is_not_finite_is_never_applied():
    model = torch.nn.Linear(1, 1)
    weight = model.weight.item()
    model(torch.tensor([float("inf")])).backward()
    with pytest.raises(FloatingPointError, match="not applied"):
        Optimizer(model, learning_rate=1, updates=1, max_grad_norm=1).step()
    assert model.weight.item() == weight
