import platform
import re
import shutil
import subprocess
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import Qwen2Config

from plain import settings
from support import SOKOBAN, tjpo
from throughput import SHAPES
from tjpo_gym.agents import TrainConfig, pipeline, train
from tjpo_gym.agents.model import devices
from tjpo_gym.agents.model.pretrained import load_pretrained
from tjpo_gym.agents.model.sizes import read_sizes
from tjpo_gym.agents.run import resources

SEVEN_BILLION = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
SMALL_RUN = {"env": SOKOBAN, "env_kwargs": {"max_steps": 2}, "prompt": "{observation}", "groups": 1, "eval_tasks": 2}


def test_a_model_that_cannot_fit_is_refused_from_its_config_with_a_cure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(resources, "_host_memory", lambda: 24e9)
    Qwen2Config(num_attention_heads=28, num_key_value_heads=4, **SEVEN_BILLION).save_pretrained(tmp_path / "large")
    command = f"train sokoban-llm --model {tmp_path}/large --device cpu --precision fp32 --out {tmp_path}/run"
    assert tjpo(command) == 2
    error = capsys.readouterr().err  # Its 7.616 billion weights take 20 bytes each, and the pass takes 1.1 GB.
    assert "take 153.4 GB in each process, which has 24.0 GB" in error
    assert "Use a smaller --model, or --sharding fsdp under torchrun on 11 or more" in error
    assert not (tmp_path / "run").exists()
    assert tjpo(f"{command} --lora-rank 16 --precision bf16") == 2
    assert "model.safetensors" in capsys.readouterr().err  # It got as far as loading.


@pytest.mark.parametrize("changes", [{"kl_weight": 0.1}, {"lora_rank": 4}])
def test_a_run_is_refused_at_the_size_of_its_real_tensors(small_model, tmp_path, changes, monkeypatch):
    config = settings(
        model=small_model, out=tmp_path, iterations=1, overwrite=True, entropy_weight=0.1, **SMALL_RUN | changes
    )
    weights = load_pretrained(small_model, lora_rank=config.lora_rank)[0].parameters()
    copies = 5 if config.kl_weight else 4
    memory = sum(one.nbytes * (copies if one.requires_grad else 1) for one in weights)
    assert resources.memory_needed(replace(config, token_budget=1), read_sizes(small_model, config.lora_rank)) == (
        pytest.approx(memory, rel=0.05)
    )
    monkeypatch.setattr(resources, "_host_memory", lambda: memory)
    with pytest.raises(ValueError, match="the optimizer's state and a short pass take"):
        train(config)

    monkeypatch.undo()
    files = [path.read_bytes() for path in train(config).rglob("*.safetensors") if "000000" not in str(path)]
    disk = sum(len(data) - 8 - int.from_bytes(data[:8], "little") for data in files)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0.98 * disk))
    with pytest.raises(ValueError, match=r"GB of disk.*--keep-checkpoints"):
        train(config)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))
    assert train(config).is_dir()


@pytest.mark.parametrize(
    ("mebibytes", "has_bf16", "advice", "passes"),
    [
        (81559, True, None, (8192, None)),
        (40960, True, None, (4096, True)),
        (24564, True, "--lora-rank 16 --learning-rate 1e-05", (4096, None)),
        (16376, True, "--lora-rank 16 --learning-rate 1e-05", (8192, True)),
        (15360, False, "--lora-rank 16 --learning-rate 1e-05", (4096, True)),
    ],
)
def test_the_recipe_fits_a_card_or_names_flags_with_which_it_does(
    mebibytes, has_bf16, advice, passes, tmp_path, monkeypatch
):
    monkeypatch.setattr(devices, "free_memory", lambda _: mebibytes * 2**20 - 0.5e9)
    monkeypatch.setattr(resources, "uses_bf16", lambda _: has_bf16)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e12))
    Qwen2Config(**SHAPES["random-qwen"]).save_pretrained(tmp_path)
    config = TrainConfig(preset="alfworld-llm")
    where = str(tmp_path), SimpleNamespace(rank=0, is_sharded=False, device=torch.device("cuda")), tmp_path
    if advice:
        with pytest.raises(ValueError, match=re.escape(f"Use {advice}, or")):
            resources.fit_resources(config, *where, has_engine=False)
        config = replace(config, lora_rank=16)
    fitted = resources.fit_resources(config, *where, has_engine=False)
    assert (fitted.token_budget, fitted.gradient_checkpointing) == passes
    long = replace(config, max_prompt_tokens=16384)  # Whatever the budget, one such prompt is a pass.
    assert resources.fit_resources(long, *where, has_engine=False).gradient_checkpointing


def test_a_run_frees_the_model_of_an_earlier_one_before_it_loads_its_own(small_model, tmp_path, monkeypatch):
    models, load = [], pipeline.load_model

    def noting(*arguments):
        assert not any(earlier() for earlier in models)
        model, tokenizer = load(*arguments)
        models.append(weakref.ref(model.model.norm))
        return model, tokenizer

    monkeypatch.setattr(pipeline, "load_model", noting)
    for name in "ab":
        train(settings(model=small_model, out=tmp_path / name, iterations=0, **SMALL_RUN))
    assert len(models) == 2


KEPT_MEGABYTES = """
import sys, psutil, torch
from tjpo_gym.agents import TrainConfig
from tjpo_gym.agents.run import resources

def held():
    return (psutil.Process().memory_info().rss - before) // 10**6

config, source = TrainConfig(preset="sokoban-smol", model=sys.argv[1], device="cpu"), sys.argv[1]
needed = resources.memory_needed(config, resources.read_sizes(source, config.lora_rank))
before = psutil.Process().memory_info().rss
for times in (1.9, 2.1, 1.9):
    resources._host_memory = lambda: times * needed
    with resources.reusing_memory(config, source):
        torch.ones(10**8)
        print(held())
    print(held())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_only_during_a_run_that_has_room_to_spare(small_model):
    output = subprocess.check_output([sys.executable, "-c", KEPT_MEGABYTES, small_model], text=True)
    assert [round(int(line) / 400) for line in output.split()] == [0, 0, 1, 0, 0, 0]
