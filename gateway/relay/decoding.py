"""Decodes bodies without holding up the event loop.

Decoding holds the interpreter, so a thread would not help. A body that may take over a few
milliseconds goes to a helper process instead, and only the function's small result comes back.
The helper starts with the first such body, and ends when its input closes.
"""

import asyncio
import contextlib
import gc
import json
import logging
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec
import numpy as np

from gateway.errors import ApiError

log = logging.getLogger("draftgate")

MAX_DEPTH = 128
# These bound the helper's time and memory. No model's context holds as much.
MAX_VALUES = 1 << 22
MAX_CONTAINERS = 1 << 18
MAX_RESULT = 256 << 10  # bytes

_INLINE_BYTES = 256 << 10
_INLINE_MARKS = 6000  # commas and opening brackets; what each begins costs a microsecond at worst
_TIMEOUT = 60.0  # seconds after which the helper counts as hung

P = ParamSpec("P")
T = TypeVar("T")

_decode = msgspec.json.Decoder().decode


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
    if len(body) <= _INLINE_MARKS and body.count(b"{") + body.count(b"[") <= MAX_DEPTH:
        return fields
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        level = [
            member
            for each in level
            for member in (each.values() if type(each) is dict else each)
            if type(member) is dict or type(member) is list
        ]
        if not level:
            return fields
    raise _too_deep()


class Decoder:
    def __init__(self) -> None:
        self._helper: Process | None = None
        self._sent: dict[str, object] = {}  # the functions that it has, by name
        self._turn = asyncio.Lock()

    async def run(
        self,
        body: list[bytes],
        function: Callable[Concatenate[bytes, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """`function(body, ...)`, which decodes it and returns a small value or raises ApiError.

        All is pickled. A method's object is sent only once, so it may be large, but not change.
        """
        if len(body) == 1 and _is_light(body[0]):
            return function(body[0], *args, **kwargs)
        async with self._turn:
            try:
                async with asyncio.timeout(_TIMEOUT):
                    result: T | ApiError = await self._ask(body, function, (args, kwargs))
            except BaseException as error:
                await self.close()  # its next answer would be taken for another body's
                if not isinstance(error, OSError | EOFError):
                    raise
                log.error("the process that decodes large bodies failed: %r", error)
                message = "The gateway could not decode the body; see its log."
                raise ApiError(503, "decoder_failed", message, retry_after=1) from None
        if isinstance(result, ApiError):
            raise result
        return result

    async def close(self) -> None:
        helper, self._helper, self._sent = self._helper, None, {}
        if helper:
            with contextlib.suppress(ProcessLookupError):
                helper.kill()
            await helper.communicate(b"")

    async def _ask(self, body: list[bytes], function: Callable[..., Any], arguments: object) -> Any:
        if not self._helper or self._helper.returncode is not None:
            await self.close()
            # -P: a folder named `gateway` in the working directory is not ours.
            self._helper = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__), stdin=PIPE, stdout=PIPE
            )
        sink, source, name = self._helper.stdin, self._helper.stdout, function.__qualname__
        assert sink and source
        new = None if self._sent.get(name) == function else function
        self._sent[name] = function
        for data in (pickle.dumps((name, new, arguments, sum(map(len, body)))), *body):
            if sink.is_closing():
                raise EOFError
            sink.write(data)
            await sink.drain()
            await asyncio.sleep(0)
        size = int.from_bytes(await source.readexactly(4))
        return pickle.loads(await source.readexactly(size))


def _is_light(body: bytes) -> bool:
    if len(body) <= _INLINE_MARKS:
        return True
    return len(body) <= _INLINE_BYTES and sum(_marks(body)) <= _INLINE_MARKS


def _marks(text: bytes, outside_strings: bool = False) -> tuple[int, int]:
    """The commas and the opening brackets. Together they are at least the values, less one."""
    if outside_strings:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    codes = np.frombuffer(text, np.uint8)
    if outside_strings:
        codes = codes * ~np.logical_xor.accumulate(codes == ord('"'))
    openings = np.count_nonzero(codes | 0x20 == ord("{"))  # `[` differs in that bit alone
    return int(np.count_nonzero(codes == ord(","))), int(openings)


def _require_few_values(body: bytes) -> None:
    """Counted before decoding, which can take thirty times the body's size."""
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):
        body = body.decode(encoding, "replace").encode()
    for outside_strings in (False, True):  # the rough count settles nearly all
        commas, containers = _marks(body, outside_strings)
        if commas <= MAX_VALUES and containers <= MAX_CONTAINERS:
            return
    limits = f"{MAX_VALUES:,} values, or {MAX_CONTAINERS:,} arrays and objects"
    raise ApiError(413, "too_many_values", f"The body holds more than {limits}. Send it in parts.")


def _too_deep() -> ApiError:
    return ApiError(400, "too_deep", f"The body is nested more than {MAX_DEPTH} levels deep.")


def _answer(body: bytes, function: Callable[..., Any], args: Any, kwargs: Any) -> bytes:
    try:
        _require_few_values(body)
        answer = pickle.dumps(function(body, *args, **kwargs))
        if len(answer) > MAX_RESULT:
            message = f"Names and options, such as `model`, may take {MAX_RESULT >> 10} KiB in all."
            raise ApiError(413, "body_too_large", message)
    except ApiError as error:
        return pickle.dumps(error)
    return answer


def _help() -> None:
    # A signal to the gateway's process group must leave this to serve while the gateway drains.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    gc.disable()  # JSON has no cycles, and looking for them takes longer than decoding it
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    functions: dict[str, Callable[..., Any]] = {}
    with contextlib.suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):
        while True:
            name, new, (args, kwargs), size = pickle.load(source)
            functions[name] = new or functions[name]
            answer = _answer(source.read(size), functions[name], args, kwargs)
            sink.write(len(answer).to_bytes(4) + answer)
            sink.flush()
            gc.collect(0)


if __name__ == "__main__":
    _help()
