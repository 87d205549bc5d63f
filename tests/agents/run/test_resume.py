import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
from dataclasses import replace

import pytest
import torch

from tjpo_gym.agents import TrainConfig, sft, train, trainer
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.run import monitor
from tjpo_gym.errors import InputError
from tjpo_gym.store import checkpoints
from tjpo_gym.store.logs import read_metrics

SMALL = TrainConfig(
    device="cpu",
    env="tjpo_gym/Sokoban-v0",
    env_kwargs={"num_levels": 12, "max_steps": 4},
    prompt="{observation}",
    tiny_layers=1,
    tiny_width=16,
    warm_start_steps=25,
    warm_start_tasks=12,
    warm_start_batch_size=4,
    iterations=5,
    groups=2,
    kl_weight=0.5,
    learning_rate=1e-2,
    eval_tasks=2,
    eval_every=5,
    transcript_every=1,
    checkpoint_every=2,
)


def outcome(folder):
    figures = json.loads((folder / "eval.json").read_bytes()) | {"model": None}
    lines = [{name: value for name, value in line.items() if "second" not in name} for line in read_metrics(folder)]
    files = [*(folder / "model").glob("*.safetensors"), folder / "episodes.jsonl", folder / "transcripts.txt"]
    return figures, lines, [path.read_bytes() for path in files]


def saved_in(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def resume(folder, config=SMALL, **arguments):
    return train(replace(config, out=folder, resume=True), **arguments)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(train(replace(SMALL, out=tmp_path_factory.mktemp("unbroken"))))


@pytest.fixture
def before_call(monkeypatch):
    """Does something just before a method's nth call."""

    def arrange(owner, name, number, action):
        original, calls = getattr(owner, name), []

        def counted(*arguments, **keywords):
            calls.append(None)
            if len(calls) == number:
                action()
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    return arrange


def send(number):
    return lambda: signal.raise_signal(number)


@pytest.mark.parametrize(
    ("owner", "method", "call", "number", "newest"),
    [
        (DataParallel, "__init__", 1, signal.SIGINT, None),
        (sft, "require_finite_update", 7, signal.SIGTERM, "warm-start-000007"),
        (DataParallel, "own_tasks", 1, signal.SIGINT, "warm-start-000025"),
        (DataParallel, "own_tasks", 3, signal.SIGTERM, "iteration-000001"),
        (trainer, "update_policy", 3, signal.SIGINT, "iteration-000003"),
        (checkpoints, "_sum", 8, signal.SIGTERM, "iteration-000000"),
        (DataParallel, "own_tasks", 7, signal.SIGHUP, "iteration-000005"),
    ],
)
def test_a_signal_saves_and_the_resumed_run_equals_an_unbroken_one(
    tmp_path, unbroken, before_call, owner, method, call, number, newest
):
    if signal.getsignal(number) == signal.SIG_IGN and number == signal.SIGHUP:
        pytest.skip("the tests run under nohup")
    before_call(owner, method, call, send(number))
    with pytest.raises(KeyboardInterrupt) as stop:
        train(replace(SMALL, out=tmp_path))
    assert stop.value.signal_number == number
    assert [path.name for path in checkpoints.oldest_first(tmp_path / "checkpoints")][-1:] == [newest] * bool(newest)
    assert outcome(resume(tmp_path)) == unbroken
    assert saved_in(tmp_path) == ["iteration-000004", "iteration-000005"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(
    "changes",
    [
        {"lora_rank": 2, "warm_start_steps": 0},
        {"lora_rank": 2, "precision": "bf16", "warm_start_steps": 2},
        {"replies": "free", "max_reply_tokens": 3, "warm_start_steps": 2, "minibatch_size": 20},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_pretrained_model_resumes_with_its_adapter_and_its_reference(tmp_path, small_model, before_call, changes):
    config = replace(SMALL, model=small_model, iterations=3, eval_every=0, **changes)
    expected = outcome(train(replace(config, out=tmp_path / "unbroken")))
    before_call(trainer, "update_policy", 2, send(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(replace(config, out=tmp_path / "broken"))
    assert outcome(resume(tmp_path / "broken", config)) == expected


def test_the_global_generators_go_on_where_they_were(tmp_path, before_call):
    def noisy(group):
        return [[random.random() + torch.rand(()).item()] * len(episode.steps) for episode in group.episodes]

    def start(name):
        random.seed(0), torch.manual_seed(0)
        return train(replace(SMALL, out=tmp_path / name), advantage=noisy)

    expected = outcome(start("unbroken"))
    before_call(trainer, "update_policy", 2, send(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        start("broken")
    with pytest.raises(InputError, match="same make_env, advantage and loss"):
        resume(tmp_path / "broken")
    random.seed(1), torch.manual_seed(1)
    assert outcome(resume(tmp_path / "broken", advantage=noisy)) == expected


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_nothing(tmp_path):
    config, rng = replace(SMALL, iterations=60, eval_every=0, checkpoint_every=1), random.Random(0)
    expected, folder, kills = outcome(train(replace(config, out=tmp_path / "unbroken"))), tmp_path / "killed", 0

    def doomed(calls, delay):
        """The kill follows one of the next few writes to the disk, at once or a random while later."""
        left, fsync = iter(range(calls)), os.fsync

        def counted(descriptor):
            if next(left, None) is None:
                os.fsync = fsync
                signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
                signal.setitimer(signal.ITIMER_REAL, delay)
            fsync(descriptor)

        os.fsync = counted
        resume(folder, config)

    for _ in range(20):
        arguments = (rng.randrange(30), rng.choice([1e-6, rng.uniform(1e-6, 0.03)]))
        process = multiprocessing.get_context("fork").Process(target=doomed, args=arguments)
        process.start()
        process.join()
        kills += process.exitcode == -signal.SIGKILL
    assert kills == 20
    assert outcome(resume(folder, config)) == expected
    assert saved_in(folder) == ["iteration-000059", "iteration-000060"]


@pytest.fixture
def stopped(tmp_path, before_call):
    """A run with checkpoints after two and three iterations."""
    before_call(trainer, "update_policy", 3, send(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(replace(SMALL, out=tmp_path))
    return tmp_path


@pytest.mark.parametrize("name", ["model.safetensors", "training.safetensors", "training.json", "SHA256SUMS"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-2] + b"7" + data[-1:]])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(stopped, unbroken, caplog, capsys, name, damage):
    path = stopped / "checkpoints" / "iteration-000003" / name
    path.write_bytes(damage(path.read_bytes()))
    assert outcome(resume(stopped)) == unbroken
    assert "iteration-000003 is damaged" in caplog.text
    assert "iteration-000002" in capsys.readouterr().out
    assert "iteration-000003.damaged" in saved_in(stopped)


def test_with_every_checkpoint_damaged_the_run_starts_afresh_and_keeps_them(stopped, unbroken, caplog):
    for path in stopped.glob("checkpoints/*/training.json"):
        path.unlink()
    assert outcome(resume(stopped)) == unbroken
    assert "goes on from the start" in caplog.text
    assert len((stopped / "metrics.earlier").read_bytes().splitlines()) == 3
    assert saved_in(stopped)[:2] == ["iteration-000002.damaged", "iteration-000003.damaged"]


def test_a_full_disk_leaves_the_last_checkpoint_whole(stopped, unbroken):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # The model fits, and the optimiser does not.
    try:
        with pytest.raises(InputError, match=r"iteration-000004 cannot be written.*--resume"):
            resume(stopped)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_in(stopped) == ["iteration-000002", "iteration-000003"]
    assert outcome(resume(stopped)) == unbroken


def test_an_error_in_a_rollout_saves_and_one_in_an_update_does_not(tmp_path, unbroken, before_call):
    before_call(DataParallel, "own_tasks", 3, lambda: 1 / 0)
    before_call(monitor, "append_transcript", 5, lambda: 1 / 0)
    for newest in ("iteration-000001", "iteration-000002"):
        with pytest.raises(ZeroDivisionError):
            resume(tmp_path)
        assert saved_in(tmp_path)[-1] == newest
    assert len(read_metrics(tmp_path)) == 3
    assert outcome(resume(tmp_path)) == unbroken


def test_an_error_in_a_periodic_evaluation_loses_no_iteration(tmp_path, unbroken, before_call):
    before_call(DataParallel, "own_tasks", 7, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        resume(tmp_path, replace(SMALL, checkpoint_every=100))
    assert (saved_in(tmp_path)[-1], len(read_metrics(tmp_path))) == ("iteration-000005", 5)
    assert outcome(resume(tmp_path)) == unbroken


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n").rstrip(), []),
        (lambda data: data + b'{"iteration": 3, "lo', []),
        (lambda data: data[:-30], [2]),
        (lambda data: b"\0" * 40 + data[40:], [0]),
        (lambda data: b"", [0, 1, 2]),
    ],
    ids=["saved by an editor", "killed in a line", "cut short", "zeroed", "emptied"],
)
def test_damaged_metrics_are_mended_before_the_run_goes_on(stopped, unbroken, caplog, damage, lost):
    (stopped / "metrics.jsonl").write_bytes(damaged := damage((stopped / "metrics.jsonl").read_bytes()))
    assert outcome(resume(stopped))[1] == [line for line in unbroken[1] if line["iteration"] not in lost]
    assert (f"no sound line for {len(lost)} of the 3" in caplog.text) == bool(lost)
    assert [path.read_bytes() for path in stopped.glob("metrics.damaged")] == [damaged] * bool(lost and damaged)


def test_without_its_checkpoints_a_run_is_not_resumed_and_keeps_its_metrics(stopped):
    shutil.rmtree(stopped / "checkpoints")
    with pytest.raises(InputError, match="no checkpoint to go on from"):
        resume(stopped)
    assert len(read_metrics(stopped)) == 3


@pytest.mark.slow
def test_a_finished_run_that_is_extended_equals_a_longer_one(tmp_path, before_call):
    # The phases of coverage follow the run's length, as any other schedule does.
    config = replace(SMALL, schedule="constant", functional="pairwise", eval_every=2)
    expected = outcome(train(replace(config, out=tmp_path / "long")))
    short = outcome(train(replace(config, out=tmp_path / "short", iterations=2)))
    before_call(DataParallel, "own_tasks", 1, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        resume(tmp_path / "short", config)
    assert outcome(tmp_path / "short") == short
    assert outcome(resume(tmp_path / "short", config)) == expected


def test_a_second_run_cannot_enter_the_folder(tmp_path, unbroken, before_call):
    def intrude():
        for flag in ("resume", "overwrite"):
            with pytest.raises(InputError, match="another run is using"):
                train(replace(SMALL, out=tmp_path, **{flag: True}))
        tried.append(True)

    tried = []
    before_call(trainer, "update_policy", 2, intrude)
    assert (outcome(train(replace(SMALL, out=tmp_path))), tried) == (unbroken, [True])


def test_no_file_of_a_run_is_a_pickle(stopped):
    suffixes = {path.suffix for path in (stopped / "checkpoints").rglob("*") if path.is_file()}
    assert suffixes == {".json", ".safetensors", ""}
