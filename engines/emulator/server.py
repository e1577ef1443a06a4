"""Serves the emulator's routes, in bare ASGI: a framework would cost more CPU than the engine."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from engines.emulator.agent_replies import MessageWriter, ResponseWriter
from engines.emulator.answers import compose
from engines.emulator.metrics import MetricsPage
from engines.emulator.options import VLLM_VERSION, Options
from engines.emulator.pacer import Delivery, Pacer
from engines.emulator.replies import DONE, ReplyWriter, event, models_page
from engines.emulator.requests import ApiRefusal, read_prompts, read_request
from engines.emulator.translations import from_messages, from_responses
from engines.plugin import protocol
from engines.simulator.live import LiveEngine, start_engine
from engines.simulator.sequences import Job
from policies.lengths.control import fixed_status
from policies.requests import MAX_TOKENS

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_MESSAGES, _RESPONSES = "/v1/messages", "/v1/responses"
_TRANSLATIONS = {_MESSAGES: from_messages, _RESPONSES: from_responses}
_EVENTS = b"text/event-stream; charset=utf-8"
_NOT_WITH_SPECULATION = (
    "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding."
)
_BACKLOG = 4096

Writer = ReplyWriter | MessageWriter | ResponseWriter


class InjectedFaults(msgspec.Struct, forbid_unknown_fields=True):
    health: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    slowdown: Annotated[float, msgspec.Meta(ge=0.01, le=1e6)] = 1.0


class Emulator:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.simulated = start_engine(options.profile())
        self.url = ""  # set once it listens
        self._pacer = Pacer(self.simulated, options.time_scale)
        self._started = time.time()
        self._page = MetricsPage(
            self.simulated, options.names[0], self._started, options.time_scale
        )
        self._has_plugin = options.plugin or options.setting.live

    def status(self) -> dict[str, Any]:
        """The plugin's."""
        if isinstance(self.simulated, LiveEngine):
            return self.simulated.control.status()
        return fixed_status("the engine does not speculate")

    def configure(self, options: dict[str, Any]) -> None:
        if isinstance(self.simulated, LiveEngine):
            self.simulated.control.configure(options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers, key = scope["path"], dict(scope["headers"]), self.options.api_key
        authorized = not key or headers.get(b"authorization") == f"Bearer {key}".encode()
        try:
            if not authorized and path.startswith("/v1"):
                await _respond(send, {"error": "Unauthorized"}, 401)
            elif path == protocol.ROUTE and self._has_plugin:
                body = await _read(receive) if scope["method"] == "POST" else b"{}"
                code, reply = protocol.answer(body.decode("latin-1"), self.status, self.configure)
                await _respond(send, reply, code)
            elif scope["method"] != "POST":
                await self._show(path, send)
            elif path in (_CHAT, _COMPLETIONS, _MESSAGES, _RESPONSES):
                request_id = headers.get(b"x-request-id", b"").decode("latin-1")
                await self._generate(path, request_id, receive, send)
            elif path == f"{_MESSAGES}/count_tokens":
                request = read_request(await _read(receive), self.options, from_messages)
                (prompt,) = read_prompts(request, chat=True, context=MAX_TOKENS)
                await _respond(send, {"input_tokens": prompt.tokens})
            elif path == "/emulator":
                await _respond(send, self._inject(await _read(receive)))
            else:
                await _respond(send, {"detail": "Not Found"}, 404)
        except ApiRefusal as refusal:
            error = refusal.anthropic if path.startswith(_MESSAGES) else refusal.body
            await _respond(send, error, refusal.status)

    async def _show(self, path: str, send: Send) -> None:
        if path == "/health":
            await _respond(send, b"", kind=b"text/plain")
        elif path == "/metrics":
            page = self._page.render()
            if self._has_plugin:
                page += protocol.metrics(self.status()).encode()
            await _respond(send, page, kind=b"text/plain; version=0.0.4; charset=utf-8")
        elif path == "/v1/models":
            await _respond(send, models_page(self.options, self._started))
        elif path == "/version":
            await _respond(send, {"version": VLLM_VERSION})
        elif path == "/load":
            load = len(self.simulated.running) + len(self.simulated.waiting)
            await _respond(send, {"server_load": load})
        else:
            await _respond(send, {"detail": "Not Found"}, 404)

    def _inject(self, body: bytes) -> InjectedFaults:
        try:
            faults = msgspec.json.decode(body, type=InjectedFaults)
        except ValueError as error:
            raise ApiRefusal(str(error)) from None
        self.simulated.health, self.simulated.slowdown = faults.health, faults.slowdown
        return faults

    async def _generate(self, path: str, request_id: str, receive: Receive, send: Send) -> None:
        options = self.options
        request = read_request(await _read(receive), options, _TRANSLATIONS.get(path))
        prompts = read_prompts(request, path != _COMPLETIONS, options.context)
        if options.setting.speculates and request.forbids_speculation:
            refusal = ApiRefusal(_NOT_WITH_SPECULATION)
            if not request.stream:
                raise refusal
            await _respond(send, event(refusal.body) + DONE, kind=_EVENTS)
            return
        jobs = []
        for prompt in prompts:
            for index in range(request.n or 1):
                answer = compose(request, prompt, index, options.context)
                sizes = prompt.tokens, len(answer.tokens)
                jobs.append((Job(request.label, *sizes, prompt.prefixes, answer.seed), answer))
        reply: Writer
        if path == _MESSAGES:
            reply = MessageWriter(options, prompts[0], request_id)
        elif path == _RESPONSES:
            reply = ResponseWriter(options, request, prompts[0])
        else:
            reply = ReplyWriter(options, request, prompts, path == _CHAT, request_id)
        delivery = Delivery(bool(request.stream))
        self._pacer.submit(delivery, jobs, protocol.hints(request.vllm_xargs))
        watch = asyncio.create_task(_watch(delivery, receive))
        try:
            await (_stream if request.stream else _answer)(delivery, reply, send)
        finally:
            watch.cancel()
            self._pacer.release(delivery)
            for choice in delivery.choices:
                self._page.count(choice.sequence)


async def _answer(delivery: Delivery, reply: Writer, send: Send) -> None:
    await delivery.changed.wait()
    if not delivery.abandoned:
        await _respond(send, reply.whole(delivery.choices))


async def _stream(delivery: Delivery, reply: Writer, send: Send) -> None:
    headers = [(b"content-type", _EVENTS)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if opening := reply.opening():
        await send({"type": "http.response.body", "body": opening, "more_body": True})
    more = True
    while more:
        await delivery.changed.wait()
        if delivery.abandoned:
            return
        delivery.changed.clear()
        body = b"".join([reply.piece(*piece) for piece in delivery.pieces])
        delivery.pieces.clear()
        if not (more := delivery.unfinished > 0):
            body += reply.ending(delivery.choices)
        await send({"type": "http.response.body", "body": body, "more_body": more})


async def _watch(delivery: Delivery, receive: Receive) -> None:
    await receive()  # after the body, the only message is that the client has gone
    delivery.abandoned = True
    delivery.changed.set()


async def _read(receive: Receive) -> bytes:
    pieces = []
    while True:
        message = await receive()
        pieces.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(pieces)


async def _respond(
    send: Send, content: Any, status: int = 200, kind: bytes = b"application/json"
) -> None:
    body = content if isinstance(content, bytes) else msgspec.json.encode(content)
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


@contextlib.asynccontextmanager
async def emulate(
    options: Options, host: str = "127.0.0.1", port: int = 0
) -> AsyncIterator[Emulator]:
    """Serve until the block ends, which cuts any open stream as the end of vLLM does."""
    emulator, state = Emulator(options), ServerState()
    config = uvicorn.Config(
        emulator, ws="none", log_config=None, access_log=False, proxy_headers=False
    )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    emulator.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    # uvicorn's own server would take over the signals, and needs 0.2 s to stop.
    server = await asyncio.get_running_loop().create_server(
        lambda: HttpToolsProtocol(config, state, {}), sock=listener, backlog=_BACKLOG
    )
    try:
        yield emulator
    finally:
        server.close()
        for connection in list(state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)
        if state.tasks:
            await asyncio.wait(state.tasks)
