"""Helpdesk as an agent program on OpenAI's client. Run as a script, it writes the tasks into the working folder."""

import json
from pathlib import Path
from typing import Any

import openai

from tjpo_gym.envs.helpdesk import HelpdeskEnv, make_task

# The connections are shared, since a new client spends most of its time on loading certificates.
_CLIENT = openai.OpenAI(api_key="none")


def run(task: dict[str, Any], base_url: str, api_key: str) -> float:
    client = _CLIENT.with_options(base_url=base_url, api_key=api_key)
    desk = HelpdeskEnv(split=task["id"].split()[0])
    desk.reset(seed=0, options={"task_id": task["id"]})
    messages: list[Any] = [{"role": "user", "content": task["prompt"]}]
    while True:
        message = client.chat.completions.create(model="agent", messages=messages, tools=desk.tools).choices[0].message
        messages.append(message)
        for call in message.tool_calls or [None]:
            command = {"name": call.function.name, "arguments": call.function.arguments} if call else "No call."
            result, reward, terminated, truncated, info = desk.step(json.dumps(command))
            if terminated or truncated:
                return reward
            sender = {"role": "tool", "tool_call_id": call.id} if call else {"role": "user"}
            messages.append(sender | {"content": result if info["action_valid"] else f"Error: {result}"})


if __name__ == "__main__":
    for split in ("train", "test"):
        rows = ({"id": name, "prompt": make_task(name).text} for name in HelpdeskEnv(split=split).task_ids)
        Path(f"helpdesk-{split}.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
