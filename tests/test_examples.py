import importlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.constants import HF_HOME

import cleanrl_style
import rloo
from support import figures_in
from tjpo_gym import Episode, Group, Step
from tjpo_gym.agents import train

DOCS = Path(__file__).parent.parent / "docs"
GUIDE = (DOCS / "wrap-your-environment.md").read_text(encoding="utf-8")


def example(name, needs):
    pytest.importorskip(needs, reason="it comes with the extra `examples`")
    return importlib.import_module(name)


@pytest.mark.slow
def test_the_guide_goes_from_a_check_to_a_report_in_which_only_tjpo_keeps_several_routes(tmp_path):
    (tmp_path / "parcel.py").write_text(re.search(r"```py\n(.*?)```", GUIDE, re.DOTALL)[1])
    for line in "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)).splitlines():
        subprocess.run([Path(sys.executable).with_name("tjpo"), *line.split()[1:]], cwd=tmp_path, check=True)
    out = tmp_path / "runs" / "parcel"
    with_credit, without = (json.loads((out / run / "seed-0" / "eval.json").read_bytes()) for run in ("TJPO", "GiGPO"))
    assert min(with_credit["success"], without["success"]) >= 0.9
    assert without["distinct_strategies"] < 1.3 < 2.5 < with_credit["distinct_strategies"]
    assert "call_courier" in (out / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_dataset_guide_leads_to_a_report_of_tool_chains(pretrained_name, tmp_path):
    guide = (DOCS / "datasets.md").read_text(encoding="utf-8")
    code, rows, command = (re.search(rf"```{kind}\n(.*?)```", guide, re.DOTALL)[1] for kind in ("py", "json", "sh"))
    (tmp_path / "shop.py").write_text(code)
    (tmp_path / "tasks.jsonl").write_text(rows)
    arguments = command.replace("\\\n", "").split()[1:]
    try:
        snapshot_download(arguments[arguments.index("--model") + 1], allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    subprocess.run([Path(sys.executable).with_name("tjpo"), *arguments], cwd=tmp_path, check=True)
    figures = json.loads((tmp_path / "runs" / "shop" / "eval.json").read_bytes())
    assert (figures["held_out"], figures["success"] > 0) == (True, True)
    assert "count_item" in (tmp_path / "runs" / "shop" / "report.html").read_text(encoding="utf-8")


def test_the_embedding_descriptor_puts_paraphrases_nearer_than_other_reasoning(pretrained_name):
    descriptor = importlib.import_module("embedding_descriptor").Meaning()
    thoughts = (
        "Work backwards from the goal.",
        "Start at the end, and reason in reverse.",
        "Try every option in turn.",
    )
    try:
        one, alike, other = (
            descriptor(Episode("", "", {}, [Step("", "7", 1, {}, thought=thought)], True)) for thought in thoughts
        )
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    assert (len(one), np.linalg.norm(one)) == (len(descriptor.labels), pytest.approx(1))
    assert np.linalg.norm(one - alike) < np.linalg.norm(one - other)


def test_rloo_leaves_each_episode_out_of_its_own_baseline_and_trains(tmp_path):
    episodes = [Episode("", "", {}, [Step("", "", r, {}) for r in rewards], True) for rewards in ([1, 5], [0], [3])]
    assert [steps.tolist() for steps in rloo.rloo(Group("", episodes))] == [[4.5, 4.5], [-4.5], [0]]
    small = replace(rloo.CONFIG, warm_start_steps=1, warm_start_tasks=8, iterations=1, groups=4, out=tmp_path)
    folder = train(replace(small, eval_env_kwargs={"num_levels": 2}), advantage=rloo.rloo)
    assert json.loads((folder / "metrics.jsonl").read_bytes())["custom_advantage"] > 0


@pytest.mark.slow
def test_the_single_file_loop_learns_the_lake():
    successes = cleanrl_style.main(cleanrl_style.Args(iterations=50))
    assert successes[0] < 0.2 < 0.8 < successes[-1]


@pytest.mark.slow
def test_the_bonus_gives_stable_baselines_ppo_more_routes_at_like_success():
    sb3 = example("sb3_ppo", "stable_baselines3")
    without, with_bonus = sb3.main(sb3.Options()).values()
    assert with_bonus["distinct_routes"] > without["distinct_routes"] + 0.5
    assert with_bonus["success"] > without["success"] - 0.05 > 0.85


@pytest.mark.slow
def test_the_guide_to_fallbacks_runs_in_a_short_form(reference_data, pretrained_name, tmp_path, monkeypatch):
    guide = (DOCS / "fallbacks.md").read_text(encoding="utf-8")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", HF_HOME)
    for path in [*(DOCS.parent / "examples").glob("chinook*.py"), reference_data / "chinook" / "Chinook_Sqlite.sql"]:
        shutil.copy(path, tmp_path)
    short = "warm_start_steps = 24\neval_tasks = 4\neval_rollouts = 2\niterations = 2\ngroups = 2\n"
    (tmp_path / "shop.toml").write_text(re.search(r"```toml\n(.*?)```", guide, re.DOTALL)[1] + short)
    for line in "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)).splitlines():
        subprocess.run(line.split(), cwd=tmp_path, check=True)
    audit, before = (figures_in(tmp_path / "runs" / name) for name in ("audit", "before-down"))
    assert (audit["tool_use"][0]["name"], audit["after_errors"][0]["then"]) == ("get_album", "a reply with no call")
    album = before["by_category"]["blocked"]["get_album"]
    assert album["success"] < 0.5 < album["success_before"]
    assert "get_album" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_guide_to_programs_runs_in_a_short_form(pretrained_name, tmp_path, monkeypatch):
    guide = (DOCS / "programs.md").read_text(encoding="utf-8")
    source = Path(shutil.copy(DOCS.parent / "examples" / "parcels.py", tmp_path))
    assert re.search(r"```py\n(.*?)```", guide, re.DOTALL)[1] in source.read_text()
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.chdir(tmp_path)
    write, train, serve = map(str.split, re.search(r"```sh\n(.*?)```", guide, re.DOTALL)[1].splitlines())
    short = "--warm-start-steps 12 --warm-start-tasks 32 --iterations 1 --groups 2 --eval-tasks 2 --no-eval-before"
    for command in (write, train + short.split()):
        subprocess.run(command, check=True)
    (line,) = map(json.loads, Path("runs/parcels/metrics.jsonl").read_bytes().splitlines())
    assert line["steps"] > 16  # Some replies were calls, which the program answered.
    with subprocess.Popen([*serve, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            task = json.loads(Path("parcels.jsonl").read_bytes().splitlines()[0])
            assert runpy.run_path(str(source))["run"](task, server.stdout.readline().split()[-1], "none") in (0, 1)
        finally:
            server.terminate()
