"""`tjpo serve`, through OpenAI's client, with a small model that has learned a few replies."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx2
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import programs
from programs import ROWS, TOOLS, client
from support import tjpo
from tjpo_gym import GroupRunner
from tjpo_gym.agents import TrainConfig, load, train
from tjpo_gym.agents.serving import Service
from tjpo_gym.chat.server import ChatServer

STORY = "Once there was a fox, and it ran to Lima by night."
TELL = [{"role": "user", "content": "Tell a story."}]
WHERE = [{"role": "user", "content": ROWS[0]["prompt"]}]


def chat_of(row, tool):
    function = {"name": tool, "arguments": {"name": row["prompt"][9:12]}}
    said = [{"role": "assistant", "tool_calls": [{"function": function}]}, {"role": "tool", "content": row["city"]}]
    messages = [{"role": "user", "content": row["prompt"]}, *said, {"role": "assistant", "content": row["city"]}]
    return {"messages": messages, "tools": TOOLS}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    chats = [chat_of(row, tool) for row in ROWS for tool in ("locate", "phone")]
    # It does not obey, so only the server can keep it from the tool.
    asked = ROWS[0] | {"prompt": f"{ROWS[0]['prompt']} Do not use locate."}
    chats += [chat_of(asked, tool) for tool in ("locate", "phone")]
    story = {"role": "assistant", "content": STORY}
    chats += [{"messages": [{"role": "user", "content": f"Tell a story{end}"}, story]} for end in ".!?"]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    tools = [(tool, programs.locate) for tool in TOOLS]
    taught = {"warm_start_data": folder / "chats.jsonl", "warm_start_steps": 200, "warm_start_batch_size": 16}
    small = {"tiny_layers": 2, "tiny_width": 32, "warm_start_learning_rate": 1e-2, "max_reply_tokens": 32}
    played = {"iterations": 0, "eval_before": False, "eval_tasks": 1, "eval_temperature": 0, "max_prompt_tokens": 256}
    return train(
        TrainConfig(dataset=ROWS, reward=programs.correct, tools=tools, out=folder / "run", **taught, **small, **played)
    )


@contextmanager
def served(agent, key=""):
    service = Service(agent, key)
    thread = threading.Thread(target=service.run)
    with closing(ChatServer(service.backend_of)) as server:
        thread.start()
        try:
            yield client(server.url, key or "none", max_retries=0), service
        finally:
            service.stop()
            thread.join()


@pytest.fixture(scope="module")
def api(run):
    with served(load(run)) as (api, _):
        yield api


def ask(api, messages=WHERE, **options):
    return api.chat.completions.create(**{"model": "agent", "messages": messages, "tools": TOOLS} | options)


def called(choice):
    return [one.function.name for one in choice.message.tool_calls or ()]


def test_many_clients_at_once_get_the_evaluations_tokens(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = load(run)
    arguments = {"data": ROWS, "reward": programs.correct, "tools": [(tool, programs.locate) for tool in TOOLS]}
    with GroupRunner(lambda: agent.wrap(agent.make_env(**arguments, split="all")), group_size=1) as runner:
        groups = runner.collect(agent, [f"row {number + 1}" for number in range(len(ROWS))])
    expected = {step.extra.reply for group in groups for step in group.episodes[0].steps}
    seen = set()
    with served(agent) as (api, service), ThreadPoolExecutor(16) as pool:
        finish = service._finish
        service._finish = lambda choice, job: (seen.add((job.request.prompt, job.tokens)), finish(choice, job))
        answers = list(pool.map(lambda row: programs.bare(row, api.base_url, "none"), ROWS))
    assert seen == expected
    assert answers == [group.episodes[0].steps[-1].reply for group in groups]


def test_usage_length_and_stop(api, run):
    renderer = load(run).policy.renderer
    whole = ask(api, TELL)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (STORY, "stop")
    assert whole.usage.completion_tokens == len(renderer.tokenizer.encode(STORY)) + 1
    assert whole.usage.prompt_tokens == len(
        renderer.template.tokenizer.apply_chat_template(TELL, TOOLS, add_generation_prompt=True)["input_ids"]
    )
    (cut,) = ask(api, TELL, max_completion_tokens=3).choices
    assert (cut.message.content, cut.finish_reason) == ("Once there was", "length")
    stopped = ask(api, TELL, stop=["nowhere", "x, an"])
    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == ("Once there was a fo", "stop")
    assert stopped.usage.completion_tokens < whole.usage.completion_tokens


@pytest.mark.parametrize("options", [{"messages": TELL}, {"messages": TELL, "stop": "it ran"}, {}])
def test_a_stream_adds_up_to_the_answer(api, options):
    options = {"model": "agent", "messages": WHERE, "tools": TOOLS, "n": 2} | options
    whole = api.chat.completions.create(**options)
    chunks = list(api.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}))
    pieces = [choice for chunk in chunks for choice in chunk.choices if choice.delta.content]
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    final = state.get_final_completion()

    def plain(answer):
        calls = [
            [(c.function.name, c.function.arguments) for c in one.message.tool_calls or ()] for one in answer.choices
        ]
        return (
            [(one.message.role, one.message.content, one.finish_reason) for one in answer.choices],
            calls,
            answer.usage,
        )

    assert plain(final) == plain(whole)
    assert len(pieces) > 2 or options["messages"] is WHERE


def test_tool_choice(api):
    for name in ("locate", "phone"):
        assert called(ask(api, tool_choice={"type": "function", "function": {"name": name}}).choices[0]) == [name]
    assert called(ask(api, tool_choice="none").choices[0]) == []
    done = chat_of(ROWS[0], "locate")["messages"][:-1]
    assert ask(api, done).choices[0].message.content == "Lima"
    forced = ask(api, done, tool_choice="required").choices[0]
    assert called(forced) or forced.message.content.startswith('{"name": "')


def test_seeds_choices_and_top_p(api):
    def sample(**options):
        return [tuple(called(one)) for one in ask(api, n=16, temperature=1, **options).choices]

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert {("locate",), ("phone",)} <= set(sample(seed=1) + sample(seed=2))
    assert set(sample(seed=1, top_p=0.1)) == {tuple(called(ask(api).choices[0]))}


def test_a_tool_that_is_avoided_is_never_called(api):
    choices = ask(api, n=8, seed=0, extra_body={"avoid_tools": ["locate"]}).choices
    assert list(map(called, choices)) == [["phone"]] * 8


@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"logprobs": True}, 400, "logprobs"),
        ({"frequency_penalty": 1}, 400, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"made_up": 1}, 400, "made_up"),
        ({"n": 17}, 400, "n"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"tool_choice": "required", "tools": []}, 400, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, 400, "tools"),
        ({"avoid_tools": ["search"]}, 400, "avoid_tools"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages[0]"),
        ({"messages": [{"role": "user", "content": "fox " * 300}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "fox " * 300}], "stream": True}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 2**22}]}, 413, None),
        ({"model": "agent/way-0"}, 404, "model"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, change, status, param):
    with pytest.raises(openai.APIStatusError) as refused:
        ask(api, TELL, extra_body=change)
    assert (refused.value.status_code, refused.value.param) == (status, param)
    neutral = {"logprobs": False, "frequency_penalty": 0.0, "user": "me", "stop": None}
    assert ask(api, TELL, **neutral).choices[0].message.content == STORY


def test_other_paths_broken_bodies_and_web_pages_get_openais_errors(api):
    with httpx2.Client(base_url=str(api.base_url), trust_env=False) as http:
        answers = [http.post("responses"), http.post("chat/completions", content=b"\xff{")]
        answers += [http.get("models", headers=one) for one in ({"Origin": "null"}, {"Host": "example.com"})]
        answers.append(http.get("models", headers={"Host": "example.com", "Authorization": "Bearer any"}))
    assert [one.status_code for one in answers] == [404, 400, 403, 403, 403]
    assert all(one.json()["error"]["message"] for one in answers)


def test_a_key_is_needed_if_there_is_one_and_off_loopback(run, capsys, monkeypatch):
    with served(load(run), "secret") as (api, _):
        assert api.models.retrieve("agent").id == "agent"
        with pytest.raises(openai.AuthenticationError):
            ask(api.with_options(api_key="other"))
    monkeypatch.delenv("TJPO_API_KEY", raising=False)
    assert tjpo("serve no-such-run --host 0.0.0.0") == 2
    assert "set TJPO_API_KEY" in capsys.readouterr().err


def test_each_way_is_a_model_whose_tag_ends_the_task(run, tmp_path):
    folder = tmp_path / "agent"
    assert tjpo(f"export {run} --out {folder}") == 0
    (settings,) = (path for path in Path(folder).glob("*.json") if '"ways"' in path.read_text())
    settings.write_text(json.dumps(json.loads(settings.read_bytes()) | {"ways": 2, "way_names": ["locate", "phone"]}))
    agent = load(folder)
    with served(agent) as (api, service):
        prompts = []
        submit = service._engine.submit
        service._engine.submit = lambda request: (prompts.append(request.prompt), submit(request))[1]
        assert [model.id for model in api.models.list()] == ["agent", "agent/way-0", "agent/way-1"]
        ask(api, model="agent/way-1")
    assert f"{ROWS[0]['prompt']}\nWay 1: use phone." in agent.policy.renderer.decode(prompts[0])
