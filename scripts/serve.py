"""Serve a trained agent through OpenAI's API for chat completions."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import tyro

from tjpo_gym.agents.run.signals import Signals
from tjpo_gym.errors import InputError
from tjpo_gym.scripts import settings

SETTINGS = ("device", "precision", "trust_remote_code", "decode_batch_size", "max_prompt_tokens", "max_reply_tokens")
KEY = "TJPO_API_KEY"


@dataclass(frozen=True)
class Options:
    """The model is `agent`, and `agent/way-K` for each way. If TJPO_API_KEY is set, clients must give that key."""

    run: tyro.conf.Positional[str]
    """A run folder, one of its checkpoints, or an export."""
    host: str = "127.0.0.1"
    """Any address but loopback needs the key."""
    port: int = 8000
    """0 takes a free one."""


def main(arguments: Sequence[str]) -> None:
    options, typed = settings.parse("serve", arguments, Options, SETTINGS)
    from tjpo_gym.chat.server import (
        ChatServer,
        is_loopback,
    )  # Late, as --help should wait neither for this nor for torch.

    key = os.environ.get(KEY, "").strip()
    if not (key or is_loopback(options.host)):
        raise InputError(f"others can reach {options.host!r}, so set {KEY} to a key that clients must give.")
    if not key.isascii():
        raise InputError(f"{KEY} must be ASCII, since it is sent in a header.")
    from tjpo_gym.agents.agent import load_agent
    from tjpo_gym.agents.serving import Service

    service = Service(load_agent(str(Path(options.run).expanduser()), **typed), key)
    with Signals(), closing(ChatServer(service.backend_of, options.host, options.port)) as server:
        print(f"Serving {', '.join(service.models)} at {server.url}", flush=True)
        service.run()
