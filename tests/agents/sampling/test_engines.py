"""A user's engine, replies that arrive one by one, a server's faults, and the sampler for a GPU."""

import json
import signal
import socket
import time
from concurrent.futures import Future
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread, current_thread, main_thread

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from plain import random_model, settings
from support import SOKOBAN, Walk, tjpo
from tjpo_gym import GroupRunner, InputError, Reply
from tjpo_gym.agents import train, trainer
from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.model.pretrained import load_pretrained, save_pretrained
from tjpo_gym.agents.run.overlap import side_by_side
from tjpo_gym.agents.run.signals import Signals
from tjpo_gym.agents.sampling import vllm_engine
from tjpo_gym.agents.sampling.engine import Decoding, Request, seed_of
from tjpo_gym.agents.sampling.local_engine import LocalEngine
from tjpo_gym.agents.sampling.vllm_engine import VllmEngine, VllmServer
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import PendingReply
from tjpo_gym.store.logs import read_metrics


class OwnCopy:
    """Samples from the folder that it was last given, and answers in plain lists."""

    def __init__(self, base, *, is_stale=False):
        self.base, self.is_stale = base, is_stale

    def update_weights(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(self.base if self.is_stale else folder)

    def complete(self, requests):
        engine = LocalEngine(PackedModel(self.model), random_model()[1], batch_size=64)
        return json.loads(json.dumps(engine.complete(requests)))


@pytest.fixture
def config(small_model, tmp_path):
    game = {"env": SOKOBAN, "env_kwargs": {"max_steps": 2}, "prompt": "{observation}", "eval_tasks": 1, "groups": 1}
    learning = {"iterations": 3, "learning_rate": 0.02, "entropy_weight": 1.0, "device": "cpu", "eval_before": False}
    return settings(model=small_model, replies="free", out=tmp_path / "run", **game | learning)


def test_a_users_engine_gets_each_updates_weights_and_gives_the_local_engines_run(config, small_model, tmp_path):
    ours, theirs = (
        train(replace(config, out=tmp_path / "local")),
        train(replace(config, overlap=False), engine=OwnCopy(small_model)),
    )
    assert (ours / "episodes.jsonl").read_bytes() == (theirs / "episodes.jsonl").read_bytes()
    for one, other in zip(read_metrics(ours), read_metrics(theirs), strict=True):
        assert (other["loss"], other["importance_weight"]) == pytest.approx((one["loss"], 1), abs=1e-4)


def test_groups_are_played_during_the_update_by_weights_one_iteration_old(config, small_model, monkeypatch):
    engine, update, asked = OwnCopy(small_model), trainer.update_policy, Event()
    complete, sampled_by, before_updates = engine.complete, {}, []

    def noting(requests):
        sampled_by.update({one.seed: engine.model.lm_head.weight.clone() for one in requests})
        asked.set()
        return complete(requests)

    def waiting(policy, reference, optimizer, steps, iteration, *more):
        before_updates.append(policy.model.lm_head.weight.detach().clone())
        assert iteration == 2 or asked.wait(30)  # Only rollouts beside this update can set it.
        return update(policy, reference, optimizer, steps, iteration, *more)

    def of_iteration(iteration):
        (task,) = trainer.tasks_of(iteration, config, range(1))
        return sampled_by[seed_of(np.random.default_rng([derive_seed("policy", 0, task), 0]))]

    engine.complete = noting
    monkeypatch.setattr(trainer, "update_policy", waiting)
    monkeypatch.setattr(trainer, "strategy_metrics", lambda *_: asked.clear() or {})
    lines = read_metrics(train(config, engine=engine))
    assert [line["staleness"] for line in lines] == [0, 1, 1]
    assert lines[0].keys() == lines[-1].keys()
    assert not torch.equal(*before_updates[:2])
    assert all(torch.equal(of_iteration(i), before_updates[old]) for i, old in enumerate([0, 0, 1]))
    assert lines[0]["sampler_gap"] < 1e-4 < abs(lines[1]["importance_weight"] - 1)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ConnectionError])
def test_a_signal_or_an_error_beside_an_update_ends_the_rollouts_and_saves_the_update(config, small_model, fault):
    engine = OwnCopy(small_model)
    complete, calls = engine.complete, []

    def failing(requests):
        calls.append(requests)
        if len(calls) == 3:  # An episode has two steps, so this is the next iteration's first.
            if fault is ConnectionError:
                raise fault
            signal.raise_signal(signal.SIGTERM)
            time.sleep(600)
        return complete(requests)

    engine.complete = failing
    with pytest.raises(fault):
        train(config, engine=engine)
    assert (len(read_metrics(config.out)), (config.out / "checkpoints/iteration-000001").is_dir()) == (1, True)
    lines = read_metrics(train(replace(config, resume=True), engine=engine))
    assert [line["staleness"] for line in lines] == [0, 0, 1]


def test_a_second_ctrl_c_ends_the_update_in_its_thread():
    layer, threads = torch.nn.Linear(1, 1), []

    def update():
        threads.append(current_thread())
        for _ in range(2):
            time.sleep(0.2)
            signal.pthread_kill(main_thread().ident, signal.SIGINT)
        while True:
            layer(torch.zeros(1))

    with pytest.raises(KeyboardInterrupt), Signals() as signals, signals.deferred():
        side_by_side(signals, torch.device("cpu:0"), update, lambda: time.sleep(600))
    assert not threads[0].is_alive()


def test_an_engine_with_stale_weights_is_corrected_for_and_named(config, small_model, caplog):
    lines = read_metrics(train(config, engine=OwnCopy(small_model, is_stale=True)))
    assert lines[0]["sampler_gap"] < 1e-4 < 0.15 < lines[-1]["sampler_gap"]
    assert abs(lines[-1]["importance_weight"] - 1) > 0.02
    assert "check that the engine has this run's weights" in caplog.text


@pytest.mark.parametrize(
    ("answer", "message"), [(lambda asked: [], "complete each of 8"), (lambda asked: [((5,), ())] * 8, "each with its")]
)
def test_an_engines_wrong_answer_is_named(config, small_model, answer, message):
    engine = OwnCopy(small_model)
    engine.complete = answer
    with pytest.raises(InputError, match=message):
        train(config, engine=engine)


def test_an_episode_goes_on_while_anothers_reply_is_still_awaited():
    slow, asked = Future(), []

    def policy(turns):
        asked.append([turn.observation for turn in turns])
        if len(asked) == 3:
            slow.set_result("forward")
        if len(asked) > 1:
            return [Reply("forward") for _ in turns]
        (fast := Future()).set_result("forward")
        return [PendingReply(slow, Reply), PendingReply(fast, Reply)]

    (group,) = GroupRunner(Walk, group_size=2).collect(policy, [0])
    assert asked == [["at 0 of 3"] * 2, ["at 1 of 3"], ["at 2 of 3"], ["at 1 of 3"], ["at 2 of 3"]]
    assert [len(episode.steps) for episode in group.episodes] == [3, 3]


@pytest.fixture
def mock(monkeypatch):
    """A server that gives the answers in its list, each a status and a body, and keeps what was posted."""
    monkeypatch.setattr(vllm_engine, "_PAUSES", (0, 0))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = server.answers.pop(0)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_POST(self):
            server.posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        info = {"vllm_config": {"model_config": {"logprobs_mode": "processed_logprobs"}}}
        server.answers, server.posted = [(200, {"data": [{"id": "base"}]}), (200, info)], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([(200, [])], "is no vLLM server"),
        ([(503, "Busy")] * 3, "after 3 tries: status 503"),
        ([None, (404, {})], "VLLM_SERVER_DEV_MODE=1"),
        ([None, (200, {"vllm_config": {"model_config": {"logprobs_mode": "raw_logprobs"}}})], "--logprobs-mode"),
    ],
)
def test_a_server_that_is_set_up_wrongly_is_named_with_the_cure(mock, answers, message):
    mock.answers = [answer or mock.answers[0] for answer in answers]
    with pytest.raises(InputError, match=message):
        VllmServer(mock.url)


def test_a_reply_goes_on_after_a_tag_in_its_thought_and_after_a_busy_answer(mock):
    tokenizer = random_model()[1]
    parts = [tokenizer.encode(text) for text in ("<think>Not <action>go</action>", "</think><action>look</action>")]
    choices = [{"token_ids": p, "logprobs": {"token_logprobs": [-1] * len(p)}, "finish_reason": "stop"} for p in parts]
    mock.answers += [(200, {"choices": choices[:1]}), (503, ""), (200, {"choices": choices[1:]})]
    engine = VllmEngine(VllmServer(f"{mock.url}/v1/"), tokenizer, batch_size=1)
    (future,) = engine.complete([Request((5,), 0, Decoding(), 90, stop_at_action=True)])
    assert future.result().tokens == (*parts[0], *parts[1])
    first, _, last = mock.posted
    assert (last["prompt"], last["max_tokens"]) == ([5, *parts[0]], 90 - len(parts[0]))
    assert last["seed"] != first["seed"]


@pytest.mark.parametrize(("architecture", "is_fused"), [("qwen3_moe", True), ("qwen3", False)])
def test_the_server_is_told_of_an_adapter_of_fused_experts(mock, tmp_path, architecture, is_fused):
    save_pretrained(*random_model(architecture), tmp_path / "base")
    model, tokenizer = load_pretrained(str(tmp_path / "base"), lora_rank=2)
    save_pretrained(model, None, tmp_path / "adapter")
    mock.answers += [(200, {"success": True})] * 3
    VllmEngine(VllmServer(mock.url), tokenizer, batch_size=1).update_weights(tmp_path / "adapter")
    assert mock.posted[1]["is_3d_lora_weight"] == is_fused


def test_weights_for_a_server_in_bf16_take_half_the_bytes_and_leave_ours_as_they_were(tmp_path):
    model, _ = random_model("gpt2-eager")  # Its head is tied.
    save_pretrained(model, None, tmp_path / "whole")
    save_pretrained(model, None, tmp_path / "half", torch.bfloat16)
    whole, half = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "half"))
    torch.testing.assert_close(half, {name: weight.bfloat16() for name, weight in whole.items()}, atol=0, rtol=0)
    assert model.dtype == torch.float32


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("smol --env tjpo_gym/Helpdesk-v0", "does not answer, after 3 tries"),
        ("sokoban-smol", "only the local engine can constrain"),
        ("sokoban-tiny --replies free", "cannot serve the tiny model"),
        ("helpdesk-smol --engine-url localhost:8000", "engine_url must be such as http://"),
    ],
)
def test_a_run_that_cannot_use_its_server_leaves_nothing(flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(vllm_engine, "_PAUSES", (0, 0))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = "" if "-url" in flags else f"--engine-url http://127.0.0.1:{closed.getsockname()[1]}"
        assert tjpo(f"train {flags} --engine vllm {url} --out {tmp_path}/run") == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
