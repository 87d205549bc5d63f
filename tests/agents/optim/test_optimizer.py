import pytest
import torch

from tjpo_gym.agents.optim.optimizer import Optimizer


def test_the_learning_rate_rises_and_then_falls():
    optimizer = Optimizer(torch.nn.Linear(1, 1), learning_rate=2, updates=100, max_grad_norm=1)
    rates = [optimizer.step()["learning_rate"] for _ in range(100)]
    assert [rates[index] for index in (0, 1, 50, 99)] == pytest.approx([0.4, 0.8, 1, 0.02])


def test_the_schedule_follows_the_run_however_many_updates_share_a_round():
    optimizer = Optimizer(torch.nn.Linear(1, 1), learning_rate=2, updates=10, max_grad_norm=1)
    rates = [optimizer.step(1 / count)["learning_rate"] for count in (1, 4, 2) for _ in range(count)]
    assert rates == pytest.approx([2, 1.8, 1.75, 1.7, 1.65, 1.6, 1.5])


def test_without_a_number_of_updates_the_rate_is_constant():
    optimizer = Optimizer(torch.nn.Linear(1, 1), learning_rate=2, updates=None, max_grad_norm=1)
    assert {optimizer.step()["learning_rate"] for _ in range(5)} == {2}


def test_a_gradient_that_is_not_finite_is_never_applied():
    model = torch.nn.Linear(1, 1)
    weight = model.weight.item()
    model(torch.tensor([float("inf")])).backward()
    with pytest.raises(FloatingPointError, match="not applied"):
        Optimizer(model, learning_rate=1, updates=1, max_grad_norm=1).step()
    assert model.weight.item() == weight


def test_nor_is_the_finite_gradient_of_a_loss_that_is_not():
    model = torch.nn.Linear(1, 1)
    weight = model.weight.item()
    model(torch.ones(1)).backward()
    with pytest.raises(FloatingPointError, match="not applied"):
        Optimizer(model, learning_rate=1, updates=1, max_grad_norm=1).step(loss=float("inf"))
    assert model.weight.item() == weight
