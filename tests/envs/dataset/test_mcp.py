"""Real MCP servers, over stdio and HTTP."""

import json
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from desk import ROWS, call, make, save, started
from endpoint import calling, serving
from support import quick_run
from tjpo_gym import GroupRunner, InputError, Reply
from tjpo_gym.errors import WorkerError
from tjpo_gym.scripts import train
from tjpo_gym.scripts.main import main
from tjpo_gym.wrappers import ParseAction

SERVER = [sys.executable, str(Path(__file__).with_name("till_server.py"))]
TILL = shlex.join(SERVER)


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    left = set(psutil.Process().children(recursive=True)) - before
    assert [
        one.cmdline() for one in left if one.status() != "zombie" and "multiprocessing" not in one.cmdline()[-1]
    ] == []


def test_each_episode_has_its_own_state_and_look_ups_share_one_process():
    with started(mcp=TILL) as one, started(mcp=TILL) as other:
        schema = {"type": "object", "properties": {"price": {"type": "integer"}}, "required": ["price"]}
        described = {"name": "add-item", "description": "Add a price to the total.", "parameters": schema}
        assert one.get_wrapper_attr("tools")[0] == {"type": "function", "function": described}
        shared = one.step(call("process"))[0]
        assert other.step(call("process"))[0] == shared
        assert [env.step(call("add-item", price=5))[0] for env in (one, one, other)] == ["5", "10", "5"]
        own = int(one.step(call("process"))[0])
        assert own != int(shared)
        text, *_, info = one.step(call("add-item", price=-1))
        assert (text.startswith("Error"), info["action_valid"]) == (True, False)
        assert not one.step(call("add-item", cost=1))[4]["action_valid"]

        one.reset(seed=0)
        assert one.step(call("add-item", price=1))[0] == "1"


@pytest.mark.slow
def test_workers_hold_their_own_sessions():
    def policy(turns):
        return [Reply("Lima" if turn.observation == "4" else call("add-item", price=2)) for turn in turns]

    with (
        make(mcp=TILL),
        GroupRunner(lambda: ParseAction(make(mcp=TILL), reply_format="tool-calls"), group_size=2, workers=1) as runner,
    ):
        (group,) = runner.collect(policy, [0])
        servers = psutil.Process().children(recursive=True)
    assert [[step.observation for step in one.steps] for one in group.episodes] == [["2", "4", ""]] * 2
    assert not any(one.is_running() and "till" in str(one.cmdline()) for one in servers)


@pytest.mark.slow
def test_over_http_a_server_that_goes_away_is_named():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server = subprocess.Popen([*SERVER, str(listener.fileno())], pass_fds=[listener.fileno()])
    with server:
        try:
            with started(mcp=url, tool_timeout=60) as env:
                assert env.step(call("process"))[0] == str(server.pid)
                assert env.step(call("add-item", price=3))[0] == "3"
                with pytest.raises(WorkerError, match=f"`{url}` died or hung up in a call of die"):
                    env.step(call("die"))
        finally:
            server.kill()
    with pytest.raises(InputError, match="did not start"):
        make(mcp=url)


def test_a_server_that_dies_is_named_with_its_last_words():
    with started(mcp=TILL) as env, pytest.raises(WorkerError, match=r"(?s)died or hung up in a call of die.*of paper"):
        env.step(call("die"))


@pytest.mark.slow
def test_a_call_that_hangs_is_an_error_for_the_model_and_holds_up_no_other():
    with started(mcp=TILL) as env:
        env.set_wrapper_attr("tool_timeout", 0.5)
        assert env.step(call("hang"))[0] == "Error: TimeoutError: hang did not answer in time."
        env.set_wrapper_attr("tool_timeout", 60)
        assert env.step(call("process"))[4]["action_valid"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-program --token abcd1234efgh", "`no-such-program --token <withheld secret>` did not start.*No such"),
        (shlex.join([sys.executable, "-c", "import nothing_here"]), "(?s)did not start.*No module named"),
        (shlex.join([sys.executable, "-c", "import time; time.sleep(600)"]), "did not start: no answer in 3 s"),
        ("python 'server.py", "did not start: No closing quotation"),
        (" ", "mcp must be"),
    ],
    ids=["absent", "broken", "silent", "quote", "empty"],
)
def test_a_server_that_does_not_start_is_named(command, message):
    with pytest.raises(InputError, match=message):
        make(mcp=command, tool_timeout=3)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "workers"), [(signal.SIGTERM, 0), (signal.SIGINT, 1)])
def test_a_stuck_server_does_not_outlive_an_interrupted_command(number, workers):
    with serving(lambda request: calling("hang", "{}")) as (url, _):
        flags = f"--dataset {save('rows.jsonl', ROWS)} --reward trl.rewards:think_format_reward --workers {workers}"
        command = [Path(sys.executable).with_name("tjpo"), "eval", "mine", "--endpoint", url, "--mcp", TILL]
        with subprocess.Popen([*command, *flags.split(), "--tasks", "1", "--rollouts", "1"]) as process:
            while process.poll() is None and not Path("hanging").exists():
                time.sleep(0.1)
            started = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(number)
    assert process.returncode == 128 + number
    assert [one.cmdline() for one in started if one.is_running() and one.status() != "zombie"] == []


def test_the_flag_may_be_repeated():
    flags = ["smol", "--mcp", "one a", "--dataset", "x.jsonl", "--mcp=two", "--reward", "desk:score"]
    assert train.parse(flags).env_kwargs["mcp"] == ["one a", "two"]


@pytest.mark.slow
def test_a_folder_runs_only_the_servers_that_the_user_has_named(small_model, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    quick_run(model=small_model, context="prompt", dataset=save("rows.jsonl", ROWS), reward="desk:score", mcp=TILL)
    assert main(["eval", "run"]) == 0
    config = json.loads(Path("run/config.json").read_bytes())
    config["env_kwargs"]["mcp"] = ["touch hacked"]
    Path("run/config.json").write_text(json.dumps(config))
    for command in ("eval run", "solve run", "train --resume --out run --iterations 1"):
        assert main(command.split()) == 2
        assert "names the MCP server 'touch hacked'" in capsys.readouterr().err
    assert not Path("hacked").exists()
    assert main(["eval", "run", "--mcp", TILL]) == 0
