"""An agent program on OpenAI's client, which finds a parcel by either of two tools. As a script, it writes tasks."""

import json
import random
from pathlib import Path

from openai import OpenAI

KEYS = {"by_name": ("name", "string"), "by_number": ("number", "integer")}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": tool,
            "description": "Find a parcel.",
            "parameters": {"type": "object", "properties": {key: {"type": kind}}, "required": [key]},
        },
    }
    for tool, (key, kind) in KEYS.items()
]


def run(task: dict, base_url: str, api_key: str) -> float:
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": task["prompt"]}]
    for _ in range(4):
        message = client.chat.completions.create(model="agent", messages=messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return float(task["depot"] in message.content)
        messages.append(message)
        for call in message.tool_calls:
            key, _ = KEYS.get(call.function.name, ("", ""))
            is_right = key and json.loads(call.function.arguments) == {key: task[key]}
            result = task["depot"] if is_right else "Error: no such parcel."
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0


if __name__ == "__main__":
    rng = random.Random(0)
    names = ["Anna", "Ben", "Carl", "Diana", "Emma", "Frank", "Grace", "Henry", "Julia", "Kevin", "Laura", "Mark"]
    with Path("parcels.jsonl").open("w", encoding="utf-8") as file:
        for _ in range(500):
            row = {"name": rng.choice(names), "number": rng.randrange(100, 1000), "depot": f"D{rng.randrange(10, 100)}"}
            print(
                json.dumps({"prompt": "From {name}, number {number}. Where is my parcel?".format(**row)} | row),
                file=file,
            )
