"""Reads requests' bodies within a bound on their memory, and makes the small edits they may need.

The engine gets the client's own bytes. They are kept in pieces, since copying a large body even
once would hold up every open stream.
"""

import asyncio
import codecs
import contextlib
import json
import math
import time
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.types import Message, Receive

from gateway.config.schema import LimitsConfig
from gateway.connections import IDLE_TIMEOUT
from gateway.errors import ApiError
from gateway.relay.compression import Inflater

UPLOAD_TIMEOUT = 300.0  # seconds
PIECE = 256 << 10  # bytes that every piece but the last has at least
# While others wait for memory, an upload that holds some may lag only so far behind this rate.
SLOWEST_UPLOAD, GRACE = 256 << 10, 5.0  # bytes a second; seconds
UNCOUNTED = 64 << 10  # bytes of each body; the server reads as much ahead on any connection

Body = list[bytes]

_SMALL = LimitsConfig.model_validate({"max_body_size": UNCOUNTED})
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class HungUp(Exception):
    """The client left before its request had arrived."""


class BodyMemory:
    """The bytes of all bodies held. An upload that finds no room waits, unread.

    Bytes count as they arrive, so announcing a large body reserves nothing. Half-read uploads could
    then fill the memory and wait for each other, so room for one whole body is kept back, and lent
    to one upload at a time.
    """

    def __init__(self) -> None:
        self.held = 0
        self.waiting = 0  # uploads
        self._borrower: Upload | None = None
        self._freed = asyncio.Event()

    async def take(self, upload: "Upload", size: int, limits: LimitsConfig) -> None:
        most = max(limits.body_memory, limits.max_body_size)
        while self.held + size > most - limits.max_body_size:
            self._borrower = self._borrower or upload
            if self._borrower is upload and self.held + size <= most:
                break
            self._freed.clear()
            self.waiting += 1
            try:
                await self._freed.wait()
            finally:
                self.waiting -= 1
        self.held += size

    def wants_back(self, upload: "Upload") -> bool:
        """Never from the borrower, so that one upload ends even where all are slow."""
        return self.waiting > 0 and upload is not self._borrower

    def give_back(self, upload: "Upload", size: int) -> None:
        """The upload has ended, and `size` of its bytes are no longer held."""
        self.held -= size
        if self._borrower is upload:
            self._borrower = None
        self._freed.set()


class Upload:
    """One request's body, which counts against `memory` until it is released."""

    _held = 0
    _waited = 0.0  # seconds, for memory
    _due = math.inf  # when it will have fallen behind, not counting that wait

    def __init__(self, memory: BodyMemory, limits: LimitsConfig) -> None:
        self._memory = memory
        self._limits = limits

    async def read(
        self, receive: Receive, headers: Mapping[str, str], arrived: bool = False
    ) -> Body:
        """`arrived`: the server holds all of it, so there is no wait to limit."""
        limit = self._limits.max_body_size
        inflater = None
        if (encoding := headers.get("content-encoding", "").lower()) not in ("", "identity"):
            receive = inflater = Inflater(receive, encoding)
        if int(headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        body, piece, size, more = [], bytearray(), 0, True
        began = time.monotonic()
        while more:
            event = await (receive() if arrived else self._in_time(receive, began + self._waited))
            if event["type"] == "http.disconnect":
                raise HungUp
            data, more = event["body"], event.get("more_body", False)
            size += len(data)
            if size > limit or (inflater and inflater.received > limit):
                raise _too_large(limit)
            if size > UNCOUNTED:
                await self._hold(size)
            if not piece and (len(data) >= PIECE or not more):
                body.append(data)
                continue
            piece += data
            if len(piece) >= PIECE or not more:
                body.append(bytes(piece))
                piece.clear()
        if self._held:
            self._memory.give_back(self, 0)
        return body

    def release(self) -> None:
        if self._held or self._waited:
            self._memory.give_back(self, self._held)
            self._held = 0

    async def _hold(self, size: int) -> None:
        began, limits = time.monotonic(), self._limits
        try:
            async with asyncio.timeout(limits.queue_timeout - self._waited):
                await self._memory.take(self, size - self._held, limits)
            earned = (size - self._held) / SLOWEST_UPLOAD
            self._held, self._due = size, min(self._due + earned, began - self._waited + GRACE)
        except TimeoutError:
            message = f"Other requests filled `limits.body_memory` for {limits.queue_timeout:g} s."
            raise ApiError(503, "memory_full", message, retry_after=5) from None
        finally:
            self._waited += time.monotonic() - began

    async def _in_time(self, receive: Receive, began: float) -> Message:
        deadline = min(time.monotonic() + IDLE_TIMEOUT, began + UPLOAD_TIMEOUT)
        while (now := time.monotonic()) < deadline:
            if now - self._waited > self._due and self._memory.wants_back(self):
                message = "The body arrives slowly, and others wait for `limits.body_memory`."
                raise ApiError(408, "upload_timeout", message)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(GRACE, deadline - now)):
                    return await receive()
        message = f"A body must arrive in {UPLOAD_TIMEOUT:g} s, with no pause of {IDLE_TIMEOUT} s."
        raise ApiError(408, "upload_timeout", message)


async def read_small(receive: Receive, headers: Mapping[str, str]) -> bytes:
    """The body of a request that is not relayed."""
    return b"".join(await Upload(BodyMemory(), _SMALL).read(receive, headers))


def replay(body: bytes) -> Receive:
    """For an ASGI application to receive a body that has been read already."""
    messages: asyncio.Queue[Message] = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": body})
    return messages.get


def edit_body(body: Body, edits: Mapping[str, Any]) -> Body | None:
    """A JSON object with top-level keys set, and every other value's bytes kept. None if UTF-16.

    A large body, or one that only Python's parser reads, gets a key that it has a second time.
    vLLM takes the last.
    """
    first = body[0]
    if not json.detect_encoding(first).startswith("utf-8"):
        return None
    is_small = len(body) == 1 and len(first) <= PIECE
    if is_small and (b":" not in first or any(b'"%b"' % key.encode() in first for key in edits)):
        with contextlib.suppress(ValueError):
            return [msgspec.json.encode(_decode_members(first) | dict(edits))]
    *pieces, last = body
    while (end := last.rfind(b"}")) < 0:
        last = pieces.pop()
    addition = json.dumps(edits, separators=(",", ":")).encode()
    return [*pieces, b"".join((memoryview(last)[:end], b",", addition[1:]))]


async def set_field(body: Body, name: str, value: Any) -> Body:
    """As `edit_body`, for an edit that must be made: UTF-16 and UTF-32 become UTF-8 first."""
    if edited := edit_body(body, {name: value}):
        return edited
    pieces = []
    for text in codecs.iterdecode(body, json.detect_encoding(body[0]), "surrogatepass"):
        pieces.append(text.encode(errors="surrogatepass"))
        await asyncio.sleep(0)
    return await set_field(pieces, name, value)


def _too_large(limit: int) -> ApiError:
    message = f"The body is larger than this gateway's limit of {limit:,} bytes."
    return ApiError(413, "body_too_large", message)
