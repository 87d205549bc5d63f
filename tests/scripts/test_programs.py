"""Agent programs under the command: trained, evaluated and served, in the real frameworks."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import programs
from endpoint import serving
from support import figures_in, tjpo

TJPO = str(Path(sys.executable).with_name("tjpo"))
SMALL = "--dataset rows.jsonl --tiny-layers 1 --tiny-width 32 --no-eval-before --eval-tasks 2 --eval-rollouts 2"
# In another process, since in this one `agents` may be the project's folder of that name.
PLAY = """
import asyncio, inspect, json, sys, programs
for row in programs.ROWS[:: int(sys.argv[3])]:
    answer = getattr(programs, sys.argv[1])(row, sys.argv[2], "none")
    print(asyncio.run(answer) if inspect.iscoroutine(answer) else answer)
"""


@pytest.fixture(autouse=True)
def users_folder(empty_folder, monkeypatch):
    shutil.copy(programs.__file__, "programs.py")
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, programs.ROWS)))
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())


def answers(program, url, every=1):
    return subprocess.check_output([sys.executable, "-c", PLAY, program, url, str(every)], text=True).split()


@contextmanager
def tjpo_serve(folder):
    with subprocess.Popen([TJPO, "serve", folder, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 130


def teach(request):
    """Hand off if that is offered, then look the customer up, and then say what the tool said."""
    (tool, *_) = (one["function"]["name"] for one in request["tools"])
    last = request["messages"][-1]
    if last["content"] in programs.CITIES.values():
        return {"role": "assistant", "content": last["content"]}
    name = re.search("Ada|Ben", json.dumps(request["messages"]))[0]
    function = {"name": tool, "arguments": json.dumps({"name": name} if tool == "locate" else {})}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": tool, "type": "function", "function": function}],
    }


def write_chats(program):
    with serving(teach) as (url, requests):
        assert answers(program, url) == [row["city"] for row in programs.ROWS]
    with Path("chats.jsonl").open("w") as file:
        for request in requests:
            earlier = [one | {"weight": 0} if one["role"] == "assistant" else one for one in request["messages"]]
            print(json.dumps({"messages": [*earlier, teach(request)], "tools": request["tools"]}), file=file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "strategy"),
    [("bare", "locate"), ("with_the_agents_sdk", "transfer_to_finder, locate"), ("with_langgraph", "locate")],
)
def test_an_agent_trains_and_is_then_served_with_no_change(program, strategy):
    write_chats(program)
    taught = "--warm-start-data chats.jsonl --warm-start-steps 150 --warm-start-batch-size 8 --max-reply-tokens 32"
    taught += " --warm-start-learning-rate 1e-2"
    rl = "--iterations 2 --groups 2 --group-size 4 --temperature 1.5 --learning-rate 1e-5 --eval-temperature 0"
    flags = f"train tiny {SMALL} --program programs:{program} --reward programs:correct {taught} {rl} --out run"
    subprocess.run([TJPO, *flags.split()], check=True)
    lines = list(map(json.loads, Path("run/metrics.jsonl").read_bytes().splitlines()))
    assert [line["env_error_rate"] for line in lines] == [0, 0]
    assert all(line["sampler_gap"] < 1e-3 for line in lines if line["sampler_gap"] is not None)
    assert any(line["grad_norm"] for line in lines)
    assert [(one["name"], one["share"]) for one in figures_in("run")["strategies"]] == [(strategy, 1)]
    with tjpo_serve("run") as url:
        assert answers(program, url, every=10) == ["Lima", "Oslo"]


@pytest.mark.slow
def test_256_programs_of_which_a_tenth_fail_are_all_counted_and_leave_nothing():
    threads = set(threading.enumerate())
    children = set(psutil.Process().children(recursive=True))
    size = "--groups 32 --group-size 8 --iterations 1 --max-reply-tokens 4 --warm-start-tasks 4 --descriptor words"
    limits = "--max-env-error-rate 0.2 --worker-timeout 15"
    assert tjpo(f"train tiny {SMALL} --program programs:unreliable {size} {limits} --out run") == 0
    notes = Path("notes.txt").read_text().splitlines()
    (line,) = map(json.loads, Path("run/metrics.jsonl").read_bytes().splitlines())
    assert (notes.count("failed"), line["env_error_rate"], line["steps"]) == (25, 25 / 256, 231)
    assert {one.name for one in set(threading.enumerate()) - threads} <= {"tqdm_monitor"}
    assert set(psutil.Process().children(recursive=True)) <= children
    for pid, url in {tuple(json.loads(note)) for note in notes if note != "failed"}:
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", int(url.split(":")[2].removesuffix("/v1"))))


@pytest.mark.slow
def test_ctrl_c_saves_a_programs_run_and_it_resumes_under_outages_and_ways():
    size = "--groups 2 --group-size 4 --iterations 30 --max-reply-tokens 8 --warm-start-tasks 8 --ways 2"
    size += " --warm-start-from random --warm-start-steps 3 --outage-rate 0.25"
    flags = f"train tiny {SMALL} --program programs:bare --reward programs:correct {size} --out run"
    with subprocess.Popen([TJPO, *flags.split()], stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        next(line for line in run.stderr if line.startswith("Iteration 2 of"))
        workers = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, signal.SIGINT)
        assert "Traceback" not in run.stderr.read()
    assert run.returncode == 130
    assert workers
    assert not psutil.wait_procs(workers, 30)[1]
    assert list(Path("run/checkpoints").iterdir())
    for command in ("train --resume --out run", "eval run --out again", "export run --out agent"):
        subprocess.run([TJPO, *command.split()], check=True)
    assert len(Path("run/metrics.jsonl").read_bytes().splitlines()) == 30
    assert figures_in("again")["tasks_hash"] == figures_in("run")["tasks_hash"]


def test_a_program_is_played_by_an_endpoint_and_each_tool_is_taken_down():
    flags = "--dataset rows.jsonl --program programs:bare --reward programs:correct --tasks 2 --rollouts 2"
    with serving(teach) as (url, _):
        assert tjpo(f"eval model --endpoint {url} {flags} --intervention disruption --out down") == 0
    down = figures_in("down")["by_category"]["blocked"]["locate"]
    assert (down["success_before"], down["success"], down["has_alternative"]) == (1, 0, False)


def test_a_folder_cannot_name_a_program_that_is_not_the_users(capsys):
    size = "--iterations 0 --warm-start-tasks 2 --max-reply-tokens 2"
    assert tjpo(f"train tiny {SMALL} --program programs:bare --reward programs:correct {size} --out run") == 0
    config = Path("run/config.json")
    config.write_text(config.read_text().replace("programs:bare", "os:execv"))
    assert tjpo("eval run") == 2
    assert "names the code 'os:execv' as its program" in capsys.readouterr().err
