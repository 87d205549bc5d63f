"""The chat-completions server, for training and for serving. A request goes to the backend that its key names."""

import asyncio
import ipaddress
import json
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from tjpo_gym.chat.protocol import MAX_BYTES, Answer, ChatRequest, Piece, Refusal, choice_of, read_request, usage_of
from tjpo_gym.errors import InputError

LOOPBACK = "127.0.0.1"
_SECONDS_TO_KEEP_ALIVE = 75  # Longer than clients do, so that none sends into a connection that is being closed.
_SECONDS_TO_CLOSE = 2


class Pending:
    """A request whose client waits. Any thread may `post` what it gets: an `Answer` for each choice, or a `Refusal`."""

    def __init__(self, request: ChatRequest) -> None:
        self.request = request
        self.is_over = False  # The client has its answer, or has hung up.
        self._loop = asyncio.get_running_loop()
        self._events = asyncio.Queue[Piece | Answer | Refusal]()

    def post(self, event: Piece | Answer | Refusal) -> None:
        with suppress(RuntimeError):  # The server has closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def next_event(self) -> Piece | Answer:
        event = await self._events.get()
        if isinstance(event, Refusal):
            raise event
        return event


class Backend(Protocol):
    @property
    def models(self) -> Sequence[str]: ...

    def submit(self, pending: Pending) -> None:
        """Take a request without blocking, or raise `Refusal`."""

    def note(self, refusal: Refusal) -> None:
        """Hear of a request that could not be read."""


class ChatServer:
    """Serves from a thread of its own until it is closed. `backend_of` maps a client's key to its backend, or None."""

    def __init__(self, backend_of: Callable[[str], Backend | None], host: str = LOOPBACK, port: int = 0) -> None:
        self._backend_of = backend_of
        self._pending: set[Pending] = set()
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, OverflowError, TypeError) as error:
            raise InputError(f"cannot listen on port {port} of {host}: {error}.") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each answer would wait 40 ms.
        listener.listen(socket.SOMAXCONN)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        routes = [Route("/v1/chat/completions", self._complete, methods=["POST"]), Route("/v1/models", self._models)]
        routes.append(Route("/v1/models/{name:path}", self._models))
        app = Starlette(routes=routes, exception_handlers={Refusal: _refuse, HTTPException: _refuse})
        options: dict[str, Any] = {"log_config": None, "log_level": "error", "access_log": False, "ws": "none"}
        options |= {"timeout_keep_alive": _SECONDS_TO_KEEP_ALIVE, "timeout_graceful_shutdown": _SECONDS_TO_CLOSE}
        self._server = uvicorn.Server(uvicorn.Config(app, lifespan="off", **options))
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="chat server", daemon=True)
        self._thread.start()
        while not self._server.started and self._thread.is_alive():  # Closed before that, it would leave its port open.
            time.sleep(0.001)

    def close(self) -> None:
        for pending in list(self._pending):
            pending.post(Refusal("The server is closing.", status=503))
        self._server.should_exit = True
        self._thread.join()

    def _backend(self, request: Request) -> Backend:
        key = request.headers.get("authorization", "").partition(" ")[2].strip()
        # A web page can reach loopback from the user's browser, which then says where the page is from.
        is_foreign = "origin" in request.headers or not is_loopback(request.url.hostname or "")
        if is_foreign and self._backend_of(""):
            raise Refusal(
                "A request from a web page, or to another host's name, needs a server with a key.", status=403
            )
        backend = self._backend_of(key)
        if backend is None:
            raise Refusal("The key is wrong, or its episode has ended.", code="invalid_api_key", status=401)
        return backend

    async def _models(self, request: Request) -> Response:
        names = self._backend(request).models
        models = {name: {"id": name, "object": "model", "created": 0, "owned_by": "tjpo-gym"} for name in names}
        name = request.path_params.get("name")
        if name and name not in models:
            raise no_such_model(names)
        return _json(models[name] if name else {"object": "list", "data": list(models.values())})

    async def _complete(self, request: Request) -> Response:
        backend = self._backend(request)
        try:
            pending = Pending(read_request(await _body_of(request)))
        except Refusal as refusal:
            backend.note(refusal)
            raise
        events = self._events(pending, backend, request)
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": pending.request.model}
        if pending.request.streams:  # The first event may be a refusal, which needs its own status.
            chunks = _chunks(pending.request, head | {"object": "chat.completion.chunk"}, await anext(events), events)
            return StreamingResponse(chunks, media_type="text/event-stream")
        answers = sorted([event async for event in events if isinstance(event, Answer)], key=lambda one: one.choice)
        choices = list(map(choice_of, answers))
        return _json(head | {"object": "chat.completion", "choices": choices, "usage": usage_of(answers)})

    async def _events(self, pending: Pending, backend: Backend, request: Request) -> AsyncIterator[Piece | Answer]:
        async def watch() -> None:
            await request.receive()  # After the body, there is only the news that the client has hung up.
            pending.is_over = True
            pending.post(Refusal("The client has hung up."))

        watcher = asyncio.ensure_future(watch())
        self._pending.add(pending)
        try:
            backend.submit(pending)
            missing = pending.request.choices
            while missing:
                event = await pending.next_event()
                missing -= isinstance(event, Answer)
                yield event
        finally:
            pending.is_over = True
            watcher.cancel()
            self._pending.discard(pending)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def no_such_model(names: Sequence[str]) -> Refusal:
    return Refusal(f"There is no such model. This server has: {', '.join(names)}.", "model", "model_not_found", 404)


async def _body_of(request: Request) -> bytes:
    too_large = Refusal(f"A request can have {MAX_BYTES:,} bytes at most.", code="request_too_large", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    body = bytearray()
    with suppress(ClientDisconnect):
        async for part in request.stream():
            body += part
            if len(body) > MAX_BYTES:
                raise too_large
    return bytes(body)


async def _chunks(
    request: ChatRequest, head: dict[str, Any], first: Piece | Answer, events: AsyncIterator[Piece | Answer]
) -> AsyncIterator[str]:
    streamed = [""] * request.choices
    answers = []
    event: Piece | Answer | None = first
    try:
        while event:
            if isinstance(event, Answer):
                answers.append(event)
                choice = choice_of(event, streamed=streamed[event.choice])
            else:
                delta = {"content": event.text} | ({} if streamed[event.choice] else {"role": "assistant"})
                choice = {"index": event.choice, "delta": delta, "finish_reason": None}
                streamed[event.choice] += event.text
            yield f"data: {json.dumps(head | {'choices': [choice]})}\n\n"
            event = await anext(events, None)
        if request.streams_usage:
            yield f"data: {json.dumps(head | {'choices': [], 'usage': usage_of(answers)})}\n\n"
    except Refusal as refusal:
        yield f"data: {json.dumps(refusal.body)}\n\n"
    yield "data: [DONE]\n\n"


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        hint = "This server has POST /v1/chat/completions and GET /v1/models, and no other API, such as Responses."
        error = Refusal(f"{error.detail}. {hint}", status=error.status_code)
    return _json(error.body, error.status)


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")  # In ASCII, even a lone surrogate.
