from copy import deepcopy

import pytest
import torch
from transformers import get_cosine_schedule_with_warmup

from plain import settings
from support import SOKOBAN
from tjpo_gym.agents import train, trainer
from tjpo_gym.agents.optim.optimizer import lr_schedule, make_adam


def rates(optimizer, count, **schedule):
    scheduler, found = lr_schedule(optimizer, **schedule), []
    for _ in range(count):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


@pytest.fixture
def adam():
    return make_adam(torch.nn.Linear(1, 1), 2)


def test_the_learning_rate_warms_up_and_then_decays(adam):
    found = rates(adam, 100, total=100, done=0)
    assert [found[index] for index in (0, 1, 50, 99)] == pytest.approx([0.4, 0.8, 1, 0.02])


def test_the_schedule_follows_the_run_however_many_updates_an_iteration_has(adam):
    found = [rate for done, n in enumerate((1, 4, 2)) for rate in rates(adam, n, total=10, done=done, stride=1 / n)]
    assert found == pytest.approx([2, 1.8, 1.75, 1.7, 1.65, 1.6, 1.5])


def test_a_constant_rate_has_no_warmup(adam):
    assert set(rates(adam, 5, total=100, done=0, shape="constant")) == {2}


def test_the_cosine_schedule_is_that_of_transformers_but_for_a_first_step_above_zero(adam):
    ours, plain = rates(adam, 50, total=50, done=0, shape="cosine", warmup=0.2), make_adam(torch.nn.Linear(1, 1), 2)
    theirs = [2 * get_cosine_schedule_with_warmup(plain, 10, 50).lr_lambdas[0](step) for step in range(50)]
    assert ours == pytest.approx(theirs[1:11] + theirs[10:])


def test_weight_decay_is_that_of_adamw():
    layers = [torch.nn.Linear(3, 2)]
    layers.append(deepcopy(layers[0]))
    optimizers = (
        make_adam(layers[0], 0.1, 0.3),
        torch.optim.AdamW(layers[1].parameters(), 0.1, (0.9, 0.99), weight_decay=0.3),
    )
    for layer, optimizer in [*zip(layers, optimizers, strict=True)] * 2:
        layer(torch.ones(3)).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(layers[0].weight, layers[1].weight)


@pytest.mark.parametrize("spoil", [lambda loss: loss * float("inf"), lambda loss: loss + float("inf")])
@pytest.mark.parametrize(("warm_start", "iteration", "advice"), [(1, 0, "first update"), (0, 1, "lower the learning")])
def test_a_loss_or_gradient_that_is_not_finite_is_never_applied(
    tmp_path, monkeypatch, spoil, warm_start, iteration, advice
):
    loss, step, applied = trainer.policy_loss, torch.optim.Adam.step, []

    def spoiled(*arguments):
        return spoil(loss(*arguments)) if len(applied) == warm_start + iteration else loss(*arguments)

    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: applied.append(step(self)))
    monkeypatch.setattr(trainer, "policy_loss", spoiled)
    small = {"warm_start_tasks": 4, "warm_start_steps": warm_start, "tiny_layers": 1, "groups": 2, "eval_tasks": 1}
    with pytest.raises(FloatingPointError, match=f"not applied; .*{advice}"):
        train(settings(env=SOKOBAN, model=None, prompt="{observation}", out=tmp_path, **small))
    assert len(applied) == warm_start + iteration
