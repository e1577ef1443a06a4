"""An HTTP/1.1 client for one engine, thin enough to sit on the token path.

Parsing is llhttp's, through httptools. aiohttp would add a sixth to the gateway's CPU, and
would bring what a relay must not have: a cap on connections, a total timeout, redirects,
proxies and decompression.
"""

import asyncio
import functools
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast
from urllib.parse import urlsplit

import httptools

CONNECT_TIMEOUT = 5.0  # seconds
KEEP_ALIVE = 4.0  # seconds; vLLM closes an idle connection after 5
MAX_BUFFER = 64 << 10  # bytes held for a slow reader before the socket stops being read
MAX_HEAD = 1 << 20  # bytes of a reply before its body
MAX_REPLY = 512 << 20  # bytes of a reply that is read whole
MAX_PAGE = 16 << 20  # the same, of a reply to the gateway's own question
# Seconds within which a reused connection that closes had been closed before the request came.
# Later, the engine may have begun the work, and it is not for the client to repeat that.
RESEND_WITHIN = 0.25
# A host that vanishes sends no reset. It is noticed after 15 s of silence and 3 probes 5 s apart.
_TCP_KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class EngineError(Exception):
    """The engine gave no complete reply."""


class Unreachable(EngineError):
    """No connection was made, so the engine never saw the request."""


class Silent(EngineError):
    """It took the connection, but did not answer in time."""


class _Stale(EngineError):
    """The connection closed before any reply, as one does that the engine found idle."""


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    body: bytes


@dataclass(frozen=True, slots=True)
class Tls:
    """PEM files for an https engine."""

    ca_bundle: Path | None = None  # in place of the system's
    certificate: Path | None = None
    key: Path | None = None  # unless the certificate's file holds it

    def context(self) -> ssl.SSLContext:
        """Files that were replaced are read again. Raises OSError if they can't be used."""
        files = (self.ca_bundle, self.certificate, self.key)
        return _tls_context(self, tuple(path.stat().st_mtime_ns for path in files if path))


class Connection(asyncio.Protocol):
    """Carries one exchange at a time. Whoever opens an exchange must `release` it."""

    def __init__(self, client: "Client") -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []  # names in lower case
        self.complete = False  # the whole reply has arrived, though it may not be read yet
        self.throttled = False  # the reader fell behind, so arrival times mean nothing
        self.idle_since = 0.0
        self.error: EngineError | None = None
        self._client = client
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._pieces: list[bytes] = []
        self._head = self._buffered = 0  # bytes
        self._reusable = False
        self._waiter: asyncio.Future[None] | None = None
        self._take: Callable[[bytes], bool] | None = None

    async def exchange(self, head: bytes, body: tuple[bytes, ...]) -> None:
        """Send a request and wait for the head of its reply."""
        self.status, self.headers, self.complete, self.throttled = 0, [], False, False
        self._head = 0
        if self.error is None:
            self._transport.writelines((head, *body))
        while not self.status:
            await self._arrival()

    async def read(self, take: Callable[[bytes], bool] | None = None) -> bytes:
        """All of the body that has arrived, waiting if there is none. Empty at its end.

        During the wait, `take` is offered each piece but the last. One that it takes ends no wait.
        """
        pieces = self._pieces
        while not pieces:
            if self.complete:
                return b""
            self._take = take
            await self._arrival()
        data = b"".join(pieces)
        pieces.clear()
        if self._buffered > MAX_BUFFER and self.error is None:
            self._transport.resume_reading()
        self._buffered = 0
        return data

    async def read_all(self, limit: int = MAX_REPLY) -> bytes:
        pieces, size = [], 0
        while data := await self.read():
            pieces.append(data)
            size += len(data)
            if size > limit:
                raise EngineError(f"its reply is larger than {limit >> 20} MiB")
        return b"".join(pieces)

    @property
    def exhausted(self) -> bool:
        return self.complete and not self._pieces

    def header(self, name: bytes) -> bytes:
        for found, value in self.headers:
            if found == name:
                return value
        return b""

    def release(self) -> None:
        """Keep the connection for reuse, or close it, which makes vLLM drop the request."""
        if self.exhausted and self._reusable and self.error is None:
            self.idle_since = time.monotonic()
            self._client.idle.append(self)
        else:
            self.abort("the request was given up")

    def abort(self, reason: str) -> None:
        self._fail(EngineError(reason))
        self._transport.abort()

    def _arrival(self) -> asyncio.Future[None]:
        if self.error:
            raise self.error
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter, self._take = self._waiter, None, None
        if waiter is not None and not waiter.cancelled():
            waiter.set_result(None)

    def _fail(self, error: EngineError) -> None:
        self.error = self.error or error
        self._wake()

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._client.connections.add(self)
        tcp = transport.get_extra_info("socket")
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_KEEP_ALIVE.items():
            if hasattr(socket, name):  # macOS lacks the first
                tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def data_received(self, data: bytes) -> None:
        if self.complete or self._parser is None:
            self.abort("it sent bytes that nobody asked for")
            return
        try:
            self._parser.feed_data(data)
            may_offer = self._buffered <= MAX_BUFFER and not self.complete
            if may_offer and self._take and self._take(b"".join(self._pieces)):
                self._pieces.clear()
                self._buffered = 0
                return
        except EngineError as error:
            self.abort(str(error))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.abort("its reply is not valid HTTP")
        if not self.status:
            self._head += len(data)
            if self._head > MAX_HEAD:
                self.abort(f"its reply's headers are larger than {MAX_HEAD >> 20} MiB")
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._client.connections.discard(self)
        self._parser = None  # breaks the reference cycle
        framed = self.header(b"content-length") or self.header(b"transfer-encoding")
        if self.status and not framed and exc is None and self.error is None:
            self.complete = True
        self._fail((EngineError if self.status else _Stale)("it closed the connection"))

    # httptools' callbacks

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status = self._parser.get_status_code()
        if status < 200:
            self.headers = []
        else:
            self.status, self._reusable = status, self._parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        self._pieces.append(data)
        self._buffered += len(data)
        if self._buffered > MAX_BUFFER:
            self.throttled = self.throttled or self._waiter is None
            self._transport.pause_reading()

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)


class Client:
    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        address: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        """`address` is dialled in place of the URL's host, which still names the server."""
        parts = urlsplit(url)
        self.connections: set[Connection] = set()
        self.idle: deque[Connection] = deque()
        self._tls = (tls or Tls()) if parts.scheme == "https" else None
        self._name = parts.hostname if self._tls else None
        self._host = address or parts.hostname or ""
        self._port = parts.port or (443 if self._tls else 80)
        self._prefix = parts.path.encode()
        self._headers = f"host: {parts.netloc}\r\n".encode()
        if api_key:
            self._headers += f"authorization: Bearer {api_key}\r\n".encode()

    async def open(self, method: bytes, target: bytes, headers: bytes, *body: bytes) -> Connection:
        """Send a request, whose `headers` are whole lines, and return when its reply begins."""
        head = b"%b %b%b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n" % (
            *(method, self._prefix, target),
            *(self._headers, headers, sum(map(len, body))),
        )
        reused, sent = self._reuse(), time.monotonic()
        while True:
            connection = reused or await self._connect()
            try:
                await connection.exchange(head, body)
            except BaseException as error:
                connection.abort("the request was given up")
                repeatable = method == b"GET" or time.monotonic() - sent < RESEND_WITHIN
                if not (reused and isinstance(error, _Stale) and repeatable):
                    raise
                reused = None
            else:
                return connection

    async def fetch(self, path: str, body: bytes | None = None, timeout: float = 5.0) -> Reply:
        """GET `path`, or POST a JSON `body` to it, and read the reply whole."""
        method, headers = (
            (b"POST", b"content-type: application/json\r\n") if body else (b"GET", b"")
        )
        try:
            async with asyncio.timeout(timeout):
                connection = await self.open(method, path.encode(), headers, body or b"")
                try:
                    return Reply(connection.status, await connection.read_all(MAX_PAGE))
                finally:
                    connection.release()
        except TimeoutError:
            raise Silent(f"it did not answer {path} within {timeout:g} s") from None

    def close(self, reason: str = "the gateway closed the connection") -> None:
        """End every exchange with `reason`. The client can still be used afterwards."""
        self.idle.clear()
        for connection in list(self.connections):
            connection.abort(reason)

    def _reuse(self) -> Connection | None:
        idle, expired = self.idle, time.monotonic() - KEEP_ALIVE
        while idle and idle[0].idle_since < expired:
            idle.popleft().abort("it was idle")
        while idle:
            connection = idle.pop()
            if connection.error is None:
                return connection
        return None

    async def _connect(self) -> Connection:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(self),
                    self._host,
                    self._port,
                    ssl=self._tls.context() if self._tls else None,
                    server_hostname=self._name,
                )
        except OSError as error:
            raise Unreachable(f"it can't be reached ({str(error) or 'timed out'})") from None
        return connection


@functools.lru_cache(maxsize=256)
def _tls_context(tls: Tls, versions: tuple[int, ...]) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca_bundle)
    if tls.certificate:
        # With no password given, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(tls.certificate, tls.key, password="")
    return context
