"""Clients' connections: how they are accepted, and what each may take of memory and time.

`ClientConnection` extends uvicorn's internals, so pyproject.toml bounds its version.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from types import MethodType
from typing import cast

import httptools
from starlette.types import Scope, Send
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from gateway.errors import ApiError

log = logging.getLogger("draftgate")

BACKLOG = 8192
IDLE_TIMEOUT = 75  # seconds; longer than the 60 after which common load balancers give up
SEND_TIMEOUT = 300  # seconds that a client may leave a reply unread, or be unreachable
MAX_HEAD = 64 << 10  # bytes of a request line and its headers; nginx and Envoy allow less
MAX_HEADERS = 256

# Keys of a request's scope. They spare it the task and the timer that ASGI alone would need.
LOST = "draftgate.lost"  # a future, done once the connection is closed
ARRIVED = "draftgate.arrived"  # present once the whole body has been received

_BATCH = 64  # connections a turn; their requests hold up the open streams for tens of milliseconds
_PAUSE = 1.0  # seconds without accepting, once descriptors or memory have run out
_SLICE = 16 << 10  # bytes parsed at once; the parser calls Python as often as every fifth byte
_SHARE = 0.002  # seconds of parsing after which a connection lets the others have a turn


class Acceptor:
    """Serves each connection to `listener` with a new protocol, until it is closed.

    uvloop's own servers accept one connection for each turn of the event loop. Thousands of streams
    make a turn long, and a burst of clients would then wait for seconds in the kernel's queue.
    """

    def __init__(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._listener = listener
        self._protocol = protocol
        self._loop = asyncio.get_running_loop()
        self._adoptions: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux, where connections inherit it
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SEND_TIMEOUT * 1000)
        self._listen()

    async def close(self, take_waiting: bool) -> None:
        """Close the listener. Connections that still wait in its queue are reset unless taken."""
        if take_waiting:
            self._accept(BACKLOG)
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        await asyncio.gather(*self._adoptions)

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept, _BATCH)

    def _accept(self, most: int) -> None:
        for _ in range(most):
            try:
                connection = self._listener.accept()[0]
            except BlockingIOError:
                return
            except ConnectionError:  # the client gave up while it waited
                continue
            except OSError as error:
                self._rest(error)
                return
            adoption = self._loop.create_task(self._adopt(connection))
            self._adoptions.add(adoption)
            adoption.add_done_callback(self._adoptions.discard)

    def _rest(self, error: OSError) -> None:
        """The listener stays readable, so going on would spin."""
        if self._loop.remove_reader(self._listener.fileno()):
            log.warning("new connections must wait: %s", error.strerror)
            self._pause = self._loop.call_later(_PAUSE, self._listen)

    async def _adopt(self, connection: socket.socket) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._protocol, connection)
        except OSError:
            connection.close()


class _Flow(FlowControl):
    unparsed: bytes | memoryview = b""  # read from the socket already; no more is, meanwhile

    def resume_reading(self) -> None:
        if not self.unparsed:
            super().resume_reading()


async def send_whole(
    send: Send, status: int, headers: list[tuple[bytes, bytes]], body: bytes
) -> None:
    """What two messages to uvicorn's `send` would do, in one write. The headers must be valid.

    A second write would be a second system call and packet, and a tenth of a request's CPU.
    """
    cycle = cast(RequestResponseCycle, cast(MethodType, send).__self__)
    if cycle.flow.write_paused and not cycle.disconnected:
        await cycle.flow.drain()
    if cycle.disconnected:
        return
    lines = [b"%b: %b\r\n" % header for header in cycle.default_headers + headers]
    closing = b"" if cycle.keep_alive else b"connection: close\r\n"
    head = (STATUS_LINE[status], b"".join(lines), closing, len(body))
    cycle.transport.writelines((b"%b%b%bcontent-length: %d\r\n\r\n" % head, body))
    cycle.response_started = cycle.response_complete = True
    if not cycle.keep_alive:
        cycle.transport.close()
    cycle.on_response()


def add_headers(send: Send, headers: list[tuple[bytes, bytes]]) -> None:
    """Put these on whatever reply the request gets."""
    cycle = cast(RequestResponseCycle, cast(MethodType, send).__self__)
    cycle.default_headers = cycle.default_headers + headers


class ChunkWriter:
    """What uvicorn's `send` does with a piece of a stream, for a callback that cannot wait."""

    def __init__(self, send: Send) -> None:
        self._cycle = cast(RequestResponseCycle, cast(MethodType, send).__self__)

    def has_room(self) -> bool:
        cycle = self._cycle
        return not (cycle.flow.write_paused or cycle.transport.is_closing())

    def write(self, data: bytes) -> None:
        cycle = self._cycle
        cycle.transport.write(
            b"%x\r\n%b\r\n" % (len(data), data) if cycle.chunked_encoding else data
        )


class ClientConnection(HttpToolsProtocol):
    """uvicorn's protocol, with limits on headers, on silence and on its share of the loop.

    uvicorn's keep-alive timer starts after a reply, and any byte stops it. Here it also starts with
    the connection, and only a complete head stops it.
    """

    flow: _Flow
    _head = 0  # bytes since the last of a body: headers, or chunk extensions and trailers

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow, self._lost = _Flow(transport), self.loop.create_future()
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._lost.set_result(None)

    def data_received(self, data: bytes) -> None:
        if self._head + len(data) <= _SLICE and not self.pipeline:
            self._parse(data)
        else:
            self.flow.unparsed = memoryview(data)
            self._parse_slices()

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            raise _headers_too_large()
        self._head = 0
        self._unset_keepalive_if_required()
        super().on_headers_complete()
        cast(Scope, self.scope)[LOST] = self._lost

    def on_body(self, body: bytes) -> None:
        self._head = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        cast(Scope, self.scope)[ARRIVED] = True
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.flow.unparsed:
            self.loop.call_soon(self._parse_slices)

    def _parse_slices(self) -> None:
        flow, deadline = self.flow, time.perf_counter() + _SHARE
        while flow.unparsed and not self.transport.is_closing():
            if self.pipeline or time.perf_counter() > deadline:
                flow.pause_reading()
                if not self.pipeline:  # or else the reply before theirs resumes it
                    self.loop.call_soon(self._parse_slices)
                return
            size = min(_SLICE, MAX_HEAD - self._head)
            data, flow.unparsed = flow.unparsed[:size], flow.unparsed[size:]
            self._parse(data)
        if not self.pipeline and not (self.cycle and len(self.cycle.body) > HIGH_WATER_LIMIT):
            flow.resume_reading()

    def _parse(self, data: bytes | memoryview) -> None:
        self._head += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass  # it is answered in HTTP/1.1, which declines the offer
        except httptools.HttpParserError as error:
            invalid = ApiError(400, "invalid_http", "The request is not valid HTTP/1.1.")
            self._refuse(error.__context__ if isinstance(error.__context__, ApiError) else invalid)
        else:
            if self._head >= MAX_HEAD:
                self._refuse(_headers_too_large())

    def _refuse(self, error: ApiError) -> None:
        if not (self.cycle and self.cycle.response_started and not self.cycle.response_complete):
            body = error.body()
            head = b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
            self.transport.write(
                STATUS_LINE[error.status] + head + b"connection: close\r\n\r\n" + body
            )
        self.transport.close()


def _headers_too_large() -> ApiError:
    message = f"A request may have {MAX_HEADERS} headers, of {MAX_HEAD >> 10} KiB with its URL."
    return ApiError(431, "headers_too_large", message)
