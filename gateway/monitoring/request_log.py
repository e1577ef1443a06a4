"""One line of JSON for each ended call. It holds no text of a prompt or an answer, and no key."""

import re
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from gateway.config.sections import LoggingConfig
from gateway.monitoring.counts import first_token_time
from gateway.monitoring.logs import Spool
from gateway.relay.calls import Call

_STDOUT = 1
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")  # W3C Trace Context


class Entry(msgspec.Struct, omit_defaults=True, gc=False):
    """Times are in seconds. What is not known is left out."""

    version: int
    time: datetime  # of the end
    request_id: str
    route: str
    status: int
    result: str
    streamed: bool
    attempts: int
    duration: float
    queue_time: float
    first_token_time: float | None = None
    engine: str | None = None
    error: str | None = None
    key_name: str | None = None
    model: str | None = None
    workload: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    steps: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    trace_id: str | None = None
    priority: int = 0


def entry_of(call: Call) -> Entry:
    first_token = first_token_time(call)
    entry = Entry(
        1,
        datetime.now(UTC),
        call.id,
        call.dialect.path,
        call.status,
        call.result,
        call.streamed,
        call.attempts,
        _to_microseconds(call.ended - call.started),
        call.queued and _to_microseconds(call.queued),
        first_token and _to_microseconds(first_token),
        call.engine,
        call.error_code,
        call.key.name if call.key else None,
    )
    if request := call.request:
        entry.model, entry.workload = request.model, request.workload or None
        entry.priority = request.priority
    if outcome := call.outcome:
        entry.prompt_tokens, entry.cached_tokens = outcome.prompt_tokens, outcome.cached_tokens
        entry.output_tokens, entry.steps = outcome.output_tokens, outcome.steps
        if counts := outcome.acceptance:
            entry.drafted_tokens, entry.accepted_tokens = counts.drafted, counts.accepted
    if (parent := call.headers.get("traceparent")) and (found := _TRACEPARENT.match(parent)):
        entry.trace_id = found[1]
    return entry


def _to_microseconds(seconds: float) -> float:
    return int(seconds * 1e6) / 1e6  # several times quicker than `round`


class RequestLog:
    def __init__(self) -> None:
        self._spool: Spool | None = None
        self._encode = msgspec.json.Encoder().encode
        self._dropped_before = 0  # by earlier spools

    @property
    def dropped(self) -> int:
        return self._dropped_before + (self._spool.dropped if self._spool else 0)

    @property
    def problem(self) -> str | None:
        if not self._spool or not self._spool.problem:
            return None
        where = "standard output" if self._spool.target == _STDOUT else self._spool.target
        return f"The request log can't be written to {where}: {self._spool.problem}."

    def configure(self, section: LoggingConfig) -> None:
        target: Path | int | None = (section.file or _STDOUT) if section.requests else None
        if self._spool and self._spool.target != target:
            self._spool.stop()
            self._dropped_before, self._spool = self.dropped, None
        if target and not self._spool:
            self._spool = Spool(target)

    def add(self, entry: Entry) -> None:
        if self._spool:
            self._spool.put(self._encode(entry) + b"\n")

    def close(self) -> None:
        if self._spool:
            self._spool.close()
