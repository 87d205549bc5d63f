"""A user's agent programs. Each finds where a customer lives, by one of two tools."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx2
import openai

CITIES = {"Ada": "Lima", "Ben": "Oslo"}
ROWS = [{"prompt": f"Where is {name}? ({n})", "city": city, "n": n} for name, city in CITIES.items() for n in range(10)]
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("locate", "phone")]
MODEL = "agent"


def client(base_url, api_key, **options):
    # Without TLS, a client takes a millisecond to make.
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=httpx2.Client(verify=False), **options)


def note(line):
    with Path("notes.txt").open("a") as file:
        print(line, file=file)


def bare(task, base_url, api_key):
    messages = [{"role": "user", "content": task["prompt"]}]
    with client(base_url, api_key) as api:
        for _ in range(4):
            message = api.chat.completions.create(model=MODEL, messages=messages, tools=TOOLS).choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message)
            for call in message.tool_calls:
                note(call.function.name)
                result = CITIES.get(json.loads(call.function.arguments).get("name"), "Error: no such customer")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


def locate(name: str) -> str:
    """Say where a customer is."""
    return CITIES[name]


async def with_the_agents_sdk(task, base_url, api_key):
    from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool

    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as api:
        model = OpenAIChatCompletionsModel(MODEL, api)
        finder = Agent(name="finder", instructions="Find them.", tools=[function_tool(locate)], model=model)
        desk = Agent(name="desk", instructions="Pass it on.", handoffs=[finder], model=model)
        result = await Runner.run(desk, task["prompt"], max_turns=4, run_config=RunConfig(tracing_disabled=True))
    return result.final_output


def with_langgraph(task, base_url, api_key):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    model = ChatOpenAI(model=MODEL, base_url=base_url, api_key=api_key).bind_tools([locate])
    graph = StateGraph(MessagesState)
    graph.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([locate], handle_tool_errors=True))
    graph.add_edge(START, "agent")
    graph.add_conditional_edges("agent", tools_condition)
    graph.add_edge("tools", "agent")
    state = graph.compile().invoke({"messages": [("user", task["prompt"])]}, {"recursion_limit": 8})
    return state["messages"][-1].content


def correct(completions, city, **kwargs):
    return [float(wanted == completion) for completion, wanted in zip(completions, city, strict=True)]


def one_request(task, base_url, api_key, **options):
    with client(base_url, api_key) as api:
        messages = [{"role": "user", "content": f"{task['prompt']} It is {time.time_ns() % 997}."}]
        return api.chat.completions.create(model="gpt-4o", messages=messages, **options)


def unreliable(task, base_url, api_key):
    """One episode in ten fails, in each way in turn."""
    reply = one_request(task, base_url, api_key).choices[0].message.content
    note(json.dumps([os.getpid(), base_url]))
    number = next(_EPISODES)
    if number % 10 == 0:
        note("failed")
        match number // 10 % 5:
            case 0:
                raise KeyError("a bug")
            case 1:
                sys.exit(0)
            case 2:
                threading.Event().wait()
            case 3:
                child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
                note(json.dumps([child.pid, base_url]))
                child.wait()
            case 4:
                while True:
                    time.sleep(0.01)
    return float(len(reply) % 2)


_EPISODES = iter(range(1, 10**6))
