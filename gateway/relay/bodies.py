"""Reads a request's body, and makes the one small edit that it may need.

The engine gets the client's own bytes. The decoded copy serves only to classify and route.
"""

import asyncio
import gc
import json
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.types import Receive

from gateway.errors import ApiError

MAX_DEPTH = 128
UPLOAD_TIMEOUT = 300.0  # seconds

_decode = msgspec.json.Decoder().decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class HungUp(Exception):
    """The client left before its request had arrived."""


async def read_body(receive: Receive, headers: Mapping[str, str], limit: int) -> bytes:
    if headers.get("content-encoding", "identity").lower() not in ("identity", ""):
        message = "Compressed request bodies are not accepted. Send it without Content-Encoding."
        raise ApiError(415, "compressed_body", message)
    if int(headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    pieces, size = [], 0
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT):
            while True:
                event = await receive()
                if event["type"] == "http.disconnect":
                    raise HungUp
                pieces.append(event["body"])
                size += len(event["body"])
                if size > limit:
                    raise _too_large(limit)
                if not event.get("more_body"):
                    return b"".join(pieces)
    except TimeoutError:
        message = f"The request body did not arrive within {UPLOAD_TIMEOUT:g} s."
        raise ApiError(408, "upload_timeout", message) from None


def parse_body(body: bytes) -> dict[str, Any]:
    try:
        try:
            fields = _decode(body)
        except ValueError:
            fields = json.loads(body)  # as vLLM does: this takes a BOM, NaN and lone surrogates
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if type(fields) is not dict:
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        level = gc.get_referents(*level)  # the members of every list and dict, at C speed
        if not level:
            return fields
    if any(type(value) in (list, dict) for value in level):
        raise _too_deep()
    return fields


def usage_request(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The edit that makes a stream end with its usage. Empty if none is needed, or safe."""
    options = fields.get("stream_options")
    if fields.get("stream") is not True or not isinstance(options, dict | None):
        return {}
    options = dict(options or {})
    if options.get("include_usage") not in (None, False):
        return {}
    if options.get("continuous_usage_stats") in (True, "true"):
        options["continuous_usage_stats"] = False  # it was dormant, and must stay so
    return {"stream_options": options | {"include_usage": True}}


def edit_body(body: bytes, fields: Mapping[str, Any], edits: Mapping[str, Any]) -> bytes | None:
    """`body` with top-level keys set, and every other value's bytes kept. None if it is UTF-16."""
    if not fields or not json.detect_encoding(body).startswith("utf-8"):
        return None
    if not fields.keys().isdisjoint(edits):
        try:
            return msgspec.json.encode(_decode_members(body) | dict(edits))
        except ValueError:
            pass  # only Python's parser reads this body, and there the last of two keys wins
    addition = json.dumps(edits, separators=(",", ":")).encode()
    return b"".join((memoryview(body)[: body.rindex(b"}")], b",", addition[1:]))


def _too_large(limit: int) -> ApiError:
    message = f"The body is larger than this gateway's limit of {limit:,} bytes."
    return ApiError(413, "body_too_large", message)


def _too_deep() -> ApiError:
    return ApiError(400, "too_deep", f"The body is nested more than {MAX_DEPTH} levels deep.")
