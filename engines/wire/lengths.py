"""The gateway's side of the live length plugin: reads its state, pins it, and gives it hints."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engines.plugin import protocol
from engines.wire.client import Client, EngineError
from engines.wire.feedback import decode
from policies.lengths.control import FIXED, LIVE, PINNED
from policies.requests import MAX_DRAFT_LENGTH

XARGS = "vllm_xargs"  # the field of a request through which vLLM passes options to plugins

_PIN_TIMEOUT = 35.0  # seconds; the plugin answers when a step ends, and gives up after 30
_LONGEST_STEP = 600.0  # seconds
_PREFIX = b"\n" + protocol.PREFIX.encode()
_INFO = re.compile(_PREFIX + rb'info\{mode="(\w+)",reason="([^"\n]*)"')
_GAUGE = re.compile(_PREFIX + rb"(draft_length|max_draft_length|draft_latency_seconds) (\S+)")
_STEP_TIME = re.compile(_PREFIX + rb'step_time_seconds\{length="(\d{1,3})"\} (\S+)')


@dataclass(frozen=True, slots=True)
class LengthStatus:
    """An engine's draft length. None stands for a figure that is unknown."""

    mode: str = FIXED
    mean: float | None = None  # of the latest steps
    longest: int | None = None
    reason: str | None = None  # why the plugin leaves the length fixed
    draft_latency: float | None = None  # seconds
    step_times: dict[int, float] = field(default_factory=dict)  # seconds, by length


class PinRefused(Exception):
    def __init__(self, message: str, *, fixed: bool) -> None:
        super().__init__(message)
        self.fixed = fixed  # no length can be pinned, rather than not this one


def parse_length(page: bytes) -> LengthStatus | None:
    """What a /metrics page says, or None if the engine does not have the plugin."""
    if not (info := _INFO.search(page)):
        return None
    gauges = dict(_GAUGE.findall(page, info.start()))
    return _status(
        mode=info[1].decode(),
        mean=gauges.get(b"draft_length"),
        longest=gauges.get(b"max_draft_length"),
        reason=info[2].decode(errors="replace"),
        draft_latency=gauges.get(b"draft_latency_seconds"),
        step_times=dict(_STEP_TIME.findall(page, info.start())),
    )


async def pin_length(client: Client, length: int | None, seconds: float = 0) -> LengthStatus:
    """Pin a length, for ever or for `seconds`; None releases it. Raises PinRefused, EngineError."""
    body = json.dumps({"length": length} | ({"seconds": seconds} if seconds else {})).encode()
    reply = await client.fetch(protocol.ROUTE, body, _PIN_TIMEOUT)
    if reply.status in (404, 405):
        raise PinRefused("It does not run draftgate's live length plugin.", fixed=True)
    if reply.status in (400, 409) and (error := decode(reply.body).failure):
        raise PinRefused(str(error.get("message"))[:500], fixed=reply.status == 409)
    try:
        found = json.loads(reply.body)
        status = _status(found["mode"], found["mean"], found["longest"], "", None, {})
    except (ValueError, TypeError, KeyError, RecursionError):
        status = None
    if reply.status != 200 or status is None:
        raise EngineError(f"it answered {reply.status} with no length")
    return status


def without_hints(xargs: Mapping[str, Any]) -> dict[str, Any]:
    """A client's `vllm_xargs`, less the keys that only the gateway may set."""
    ours = (protocol.ACCEPTANCE, protocol.MAX_LENGTH)
    return {key: value for key, value in xargs.items() if key not in ours}


def hints(acceptance: float | None, max_length: int | None) -> dict[str, float]:
    found: dict[str, float] = {}
    if acceptance is not None:
        found[protocol.ACCEPTANCE] = round(acceptance, 3)
    if max_length is not None:
        found[protocol.MAX_LENGTH] = max_length
    return found


def _status(
    mode: Any, mean: Any, longest: Any, reason: str, draft_latency: Any, step_times: dict[Any, Any]
) -> LengthStatus | None:
    if mode not in (LIVE, PINNED, FIXED):
        return None
    most = _within(longest, MAX_DRAFT_LENGTH)
    times = {int(length): _within(time, _LONGEST_STEP) for length, time in step_times.items()}
    return LengthStatus(
        mode,
        _within(mean, MAX_DRAFT_LENGTH),
        None if most is None else int(most),
        reason[:500] or None,
        _within(draft_latency, _LONGEST_STEP),
        {length: time for length, time in times.items() if time},
    )


def _within(value: Any, most: float) -> float | None:
    try:
        return number if 0 <= (number := float(value)) <= most else None
    except (TypeError, ValueError, OverflowError):
        return None
