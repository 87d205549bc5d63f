import pytest
import torch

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


def test_without_a_total_the_rate_is_constant(adam):
    assert set(rates(adam, 5, total=None, done=3)) == {2}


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
