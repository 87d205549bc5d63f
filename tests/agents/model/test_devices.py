import pytest
import torch

from plain import settings
from support import SOKOBAN
from tjpo_gym.agents import train
from tjpo_gym.agents.model.devices import choose_device, memory_advice
from tjpo_gym.agents.model.precision import uses_bf16


@pytest.mark.parametrize(
    ("present", "changes", "chosen"),
    [
        (None, {}, "cpu"),
        ("cuda", {}, "cuda"),
        ("cuda", {"device": "cpu"}, "cpu"),
        ("cuda", {"device": "cuda:1"}, "cuda:1"),
        ("mps", {}, "cpu"),
        ("mps", {"device": "mps"}, "mps"),
    ],
)
def test_the_device_is_the_best_one_present_unless_another_is_named(monkeypatch, present, changes, chosen):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: present and torch.device(present))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    assert choose_device(settings(**changes)) == torch.device(chosen)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_card_without_bf16_does_not_emulate_it_even_for_a_stored_run(monkeypatch, has_bf16):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16 or including_emulation)
    assert uses_bf16(settings(precision="bf16")) == has_bf16


@pytest.mark.parametrize(
    ("where", "advice"),
    [
        ("model.pretrained._load_whole", "loading the model; choose a smaller --model"),
        ("sampling.kv_cache._prefill", "sampling; lower --decode-batch-size"),
        ("trainer.micro_batches", "updating; lower --token-budget"),
    ],
)
def test_running_out_of_memory_names_the_flag_to_lower(monkeypatch, small_model, tmp_path, where, advice):
    monkeypatch.setattr(f"tjpo_gym.agents.{where}", lambda *_, **__: torch.empty(2**58))
    config = settings(env=SOKOBAN, model=small_model, out=tmp_path, prompt="Hm", replies="free", groups=1, eval_tasks=1)
    with pytest.raises(ValueError, match=f"out of memory while {advice}"):
        train(config)


def test_a_gpus_own_error_gets_the_advice_and_other_errors_do_not():
    with pytest.raises(ValueError, match="--token-budget"), memory_advice("updating"):
        raise torch.OutOfMemoryError
    with pytest.raises(RuntimeError, match="size"), memory_advice("updating"):
        torch.ones(2) + torch.ones(3)
