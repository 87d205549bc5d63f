"""Runs this file as a script in one process and in two, with the variables that torchrun sets. The two also shard."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from plain import use_cpu_kernels
from tjpo_gym.agents import TrainConfig, load, train, trainer
from tjpo_gym.agents.model import activations, attention, linear
from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.sampling.local_engine import LocalEngine
from tjpo_gym.store.logs import read_metrics

pytestmark = pytest.mark.slow


def first_steps_only(group):
    """The steps with a gradient then share one prompt, which goes to one process."""
    return [[float(number)] + [0.0] * (len(episode.steps) - 1) for number, episode in enumerate(group.episodes)]


def no_gradient(group):
    return [[0.0] * len(episode.steps) for episode in group.episodes]


SMALL = {"tiny_layers": 1, "tiny_width": 16, "warm_start_tasks": 12, "iterations": 2, "eval_tasks": 5}
GAME = {"env": "tjpo_gym/Sokoban-v0", "env_kwargs": {"max_steps": 4}, "prompt": "{observation}", "groups": 3}
RECIPE = {"kl_weight": 0.5, "entropy_weight": 0.1, "dual_clip": 3.0, "minibatch_size": 40, "warm_start_steps": 2}
CASES = {
    "constrained": (RECIPE, None),
    "free": (RECIPE | {"replies": "free", "max_reply_tokens": 4, "eval_every": 1}, None),
    # A small budget gives the processes unequal numbers of micro-batches.
    "lora": (
        RECIPE | {"model": "free/model", "lora_rank": 2, "token_budget": 150, "gradient_checkpointing": True},
        None,
    ),
    "cpu-kernels": (RECIPE | {"model": "free/model", "replies": "free", "max_reply_tokens": 4}, None),
    "overlap": (RECIPE | {"model": "free/model", "replies": "free", "max_reply_tokens": 4, "iterations": 3}, None),
    "replay": ({"env": "worlds:Skills-v0", "env_kwargs": {}, "groups": 8, "iterations": 3, "updates": 2}, None),
    "one-without-rows": ({"groups": 1, "eval_tasks": 1}, first_steps_only),
    "all-without-rows": ({}, no_gradient),
}


class Engine:
    def update_weights(self, folder):
        model = AutoModelForCausalLM.from_pretrained(folder)
        self.complete = LocalEngine(
            PackedModel(model), AutoTokenizer.from_pretrained("free/model"), batch_size=8
        ).complete

    def complete(self, requests):
        raise AssertionError("no weights were sent")


def train_case(name, config, advantage):
    if name != "cpu-kernels":
        train(config, advantage=advantage, engine=Engine() if name == "overlap" else None)
        return
    kernels, calls = (linear._Product, activations._RMSNorm, activations._SwiGLU, attention._BucketAttention), Counter()
    with pytest.MonkeyPatch.context() as patch:
        use_cpu_kernels(patch)
        for kernel in kernels:
            patch.setattr(kernel, "backward", lambda *given, own=kernel.backward: calls.update([own]) or own(*given))
        train(config, advantage=advantage)
    assert len(calls) == 3 + torch.backends.mkldnn.is_available()


def play_all_cases(folder):
    os.chdir(folder)
    size, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    if size > 1:  # torchrun's usual store would listen on every interface.
        torch.distributed.init_process_group("gloo", (folder / "rendezvous").as_uri(), world_size=size, rank=rank)
    assert DataParallel(torch.device("cpu")).size == size
    all_reduce = DataParallel.all_reduce_gradients
    for name, (changes, advantage) in CASES.items():
        seen = {"gradients": [], "had_rows": []}

        def noting(self, model, seen=seen):
            seen["had_rows"].append(next(model.parameters()).grad is not None)
            all_reduce(self, model)
            seen["gradients"].append([p.grad if p.grad is None else p.grad.clone() for p in model.parameters()])

        DataParallel.all_reduce_gradients = noting
        train_case(name, TrainConfig(out=folder / name, device="cpu", **SMALL | GAME | changes), advantage)
        torch.save(seen, folder / f"{name}-{rank}.pt")
    DataParallel.all_reduce_gradients = all_reduce
    config = TrainConfig(out=folder / "resumed", device="cpu", resume=True, **SMALL | GAME | RECIPE)
    stop_and_resume(config)
    if size > 1:
        shard_all_cases(folder, rank)
        stop_one_process(replace(config, out=folder / "sharded-resumed", sharding="fsdp"), rank)


def shard_all_cases(folder, rank):
    learn, held = trainer.update_policy, {}

    def measuring(policy, reference, optimizer, *arguments):
        updates = learn(policy, reference, optimizer, *arguments)
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        tensors = [*policy.model.parameters(), *moments, *(reference.weights.values() if reference else ())]
        held[name] = sum(one.to_local().numel() for one in tensors) / sum(one.numel() for one in tensors)
        return updates

    trainer.update_policy = measuring
    for name, (changes, advantage) in (CASES | {"bf16": (CASES["lora"][0] | {"precision": "bf16"}, None)}).items():
        config = TrainConfig(out=folder / f"sharded-{name}", device="cpu", sharding="fsdp", **SMALL | GAME | changes)
        train_case(name, replace(config, checkpoint_every=1), advantage)
    trainer.update_policy = learn
    (folder / f"held-{rank}.json").write_text(json.dumps(held))


def stop_one_process(config, rank):
    """Only the second process gets SIGTERM, as another node's would, and in the second iteration's rollouts."""
    terms, calls = trainer.score_with_bonus, []

    def signalled(*arguments):
        calls.append(1)
        if rank and len(calls) == config.groups + 1:
            signal.raise_signal(signal.SIGTERM)
        return terms(*arguments)

    trainer.score_with_bonus = signalled
    train_through_an_interruption(config)


def stop_and_resume(config):
    """Every process gets SIGTERM in its first iteration, as from torchrun."""
    learn = trainer.update_policy

    def signalled(*arguments):
        trainer.update_policy = learn
        signal.raise_signal(signal.SIGTERM)
        return learn(*arguments)

    trainer.update_policy = signalled
    train_through_an_interruption(config)


def train_through_an_interruption(config):
    with pytest.raises(KeyboardInterrupt):
        train(config)
    train(config)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    alone, together = tmp_path_factory.mktemp("alone"), tmp_path_factory.mktemp("together")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    parallel = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": loopback}
    launches = [(alone, {}), *((together, parallel | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # With the tests' helpers, as pytest has it.
    processes = [subprocess.Popen([sys.executable, __file__, f], env=environment | more) for f, more in launches]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
    return alone, together


@pytest.mark.parametrize("case", CASES)
def test_two_processes_make_the_updates_and_the_files_of_one(folders, case):
    alone, together = folders
    expected = torch.load(alone / f"{case}-0.pt")["gradients"]
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(together / f"{case}-{rank}.pt")["gradients"], expected, atol=2e-4, rtol=0)
    assert_same_run(alone / case, together / case)


def assert_same_run(*runs):
    weights = [load_file(next(run.glob("model/*model.safetensors"))) for run in runs]
    torch.testing.assert_close(*weights, atol=5e-5, rtol=0)
    assert len({(run / "episodes.jsonl").read_bytes() for run in runs}) == 1
    for one, two in zip(*map(read_metrics, runs), strict=True):
        for name in one:
            if "second" not in name and name != "work_saved":
                assert two[name] == pytest.approx(one[name], abs=1e-4), name


@pytest.mark.parametrize("case", CASES)
def test_two_sharded_processes_make_the_run_of_one_and_each_holds_half(folders, case):
    alone, together = folders
    assert_same_run(*(runs := (alone / case, together / f"sharded-{case}")))
    for one, two in zip(*map(read_metrics, runs), strict=True):
        figures = [[line.get(name, 0) for name in ("loss", "kl", "grad_norm")] for line in (one, two)]
        assert figures[0] == pytest.approx(figures[1], rel=1e-5, abs=1e-6)
    for rank in (0, 1):
        assert json.loads((together / f"held-{rank}.json").read_bytes())[case] == pytest.approx(0.5, abs=0.02)


def test_sharding_in_bf16_gives_about_the_same_first_update(folders):
    exact, rounded = (read_metrics(folders[1] / f"sharded-{name}")[0] for name in ("lora", "bf16"))
    assert rounded["sampler_gap"] < 0.01
    assert rounded["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.1)


@pytest.mark.parametrize("case", ["free", "lora"])
def test_a_sharded_checkpoint_has_no_pickle_and_resumes_in_one_process(folders, case, tmp_path, monkeypatch):
    monkeypatch.chdir(folders[1])
    run = Path(shutil.copytree(f"sharded-{case}", tmp_path / "run"))
    (run / "eval.json").unlink()
    shutil.rmtree(run / "checkpoints" / "iteration-000002")
    checkpoint = run / "checkpoints" / "iteration-000001"
    assert [path.suffix for path in (checkpoint / "shards").iterdir()] == [".safetensors"] * 2
    assert load(checkpoint, device="cpu").config.sharding == "fsdp"
    train(TrainConfig(out=run, resume=True, device="cpu", **SMALL | GAME | CASES[case][0]))
    assert_same_run(folders[0] / case, run)


@pytest.mark.parametrize(("case", "busy"), [("constrained", 2), ("one-without-rows", 1), ("all-without-rows", 0)])
def test_the_work_is_shared_as_each_case_intends(folders, case, busy):
    had_rows = [torch.load(folders[1] / f"{case}-{rank}.pt")["had_rows"] for rank in (0, 1)]
    assert {sum(update) for update in zip(*had_rows, strict=True)} == {busy}


@pytest.mark.parametrize("kind", ["", "sharded-"])
def test_two_processes_that_are_stopped_and_resumed_end_as_if_unbroken(folders, kind):
    resumed, unbroken = folders[1] / f"{kind}resumed", folders[1] / f"{kind}constrained"
    assert (resumed / "checkpoints" / "iteration-000001").is_dir()
    for name in ("model/model.safetensors", "episodes.jsonl"):
        assert (resumed / name).read_bytes() == (unbroken / name).read_bytes()
    assert len((resumed / "metrics.jsonl").read_bytes().splitlines()) == 2


if __name__ == "__main__":
    play_all_cases(Path(sys.argv[1]))
