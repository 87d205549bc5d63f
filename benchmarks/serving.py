"""Tokens a second of `tjpo serve` and of `transformers serve`, with the same greedy requests from many clients.

Give it an export that was trained on Helpdesk. The long replies are those of SmolLM2 as it comes.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai
import tyro

from tjpo_gym.envs.helpdesk import HelpdeskEnv

BIN = Path(sys.executable).parent
Conversation = list[dict[str, Any]]  # Requests, each of which is sent once the last has been answered.

# Without continuous batching, it is slower on both workloads.
_TRANSFORMERS = "transformers serve agent --host 127.0.0.1 --continuous-batching --cb-num-blocks 256"
SERVERS = {
    "tjpo serve": "tjpo serve agent",
    "transformers serve, fp32": f"{_TRANSFORMERS} --dtype float32",
    "transformers serve, bf16": f"{_TRANSFORMERS} --dtype bfloat16",
}
_TOPICS = ("rivers", "bread", "chess", "bees", "maps", "glass", "tides", "wool")
_FORMS = ("Explain {} to a child.", "Write a short history of {}.", "List five facts about {}.", "Write a poem on {}.")


@dataclass(frozen=True)
class Options:
    helpdesk: tyro.conf.Positional[Path]
    clients: int = 16
    servers: tuple[str, ...] = tuple(SERVERS)
    seconds: float = 15.0
    """No conversation is begun after so long."""


def tool_use(split: str) -> Iterator[Conversation]:
    """The requests of the expert's episodes, so that every server gets the same."""
    env = HelpdeskEnv(split=split)
    for task_id in env.task_ids[:256]:
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": env.reset(seed=0, options={"task_id": task_id})[0]}
        ]
        requests = []
        has_ended = False
        while not has_ended:
            requests.append({"messages": list(messages), "tools": env.tools, "max_tokens": 32})
            call = json.loads(command := env.expert_action())
            result, _, has_ended, _, _ = env.step(command)
            function = call | {"arguments": json.dumps(call["arguments"])}
            messages.append(
                {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
            )
            messages.append({"role": "tool", "tool_call_id": "a", "content": result})
        yield requests


def long_replies(split: str) -> Iterator[Conversation]:
    for form in _FORMS:
        for topic in _TOPICS:
            content = form.format(topic if split == "test" else "stones")
            yield [{"messages": [{"role": "user", "content": content}], "max_tokens": 128 if split == "test" else 4}]


@contextmanager
def serving(command: str, folder: Path) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program, *words = command.split()
    options: dict[str, Any] = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    options["env"] = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen([BIN / program, *words, "--device", "cpu", "--port", str(port)], **options) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        finally:
            server.kill()


def tokens_a_second(client: openai.OpenAI, conversations: list[Conversation], options: Options) -> float:
    def converse(requests: Conversation) -> int:
        if time.perf_counter() - started > options.seconds:
            return 0
        tokens = 0
        for request in requests:
            try:
                tokens += client.chat.completions.create(
                    model="agent", temperature=0, **request
                ).usage.completion_tokens
            except openai.BadRequestError as error:  # As for a call that it has written and cannot read.
                print(f"A request was refused: {error!s:.200}", file=sys.stderr)
        return tokens

    started = time.perf_counter()
    with ThreadPoolExecutor(options.clients) as pool:
        return sum(pool.map(converse, conversations)) / (time.perf_counter() - started)


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folders = {tool_use: Path(temporary, "tools"), long_replies: Path(temporary, "text")}
        for folder in folders.values():
            folder.mkdir()
        (folders[tool_use] / "agent").symlink_to(options.helpdesk.resolve())
        untrained = "--iterations 0 --warm-start-steps 0 --eval-tasks 1 --eval-rollouts 1 --no-eval-before --out run"
        for command in (f"train helpdesk-smol {untrained}", "export run --out agent"):
            subprocess.run([BIN / "tjpo", *command.split()], cwd=folders[long_replies], check=True, capture_output=True)
        print("| Tokens a second | Tool use | Long replies |\n|---|---|---|")
        for name in options.servers:
            cells = []
            for workload, folder in folders.items():
                with serving(SERVERS[name], folder) as client:
                    tokens_a_second(client, list(workload("train"))[:2], options)  # To warm it up.
                    cells.append(f"{tokens_a_second(client, list(workload('test')), options):.0f}")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
