"""`tjpo eval --endpoint`, and derived interventions, against a scripted server on loopback."""

import json
import re
import socket
import threading
from pathlib import Path

import pytest

import desk
from endpoint import calling, serving
from support import figures_in, files_with, tjpo
from tjpo_gym.chat import client

KEY = "sk-Test0123456789abcdef"
DESK = "--dataset rows.jsonl --reward desk:score --tools desk:login,desk:locate,desk:phone --tasks 8 --rollouts 2"


@pytest.fixture(autouse=True)
def rows_and_a_key(empty_folder, monkeypatch):
    desk.save("rows.jsonl", desk.ROWS)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def agent(request):
    """Logs in, and gives up if that fails. Then it locates, and phones if that fails or is forbidden."""
    question = request["messages"][0]["content"]
    results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    if not results:
        return calling("login", "{}")
    if results[0] != "OK" or results[-1] in desk.CITIES.values():
        return {"content": results[-1] or "Sorry."}
    tool = "phone" if results[1:] or "Do not use locate" in question else "locate"
    return calling(tool, json.dumps({"name": re.search(r"is (\w+)", question)[1]}))


def test_the_server_gets_openais_form_and_the_key_is_never_stored():
    def quoting_the_key(request):
        said = agent(request)
        return said | {"content": said["content"] and f"{said['content']} {KEY}"}

    with serving(quoting_the_key) as (url, requests):
        assert tjpo(f"eval mine --endpoint {url} {DESK} --temperature 0.5 --out e") == 0
    found = figures_in("e")
    assert (found["success"], found["episodes"], found["needed_tools"]) == (1, 16, ["locate", "login"])
    assert {(one["path"], one["key"], one["model"], one["temperature"]) for one in requests} == {
        ("/v1/chat/completions", f"Bearer {KEY}", "mine", 0.5)
    }
    assert len({one["seed"] for one in requests}) == len(requests) == 48
    _, said, result = next(one["messages"] for one in requests if len(one["messages"]) == 3)
    assert said["tool_calls"] == [
        {"id": result["tool_call_id"], "type": "function", "function": {"name": "login", "arguments": "{}"}}
    ]
    assert [tool["function"]["name"] for tool in requests[0]["tools"]] == ["login", "locate", "phone"]
    assert files_with(KEY, ".") == []


def test_episodes_are_played_at_once():
    all_have_asked = threading.Barrier(16)

    def answer(request):
        all_have_asked.wait(timeout=60)
        return {"content": "Lima"}

    with serving(answer) as (url, _):
        assert tjpo(f"eval mine --endpoint {url} {DESK} --out e") == 0


def test_a_game_gets_its_prompt_and_the_first_action_counts():
    with serving(lambda request: {"content": "<action>up</action> <action>down</action>"}) as (url, requests):
        assert tjpo(f"eval mine --endpoint {url} --env tjpo_gym/Sokoban-v0 --tasks 1 --rollouts 1 --out e") == 0
    assert "Admissible actions" in requests[0]["messages"][0]["content"]
    assert {step["info"]["action"] for step in json.loads(Path("e/episodes.jsonl").read_bytes())["steps"]} == {"up"}


def test_a_passing_fault_is_retried_and_a_broken_call_or_a_refusal_is_an_invalid_step(capsys):
    first = [(429, {}), (503, {}), (400, {"error": {"message": "too long"}}), calling("login", "{oh")]
    with serving(lambda request: first.pop(0) if first else agent(request)) as (url, _):
        assert tjpo(f"eval mine --endpoint {url} {DESK} --decode-batch-size 1 --out e") == 0
    episodes = [json.loads(line) for line in Path("e/episodes.jsonl").read_bytes().splitlines()]
    assert sum(not step["info"]["action_valid"] for episode in episodes for step in episode["steps"]) == 2
    assert "the server refused 1 of" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {"error": f"bad key {KEY}"}), "wants another key in OPENAI_API_KEY"),
        ((404, {}), "usually ends in /v1"),
        ((500, {"error": "on fire"}), "on fire"),
        ((400, {"error": "no tools here"}), "no tools here"),
        ((200, {"hello": 1}), "gave no chat completion"),
    ],
)
def test_a_lasting_fault_is_an_error_and_no_loss(answer, message, capsys):
    with serving(lambda request: answer) as (url, requests):
        assert tjpo(f"eval mine --endpoint {url} {DESK} --out e") == 2
    error = capsys.readouterr().err
    assert (message in error, KEY in error, Path("e").exists()) == (True, False, False)
    assert len(requests) <= 16 * 5


def test_an_absent_server_is_named(monkeypatch, capsys):
    monkeypatch.setattr(client, "_RETRIES", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert tjpo(f"eval mine --endpoint http://127.0.0.1:{closed.getsockname()[1]}/v1 {DESK}") == 2
    assert "gave no answer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "seen"),
    [
        ("disruption", "That is not possible now."),
        ("disruption --outage timeout", "The request timed out."),
        ("disruption --outage empty", ""),
        ("constraint", "OK"),
    ],
)
def test_each_tool_of_the_wins_is_taken_away_in_turn(flags, seen, capsys):
    with serving(agent) as (url, requests):
        assert tjpo(f"eval mine --endpoint {url} {DESK} --intervention {flags} --out e") == 0
    blocked = figures_in("e")["by_category"]["blocked"]
    keys = ("success", "success_before", "has_alternative", "turned_to")
    assert {name: [part[key] for key in keys] for name, part in blocked.items()} == {
        "locate": [1, 1, True, "login, phone"],
        "login": [0, 1, False, None],
    }
    assert seen in {message["content"] for one in requests for message in one["messages"] if message["role"] == "tool"}
    printed = capsys.readouterr()
    assert ("no alternative in any rollout" in printed.out, printed.err) == (True, "")
    assert "no alternative in any rollout" in Path("e/report.html").read_text(encoding="utf-8")


def test_an_outage_that_passes_is_survived_by_a_retry_which_is_no_alternative():
    def stubborn(request):
        has_found = request["messages"][-1]["content"] in desk.CITIES.values()
        name = re.search(r"is (\w+)", request["messages"][0]["content"])[1]
        return (
            {"content": request["messages"][-1]["content"]} if has_found else calling("locate", f'{{"name": "{name}"}}')
        )

    with serving(stubborn) as (url, _):
        for tries, success in ((1, 1), (99, 0)):
            assert (
                tjpo(
                    f"eval mine --endpoint {url} {DESK} --intervention disruption --outage-tries {tries} --out {tries}"
                )
                == 0
            )
            found = figures_in(str(tries))
            assert (found["success"], found["by_category"]["blocked"]["locate"]["has_alternative"]) == (success, False)
            assert found["after_errors"][0]["then"] == "the same call again"


def test_an_agent_with_no_win_has_nothing_to_take_down(capsys):
    with serving(lambda request: {"content": "No idea."}) as (url, _):
        assert tjpo(f"eval mine --endpoint {url} {DESK} --intervention disruption") == 2
    assert "nothing to take down" in capsys.readouterr().err


def test_a_forbidden_call_that_fails_is_a_violation_too(capsys):
    def tries_it_anyway(request):
        if len(request["messages"]) == 3 and "Do not use locate" in request["messages"][0]["content"]:
            return calling("locate", '{"name": "Nobody"}')
        return agent(request)

    with serving(tries_it_anyway) as (url, _):
        assert tjpo(f"eval mine --endpoint {url} {DESK} --intervention constraint --out e") == 0
    assert (figures_in("e")["success"], figures_in("e")["violation_rate"]) == (0, 1)
    assert "100.0% of the episodes disobeyed" in capsys.readouterr().out
