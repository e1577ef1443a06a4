"""Finds and replaces the model in a multipart form, which is how audio is sent."""

import asyncio
from collections.abc import Mapping

from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from gateway.errors import ApiError
from gateway.relay.bodies import Body

MAX_PARTS = 256
BYTES_PER_TOKEN = 640  # of audio: 16-bit samples at 16 kHz, and Whisper's 50 tokens a second

_SLICE = 16 << 10  # bytes parsed before other requests get a turn
_LONGEST_NAME = 1024  # bytes


class Form:
    """One pass over a form, which keeps only its `model`."""

    def __init__(self, body: Body, headers: Mapping[str, str]) -> None:
        kind, options = parse_options_header(headers.get("content-type", ""))
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise _invalid("its Content-Type must be multipart/form-data, with a boundary")
        self._body, self._boundary = body, options[b"boundary"]
        self._model, self._header, self._in_model, self._parts = b"", b"", False, 0

    async def model(self) -> str | None:
        try:
            parser = MultipartParser(
                self._boundary,
                {
                    "on_part_begin": self._begin_part,
                    "on_header_value": self._take_header,
                    "on_header_end": self._end_header,
                    "on_part_data": self._take_data,
                },
            )
            for piece in self._body:
                for start in range(0, len(piece), _SLICE):
                    parser.write(piece[start : start + _SLICE])
                    await asyncio.sleep(0)
        except ValueError as error:
            raise _invalid(str(error)[:200]) from None
        return self._model.decode(errors="replace") or None

    def with_model(self, model: str) -> Body:
        """The form with one more part at its end. Of two with one name, vLLM takes the last."""
        end, split = b"\r\n--%b--" % self._boundary, max(len(self._body) - 2, 0)
        before, found, _ = b"".join(self._body[split:]).rpartition(end)
        if not found:
            raise _invalid("it does not end with its boundary")
        part = b'\r\n--%b\r\nContent-Disposition: form-data; name="model"\r\n\r\n' % self._boundary
        return [*self._body[:split], before + part + model.encode() + end + b"\r\n"]

    def _begin_part(self) -> None:
        self._in_model = False
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise ValueError(f"it has more than {MAX_PARTS} parts")

    def _take_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        kind, options = parse_options_header(self._header)
        self._header = b""
        if kind == b"form-data" and options.get(b"name") == b"model":
            self._model, self._in_model = b"", True

    def _take_data(self, data: bytes, start: int, end: int) -> None:
        if self._in_model:
            self._model = (self._model + data[start:end])[:_LONGEST_NAME]


def _invalid(reason: str) -> ApiError:
    return ApiError(400, "invalid_form", f"The body is not a valid form: {reason}.")
