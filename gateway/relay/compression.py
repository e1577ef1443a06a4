"""Inflates a compressed body as it arrives, a piece at a time, so that its limits can hold."""

import asyncio
import sys
import zlib
from collections.abc import Callable

from starlette.types import Message, Receive

from gateway.errors import ApiError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE = 256 << 10  # bytes inflated before other requests get a turn
# 8 MiB, the most that RFC 9659 allows.
_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}


class _Gzip:
    """zlib's decompressor, with the interface of zstd's."""

    eof, unused_data, needs_input = False, b"", True

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 16)

    def decompress(self, data: bytes, max_length: int) -> bytes:
        piece = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        self.needs_input = len(piece) < max_length
        return piece


_ENCODINGS: dict[str, Callable[[], _Gzip | zstd.ZstdDecompressor]] = {
    "gzip": _Gzip,
    "x-gzip": _Gzip,
    "zstd": lambda: zstd.ZstdDecompressor(options=_WINDOW),
}


class Inflater:
    """An ASGI `receive` that gives the inflated body. That may have several frames."""

    def __init__(self, receive: Receive, encoding: str) -> None:
        if encoding not in _ENCODINGS:
            message = f"A body may be compressed with gzip or zstd, but not {encoding[:40]!r}."
            raise ApiError(415, "compressed_body", message)
        self.received = 0  # compressed bytes
        self._receive, self._encoding = receive, encoding
        self._frame = _ENCODINGS[encoding]()
        self._data, self._more = b"", True

    async def __call__(self) -> Message:
        await asyncio.sleep(0)
        if self._more and not self._data and (self._frame.eof or self._frame.needs_input):
            event = await self._receive()
            if event["type"] == "http.disconnect":
                return event
            self._data, self._more = event["body"], event.get("more_body", False)
            self.received += len(self._data)
        piece = self._inflate() if self._data or not self._frame.eof else b""
        if not self._more and not self._frame.eof and self._frame.needs_input:
            raise self._damaged("it ends early")
        more = self._more or bool(self._data) or not self._frame.eof
        return {"type": "http.request", "body": piece, "more_body": more}

    def _inflate(self) -> bytes:
        if self._frame.eof:
            self._frame = _ENCODINGS[self._encoding]()
        try:
            piece = self._frame.decompress(self._data, _PIECE)
        except (zlib.error, zstd.ZstdError) as error:
            raise self._damaged(str(error)) from None
        self._data = self._frame.unused_data
        return piece

    def _damaged(self, reason: str) -> ApiError:
        message = f"The body is not valid {self._encoding}: {reason}."
        return ApiError(400, "invalid_compression", message)
