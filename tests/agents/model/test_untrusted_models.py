import json
import shutil
from pathlib import Path

import pytest
import torch

from support import SOKOBAN, tjpo

QUICK = "--iterations 0 --warm-start-steps 0 --eval-tasks 1 --env-kwargs max_steps=1 --out run"


@pytest.fixture
def model(small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    return Path(shutil.copytree(small_model, "model"))


def test_a_pickle_in_place_of_the_weights_is_not_executed(model, capsys):
    class Marks:
        def __reduce__(self):
            return open, ("executed", "w")

    (model / "model.safetensors").unlink()
    torch.save({"weight": Marks()}, model / "pytorch_model.bin")
    assert tjpo(f"eval model --env {SOKOBAN}") == 2
    assert "no causal language model" in capsys.readouterr().err
    assert not Path("executed").exists()


def test_a_models_own_code_runs_only_on_request_and_a_run_does_not_remember_that(model, capsys):
    (model / "own.py").write_text(
        "from transformers import Qwen2Config, Qwen2ForCausalLM\n"
        "open('executed', 'w').close()\n"
        "class Config(Qwen2Config):\n    model_type = 'own'\n"
        "class Model(Qwen2ForCausalLM):\n    config_class = Config\n"
    )
    code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_bytes()) | code))
    assert tjpo(f"train tiny --env {SOKOBAN} --model model {QUICK}") == 2
    assert ("--trust-remote-code" in capsys.readouterr().err, Path("executed").exists()) == (True, False)
    assert tjpo(f"train tiny --env {SOKOBAN} --model model {QUICK} --trust-remote-code") == 0
    assert Path("executed").exists()
    assert "trust_remote_code" not in Path("run/config.json").read_text()
