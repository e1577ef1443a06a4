"""One client's request: what is known of it so far, and the way back to the client."""

import random
import re
import time
from enum import StrEnum

from starlette.types import Scope, Send

from engines.wire.dialects import Dialect
from gateway.access import Key
from gateway.connections import send_whole
from gateway.errors import ApiError
from gateway.relay.bodies import Body, Upload
from gateway.relay.sizes import Size
from gateway.relay.taps import Tap
from policies.estimation.observations import Observation
from policies.requests import Outcome, Request

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade"),
    *(b"transfer-encoding", b"content-length", b"x-request-id"),
}
_NOT_FOR_ENGINES = _HOP_BY_HOP | {
    *(b"authorization", b"proxy-authorization", b"x-api-key", b"api-key", b"cookie"),
    *(b"host", b"origin", b"expect", b"accept-encoding", b"content-encoding"),
}
_NOT_FOR_CLIENTS = _HOP_BY_HOP | {
    b"date",
    b"server",
    b"x-draftgate-engine",
    b"x-draftgate-workload",
}
_REQUEST_ID = re.compile(r"[!-~]{1,128}")


class Result(StrEnum):
    OK = "ok"
    REFUSED = "refused"  # a 4xx, from the gateway or the engine
    FAILED = "failed"  # a 5xx
    CUT = "cut"  # a stream that ended in an error
    HUNG_UP = "hung_up"


class Call:
    """`Relay.listeners` get each call once it has ended. Times are `time.monotonic()`."""

    # What holds until the relay knows better.
    key: Key | None = None
    request: Request | None = None  # None if it was refused before it was read
    upload: Upload | None = None
    hide_usage = False  # the gateway asked for the usage chunk, and the client did not
    tap: Tap | None = None  # if it was sampled for capture
    steps_show = False  # each event of the stream will stand for one step
    size = Size()
    xargs: object = None  # the `vllm_xargs` of `body`
    follows: str | None = None  # the stored response that it reads or continues
    engine: str | None = None  # the last that was tried
    attempts = 0
    queued = 0.0  # seconds spent in the gateway's queue
    status = 0  # sent to the client; 0 if nothing was
    streamed = False
    answered: float | None = None  # when the reply began
    ended = 0.0
    result = Result.HUNG_UP
    error_code: str | None = None  # of an error that the gateway made itself
    outcome: Outcome | None = None
    observation: Observation | None = None
    used_tokens = 0  # counted, or estimated where the reply did not say

    def __init__(self, scope: Scope, dialect: Dialect, send: Send) -> None:
        self.started = time.monotonic()
        self.scope = scope
        self.dialect = dialect
        self.send = send
        self.body: Body = []  # for the engine; dropped once the reply begins
        self.headers = headers_of(scope)
        given = self.headers.get("x-request-id")
        self.id = (
            given if given and _REQUEST_ID.fullmatch(given) else f"{random.getrandbits(128):032x}"
        )

    def target(self) -> bytes:
        path: bytes = self.scope["raw_path"]
        query: bytes = self.scope["query_string"]
        return path + b"?" + query if query else path

    def engine_headers(self) -> bytes:
        lines = [
            b"%b: %b\r\n" % (name, value)
            for name, value in self.scope["headers"]
            if name not in _NOT_FOR_ENGINES and not name.startswith(b"x-draftgate-")
        ]
        lines.append(b"x-request-id: %b\r\n" % self.id.encode())
        return b"".join(lines)

    async def begin(self, status: int, relayed: Headers, own: Headers) -> None:
        headers = self._answering(status, relayed) + own
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        self.result = (
            Result.OK if status < 400 else Result.REFUSED if status < 500 else Result.FAILED
        )
        await send_whole(self.send, status, self._answering(status, headers), body)

    def _answering(self, status: int, relayed: Headers) -> Headers:
        """Note that the reply begins, and return its headers."""
        headers = [header for header in relayed if header[0] not in _NOT_FOR_CLIENTS]
        headers.append((b"x-request-id", self.id.encode()))
        if self.request and self.request.workload:
            headers.append((b"x-draftgate-workload", self.request.workload.encode()))
        if self.engine:
            headers.append((b"x-draftgate-engine", self.engine.encode()))
        self.status, self.answered, self.body = status, time.monotonic(), []
        if self.upload and not self.tap:  # which keeps the body to the end
            self.upload.release()
        return headers

    async def fail(self, error: ApiError) -> None:
        """Tell the client, as a status if that is still possible and as a last event if not."""
        self.error_code = error.code
        if not self.status:
            await self.reply(error.status, error.headers, error.body(self.dialect.path))
        elif self.streamed:
            self.result = Result.CUT
            event = self.dialect.error_event(error.code, str(error))
            await self.send({"type": "http.response.body", "body": event})


def headers_of(scope: Scope) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
