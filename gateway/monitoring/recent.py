"""The latest requests of one process: what the router expected of each, and what happened."""

import time
from collections import deque
from collections.abc import Iterator
from heapq import nlargest
from typing import Any, NamedTuple

import msgspec

from gateway.monitoring.request_log import Entry
from gateway.pool.fleet import Fleet
from gateway.relay.dispatch import Ticket
from policies.routing.router import EXPLAINED, Router

RUNNING = "running"  # in place of a result
ENDED = "ended"  # a search for any other

_OUTCOME = (
    *("status", "error", "attempts", "duration", "queue_time", "first_token_time"),
    *("prompt_tokens", "cached_tokens", "output_tokens", "steps"),
)


class Search(msgspec.Struct, frozen=True):
    """None matches any."""

    limit: int = 1
    id: str | None = None
    key: str | None = None
    model: str | None = None
    result: str | None = None


class _Found(NamedTuple):
    started: float  # on the monotonic clock, which a machine's processes share
    id: str
    key: str | None
    model: str | None
    result: str
    entry: Entry | None


class RecentRequests:
    def __init__(self, fleet: Fleet, router: Router) -> None:
        self.ended: deque[tuple[float, Entry]] = deque(maxlen=EXPLAINED)  # with when each began
        self._fleet, self._router = fleet, router

    def find(self, search: Search) -> list[tuple[float, dict[str, Any]]]:
        """Newest first: when each began, to merge lists by, and its account."""
        found = self._all()
        if search.result == ENDED:
            found = (each for each in found if each.result != RUNNING)
            search = msgspec.structs.replace(search, result=None)
        for name in ("id", "key", "model", "result"):
            if (wanted := getattr(search, name)) is not None:
                found = iter([each for each in found if getattr(each, name) == wanted])
        latest = nlargest(search.limit, found, key=lambda each: each.started)
        return [(each.started, self._describe(each)) for each in latest]

    def _all(self) -> Iterator[_Found]:
        for started, entry in self.ended:
            yield _Found(
                started, entry.request_id, entry.key_name, entry.model, entry.result, entry
            )
        for upstream in self._fleet.upstreams.values():
            for ticket in upstream.monitor.prompts:
                if isinstance(ticket, Ticket) and (placement := ticket.placement):
                    asked = placement.request
                    yield _Found(placement.started, asked.id, asked.key, asked.model, RUNNING, None)

    def _describe(self, found: _Found) -> dict[str, Any]:
        entry = found.entry
        unrouted: dict[str, Any] = {
            "id": found.id,
            "model": found.model,
            "workload": entry and entry.workload,
            "traits": [],
            "prompt_tokens": None,
            "expected_output_tokens": None,
            "engine": entry and entry.engine,
            "reason": "it was not priced" if entry and entry.engine else "it reached no engine",
            "costs": [],
        }
        explained = self._router.explain(found.id) if not entry or entry.engine else None
        return (explained or unrouted) | {
            "time": round(time.time() - (time.monotonic() - found.started), 3),
            "key": found.key,
            "result": found.result,
            "outcome": entry and {name: getattr(entry, name) for name in _OUTCOME},
        }
