"""Trains against a real `vllm serve`. TJPO_GYM_TEST_VLLM names the command; `.ci/build_vllm` makes one for a CPU."""

import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from plain import random_model
from support import SOKOBAN
from tjpo_gym import InputError
from tjpo_gym.agents import TrainConfig, train, trainer
from tjpo_gym.agents.sampling import vllm_engine
from tjpo_gym.agents.sampling.engine import Decoding, Request
from tjpo_gym.agents.sampling.vllm_engine import VllmEngine, VllmServer
from tjpo_gym.store.logs import read_metrics

pytestmark = pytest.mark.slow

SHAPE = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
FLAGS = """--host 127.0.0.1 --dtype float32 --enforce-eager --max-model-len 1024 --max-num-seqs 16
    --max-num-batched-tokens 1024 --no-enable-chunked-prefill --gpu-memory-utilization 0.1
    --logprobs-mode processed_logprobs --enable-lora --max-lora-rank 8"""
VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_NO_USAGE_STATS": "1"}
VARIABLES |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}
VARIABLES |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def new_model(folder, seed, **changes):
    tokenizer = random_model()[1]
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.15, **SHAPE | changes))
    model.generation_config.update(do_sample=True, top_k=3, top_p=0.5, repetition_penalty=2.0)  # None may act.
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return new_model(tmp_path_factory.mktemp("base"), 0)


@contextmanager
def serving(base, tmp_path_factory):
    if not (command := os.environ.get("TJPO_GYM_TEST_VLLM")):
        pytest.skip("TJPO_GYM_TEST_VLLM names no vllm command")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (log := tmp_path_factory.mktemp("server") / "log").open("w") as file:
        arguments = [command, "serve", base, "--port", str(port), *FLAGS.split()]
        options = {"env": os.environ | VARIABLES, "stdout": file, "stderr": file, "start_new_session": True}
        process = subprocess.Popen(arguments, **options)
    try:
        deadline = time.monotonic() + 900
        while "startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        yield process, f"http://127.0.0.1:{port}"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as stack:
        yield stack, []


@pytest.fixture
def served(servers, base, tmp_path_factory):
    """The process and the address of a server. The tests share one, until a test has killed it."""
    stack, started = servers
    if not started or started[-1][0].poll() is not None:
        started.append(stack.enter_context(serving(base, tmp_path_factory)))
    return started[-1]


@pytest.fixture
def engine(served, base):
    """The server has the base model's weights."""
    engine = VllmEngine(VllmServer(served[1]), AutoTokenizer.from_pretrained(base), batch_size=8)
    engine.update_weights(base)
    return engine


@pytest.fixture
def config(served, engine, base, tmp_path):
    game = {"env": SOKOBAN, "env_kwargs": {"max_steps": 2}, "prompt": "{rules}\n{observation}", "eval_tasks": 1}
    sizes = {"iterations": 3, "groups": 2, "group_size": 4, "eval_rollouts": 2, "max_reply_tokens": 5}
    learning = {"learning_rate": 0.01, "entropy_weight": 1.0, "temperature": 0.7, "checkpoint_every": 9}
    sampling = {"replies": "free", "engine": "vllm", "engine_url": served[1], "device": "cpu"}
    return TrainConfig(model=str(base), out=tmp_path / "run", **game | sizes | learning | sampling)


def gap_to(folder, request, completion):
    tokens, logprobs = completion
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([request.prompt + tokens])).logits[0]
    exact = (logits[len(request.prompt) - 1 : -1] / request.decoding.temperature).log_softmax(dim=1)
    return (exact[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs().max().item()


def test_a_long_prompt_draws_no_stale_sample_as_it_would_without_the_reset(engine, base, tmp_path, monkeypatch):
    request, other = Request(tuple(range(5, 205)) * 3, 1, Decoding(1.3), 6), new_model(tmp_path, 1)
    for folder in (base, other):
        engine.update_weights(folder)
        assert gap_to(folder, request, engine.complete([request])[0].result()) < 1e-3
    call, resets = engine._server.call, ("/reset", "/pause", "/resume")
    monkeypatch.setattr(
        engine._server, "call", lambda at, body: {"success": 1} if at.startswith(resets) else call(at, body)
    )
    engine.update_weights(base)
    assert gap_to(base, request, engine.complete([request])[0].result()) > 0.1


def test_a_seed_gives_one_reply_which_ends_with_its_stop_token(engine):
    request = Request((5, 6, 7), 2**200, Decoding(), 12)
    first, again, other = (one.result().tokens for one in engine.complete([request, request, request._replace(seed=1)]))
    assert first == again != other
    cut = engine.complete([request._replace(stop_tokens=first[4:5])])[0].result().tokens
    assert (len(first), cut) == (12, first[: first.index(first[4]) + 1])


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_server_keeps_up_with_every_update(config, base, lora_rank):
    lines = read_metrics(run := train(replace(config, lora_rank=lora_rank, overlap=False)))
    assert [line["sampler_gap"] < 1e-3 for line in lines] == [True] * 3
    assert [line["importance_weight"] for line in lines] == pytest.approx([1] * 3, abs=1e-3)
    tokens = torch.tensor([[5, 6, 7]])
    before, after = (AutoModelForCausalLM.from_pretrained(one)(tokens).logits for one in (base, run / "model"))
    assert (before - after).abs().max() > 0.1
    assert not (run / ".engine-weights").exists()


@pytest.mark.parametrize(
    ("changes", "lora_rank", "message"),
    [
        ({"num_hidden_layers": 1}, 0, "has another model, .* whose num_hidden_layers is 2 and not 1"),
        ({}, 4, "has another model, .*: its log-probabilities are"),
        ({}, 16, "refused /v1/load_lora_adapter.* --max-lora-rank"),
    ],
)
def test_a_server_that_does_not_suit_is_refused_before_any_rollout(config, tmp_path, changes, lora_rank, message):
    with pytest.raises(InputError, match=message):
        train(replace(config, model=str(new_model(tmp_path / "other", 1, **changes)), lora_rank=lora_rank))
    assert read_metrics(config.out) == []


def test_killing_the_server_loses_no_update(config, served, monkeypatch):
    learn = trainer.update_policy

    def killing(*arguments):
        if arguments[4] == 1:
            os.killpg(served[0].pid, signal.SIGKILL)
            served[0].wait()
        return learn(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "update_policy", killing)
        patch.setattr(vllm_engine, "_PAUSES", (0.1, 0.1))
        with pytest.raises(InputError, match=r"does not answer, after 3 tries.*--resume"):
            train(config)
    assert (config.out / "checkpoints" / "iteration-000002").is_dir()
    before = read_metrics(config.out)
    after = read_metrics(train(replace(config, resume=True, engine="local")))
    assert (len(after), after[:2]) == (3, before)
