"""Follows a stream of server-sent events without holding it up.

Two rules. Only whole events are passed on, each as soon as its last byte arrives, so a stream
that is cut can always be ended with a well-formed error. And an event is parsed only if it holds
one of its dialect's markers: a token's event almost never does, and where its text happens to,
parsing shows that it is an ordinary event.
"""

import re
from collections.abc import Iterator
from typing import Any

from engines.wire.client import EngineError
from engines.wire.dialects import Dialect
from engines.wire.feedback import Feedback, decode

MAX_EVENT = 64 << 20  # bytes; an event with a long prompt's logprobs takes several MB

ABORTED = "The engine gave the request up before the answer was complete."

_BLANK_LINES = (b"\n\n", b"\n\r\n")  # lines end in LF, as vLLM's do, or in CRLF
_BLANK_LINE = re.compile(rb"\n\r?\n")
# An engine's events hold objects. A proxy's heartbeats may be `data: ping` or `data: {}`.
_OBJECT_STARTS = (b'data: {"', b'data:{"')
_OBJECTS = re.compile(rb'^data: ?\{"', re.M)
_OUTPUT = re.compile(
    rb'"(?:content|text|delta|reasoning\w*|thinking|arguments|partial_json)": ?"[^"]'
    rb'|"(?:tool_calls|token_ids)": ?\[[^\]]'
)
_FINISHED = re.compile(rb'"finish_reason": ?"')


class EventStream:
    def __init__(self, dialect: Dialect, hide_usage: bool = False) -> None:
        self.events = 0  # that carried output
        self.frames = 0  # of those, the ones that only open or close a part of the answer
        self.ended = False  # the dialect's last event was seen
        self.error: dict[str, Any] | None = None  # the first error event
        self.feedback = Feedback()
        self._dialect = dialect
        self._hide_usage = hide_usage
        self._pending = bytearray()

    def feed(self, data: bytes) -> bytes:
        """Take the engine's next bytes, and return those that the client should now get."""
        if self._pending or not data.endswith(b"\n\n"):
            data = self._whole_events(data)
        one, two, three, four = self._dialect.markers
        find = data.find
        if find(one) < 0 and find(two) < 0 and find(three) < 0 and find(four) < 0:
            if find(b"\n") == len(data) - 2:  # one line, as is usual
                self.events += data.startswith(_OBJECT_STARTS)
            else:
                self.events += len(_OBJECTS.findall(data))
            return data
        return b"".join(map(self._note, _split(data)))

    def finish(self) -> bytes:
        """The end of the body: returns a last event that lacks only its blank line."""
        rest = bytes(self._pending)
        self._pending.clear()
        if not self.ended and _data_of(rest) == b"[DONE]":
            self.ended = True
        return rest if self.ended else b""

    def was_empty(self, events: bytes) -> bool:
        """Whether it ended with no answer, not even an empty one. `events` are all that it had."""
        if not self.ended or self.error:
            return False
        if self._dialect.usage_on_request:
            return not (has_output(events) or _FINISHED.search(events))
        return not (self.feedback.usage or has_output(events))

    def _whole_events(self, data: bytes) -> bytes:
        pending = self._pending
        searched = max(len(pending) - 2, 0)
        pending += data
        ends = [
            at + len(blank) for blank in _BLANK_LINES if (at := pending.rfind(blank, searched)) >= 0
        ]
        if not ends:
            if len(pending) > MAX_EVENT:
                raise EngineError(f"it sent an event of over {MAX_EVENT >> 20} MiB")
            return b""
        whole = bytes(pending[: max(ends)])
        del pending[: len(whole)]
        return whole

    def _note(self, event: bytes) -> bytes:
        """Read one event. Returns what the client gets for it."""
        data = _data_of(event)
        if data is None:
            return event
        if data == b"[DONE]":
            self.ended = True
            return event
        feedback = decode(data) if any(m in data for m in self._dialect.markers) else Feedback()
        self.ended |= feedback.type in self._dialect.last_events
        if error := feedback.failure:
            self.error = self.error or error
            return event
        self.feedback.absorb(feedback)
        if type(feedback.type) is str:
            self.frames += self._dialect.frames.get(feedback.type, 0)
        if self._dialect.generates and feedback.is_aborted(data):
            # SDKs would take it for the end of a whole answer.
            self.error = self.error or {"message": ABORTED, "code": "stream_cut"}
            return self._dialect.error_event("stream_cut", ABORTED)
        if feedback.usage is not None and feedback.choices == []:
            return b"" if self._hide_usage else event
        self.events += feedback.type != "ping" and data.startswith(b'{"')
        return event


def has_output(events: bytes) -> bool:
    """Whether events hold any of an answer, and not only its role, its id or comments."""
    return _OUTPUT.search(events) is not None


def may_open(events: bytes) -> bool:
    """Whether events can be an answer's first, which name it. A proxy's heartbeats do not."""
    return b'id"' in events or b'"choices"' in events


def _split(events: bytes) -> Iterator[bytes]:
    start = 0
    for blank in _BLANK_LINE.finditer(events):
        yield events[start : blank.end()]
        start = blank.end()
    yield events[start:]


def _data_of(event: bytes) -> bytes | None:
    lines = [line[5:] for line in event.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(lines).strip() if lines else None
