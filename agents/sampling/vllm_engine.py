"""Samples from a stock `vllm serve`, by token ids, and sends it new weights as a folder that it can read."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from copy import deepcopy
from http import HTTPStatus
from pathlib import Path
from threading import BoundedSemaphore, Thread
from typing import Any

import httpx2
import torch
from safetensors import safe_open
from transformers import AutoConfig, PreTrainedTokenizerBase

from tjpo_gym.agents.sampling.engine import Completion, Request, StopRule
from tjpo_gym.errors import InputError
from tjpo_gym.hashing import derive_seed, fingerprint
from tjpo_gym.replies import TAGS, ReplyFormat

_PAUSES = (1.0, 2.0, 4.0)  # Seconds before each retry. Together they are less than a server takes to start again.
_TIMEOUT = 600.0
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)
_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
# Left out, the first three would come from the checkpoint's own generation config.
_FIXED_PARAMETERS = {"top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
_CURES = {
    "/server_info": "Start it with VLLM_SERVER_DEV_MODE=1.",
    "/v1/load_lora_adapter": "It needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, a --max-lora-rank of at "
    "least the adapter's, the run's folder under the same path, and for a mixture's experts "
    "--enable-mixed-moe-lora-format.",
    "/collective_rpc": "It needs the run's folder under the same path.",
}


class VllmServer:
    """The HTTP interface of a server. Making one checks that it answers, and that its settings suit training."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        key = os.environ.get("VLLM_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)  # The engine limits the requests.
        self._client = httpx2.Client(headers=headers, timeout=_TIMEOUT, limits=limits, trust_env=False)
        try:
            self.name = next(one["id"] for one in self.call("/v1/models")["data"] if not one.get("parent"))
            self.settings = self.call("/server_info?config_format=json")["vllm_config"]["model_config"]
        except (TypeError, KeyError, StopIteration) as error:
            raise InputError(f"what answers at {self.url} is no vLLM server; check --engine-url.") from error
        if self.settings["logprobs_mode"] != "processed_logprobs":
            raise self.error(
                "ignores the temperature in its log-probabilities. Add --logprobs-mode processed_logprobs."
            )

    def call(self, path: str, body: dict[str, Any] | None = None, *, may_be_absent: bool = False) -> Any:
        """Get `path`, or post to it. A lost connection and a busy server are tried again, a few times."""
        for pause in (0.0, *_PAUSES):
            time.sleep(pause)
            try:
                response = self._client.request("GET" if body is None else "POST", self.url + path, json=body)
            except httpx2.TimeoutException as error:
                raise self.error(f"has not answered {path} in {_TIMEOUT:g} seconds.") from error
            except httpx2.TransportError as error:
                cause = str(error)
                continue
            if response.is_success or (may_be_absent and response.status_code == HTTPStatus.NOT_FOUND):
                return response.json() if "json" in response.headers.get("Content-Type", "") else None
            cause = f"status {response.status_code}, {response.text[:500]}"
            if response.status_code not in _BUSY:
                raise self.error(f"refused {path}: {cause}. {_CURES.get(path.partition('?')[0], '')}")
        raise self.error(f"does not answer, after {len(_PAUSES) + 1} tries: {cause}. Start it, or check --engine-url.")

    def error(self, fault: str) -> InputError:
        resume = "A run that has begun goes on with --resume."
        return InputError(f"the vLLM server at {self.url} {fault.strip()} {resume}")


class VllmEngine:
    """Sends each request from a thread of its own, so that the server batches them and a short reply comes back early.

    Of several processes with one server, only the one that `sends` loads the weights.
    """

    def __init__(
        self,
        server: VllmServer,
        tokenizer: PreTrainedTokenizerBase,
        *,
        batch_size: int,
        reply_format: ReplyFormat = TAGS,
        sends: bool = True,
    ) -> None:
        self._server = server
        self._sends = sends
        self._name = server.name
        # A tokenizer cannot be used while another thread encodes with it.
        self._stop = StopRule(deepcopy(tokenizer), reply_format)
        self._slots = BoundedSemaphore(batch_size)
        self._is_closed = False

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the server's weights, beyond which none need be sent."""
        return getattr(torch, self._server.settings["dtype"].removeprefix("torch."))

    def require_model(self, config: Any) -> None:
        """Refuse a server whose model has another shape than this Hugging Face config, before weights can ruin it."""
        name = self._server.settings["model"]
        try:
            served = AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False).get_text_config()
        except (OSError, ValueError):  # This machine does not know it. The log-probabilities are still compared.
            return
        for key in _SHAPE:
            theirs, ours = getattr(served, key, None), getattr(config, key, None)
            if theirs != ours:
                raise self._server.error(f"has another model, {name}, whose {key} is {theirs} and not {ours}.")

    def update_weights(self, folder: Path) -> None:
        path = str(folder.resolve())
        call = self._server.call
        is_adapter = (folder / "adapter_config.json").is_file()
        self._name = f"tjpo-{fingerprint(path)}" if is_adapter else self._server.name
        if not self._sends:
            return
        if is_adapter:  # Loaded anew, it gets a new id, so no worker can mistake its copy for the present one.
            call("/v1/unload_lora_adapter", {"lora_name": self._name}, may_be_absent=True)
            with safe_open(folder / "adapter_model.safetensors", "pt") as file:
                # peft keeps the adapters of a layer's experts in one tensor.
                is_fused = any(".experts.lora_" in name for name in file.keys())  # noqa: SIM118
            call("/v1/load_lora_adapter", {"lora_name": self._name, "lora_path": path, "is_3d_lora_weight": is_fused})
        else:
            try:
                call("/pause?mode=wait", {})
                call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
            finally:
                call("/resume", {})
        for pause in (0.0, *_PAUSES):  # It holds keys and values that the old weights made.
            time.sleep(pause)
            if call("/reset_prefix_cache", {})["success"]:
                return
        raise self._server.error("cannot reset its prefix cache, since it is busy with another client's requests.")

    def complete(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        futures: list[Future[Completion]] = [Future() for _ in requests]
        for pair in zip(requests, futures, strict=True):
            Thread(target=self._fulfil, args=pair, daemon=True).start()  # An executor's would hold up Ctrl-C.
        return futures

    def close(self) -> None:
        """Send none of the requests that are still waiting."""
        self._is_closed = True

    def _fulfil(self, request: Request, future: Future[Completion]) -> None:
        with self._slots:
            try:
                future.set_result(self._complete(request))
            except Exception as error:
                future.set_exception(error)

    def _complete(self, request: Request) -> Completion:
        tokens: list[int] = []
        logprobs: list[float] = []
        # The server stops at any closing tag, so after one in a thought it is asked to go on. A presence penalty would
        # then forget the reply so far; with one, the server writes on, and the rest is cut off here.
        stops_at_tag = request.stop_at_action and not request.decoding.presence_penalty
        while not self._is_closed:
            body = request.decoding._asdict() | {
                "model": self._name,
                "prompt": [*request.prompt, *tokens],
                "max_tokens": request.max_tokens - len(tokens),
                "seed": derive_seed("vllm", request.seed, len(tokens)) % 2**63,
                "stop": [self._stop.reply_format.stop] if stops_at_tag else [],
                "stop_token_ids": request.stop_tokens,
            }
            body |= _FIXED_PARAMETERS
            choice = self._server.call("/v1/completions", body)["choices"][0]
            checked = len(tokens)
            tokens += choice["token_ids"]
            logprobs += choice["logprobs"]["token_logprobs"]
            for end in range(checked + 1, len(tokens) + 1):
                if self._stop.ends(request, tokens[:end]):
                    return Completion(tuple(tokens[:end]), tuple(logprobs[:end]))
            if choice["finish_reason"] != "stop":
                raise self._server.error(f"ended a reply early ({choice['finish_reason']}). Check its --max-model-len.")
        raise CancelledError  # The run has ended.
