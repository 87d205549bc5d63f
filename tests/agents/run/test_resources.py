import shutil
from types import SimpleNamespace

import pytest
from transformers import Qwen2Config

from plain import settings
from support import SOKOBAN, tjpo
from tjpo_gym.agents import evaluation, train
from tjpo_gym.agents.model.pretrained import load_pretrained
from tjpo_gym.agents.run import resources

SEVEN_BILLION = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
SMALL_RUN = {"env": SOKOBAN, "env_kwargs": {"max_steps": 2}, "prompt": "{observation}", "groups": 1, "eval_tasks": 2}


def test_a_model_that_cannot_fit_is_refused_from_its_config_with_flags_that_fit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(resources, "_host_memory", lambda: 24e9)
    Qwen2Config(num_attention_heads=28, num_key_value_heads=4, **SEVEN_BILLION).save_pretrained(tmp_path / "large")
    command = f"train sokoban-llm --model {tmp_path}/large --device cpu --out {tmp_path}/run"
    assert tjpo(command) == 2
    error = capsys.readouterr().err  # Its 7.616 billion weights take 20 bytes each.
    assert "take 152.3 GB in each process, which has 24.0 GB" in error
    assert "with --lora-rank 16, or with --sharding fsdp under torchrun, on 9 or more" in error
    assert not (tmp_path / "run").exists()
    assert tjpo(f"{command} --lora-rank 16") == 2
    assert "model.safetensors" in capsys.readouterr().err  # It got as far as loading.


@pytest.mark.parametrize("changes", [{"kl_weight": 0.1}, {"lora_rank": 4}])
def test_the_estimate_counts_the_real_weights_and_the_real_checkpoint(small_model, tmp_path, changes):
    config = settings(model=small_model, out=tmp_path, iterations=1, entropy_weight=0.1, **SMALL_RUN | changes)
    need = resources.estimate(config, resources._read_shape(small_model, config)[0])
    weights = list(load_pretrained(small_model, lora_rank=config.lora_rank)[0].parameters())
    copies = 5 if config.kl_weight else 4
    assert need.state == sum(one.nbytes * (copies if one.requires_grad else 1) for one in weights)
    files = [path.read_bytes() for path in train(config).glob("checkpoints/iteration-000001/*.safetensors")]
    tensors = sum(len(data) - 8 - int.from_bytes(data[:8], "little") for data in files)
    assert tensors == pytest.approx(need.checkpoint, rel=0.01)


def test_a_disk_that_is_too_small_is_refused_with_a_flag_that_fits(small_model, tmp_path, monkeypatch):
    config = settings(model=small_model, out=tmp_path / "run", iterations=3, checkpoint_every=1, **SMALL_RUN)
    need = resources.estimate(config, resources._read_shape(small_model, config)[0])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2.9 * need.checkpoint))
    with pytest.raises(ValueError, match=r"GB of disk.* Use --keep-checkpoints 1, or --lora-rank 16"):
        train(config)
    assert train(settings(**vars(config) | {"keep_checkpoints": 1})).is_dir()


def test_an_evaluation_shows_its_progress_in_a_log(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(evaluation, "_SECONDS_IN_A_LOG", 0)
    assert tjpo(f"eval random --env {SOKOBAN} --env-kwargs max_steps=1 --tasks 2 --rollouts 3 --out {tmp_path}") == 0
    assert "Evaluation: 6 of 6 episodes, 6 steps\n" in capsys.readouterr().err
