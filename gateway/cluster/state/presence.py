"""What each process is doing now: its requests, its use of quotas and its operators' drains.

Processes form a tree: workers talk to their lead, and leads talk through Redis. A *side* is one
branch as a process sees it. To each side a process reports itself and all of its other sides, so
everything is counted once everywhere. A presence holds totals, never changes, so one that is lost
or heard twice does no harm.
"""

import functools
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from urllib.parse import urlsplit

import msgspec

from gateway.access import Access, is_loopback
from gateway.pool.endpoints import Endpoint
from gateway.pool.fleet import Fleet
from policies.admission.quotas import Bucket, Quota

MAX_DRAINS = 1024  # the latest drains and resumes that are passed on

_HOST = socket.gethostname()


class Spending(msgspec.Struct, frozen=True, array_like=True):
    total: int  # ever
    level: float  # the part of a minute's allowance that is used up now


class Use(msgspec.Struct, frozen=True, array_like=True):
    in_flight: int
    requests: Spending
    tokens: Spending


class Drain(msgspec.Struct, frozen=True, array_like=True, order=True):
    # The wall clock, but always above every stamp heard so far. So a later word overrules an
    # earlier one whatever the clocks say, and they decide only between words that never met.
    stamp: float
    drained: bool


class Presence(msgspec.Struct, frozen=True):
    """Engines are listed by `shared_name`, and keys by name."""

    in_flight: dict[str, int]
    keys: dict[str, Use]
    drains: dict[str, Drain]
    runs: dict[str, int]
    sequences: dict[str, int] | None = None  # in those requests; None from release 0.1.0


def shared_name(endpoint: Endpoint) -> str:
    """A name for an engine that is the same wherever the engine is the same."""
    return _shared_name(endpoint.name, endpoint.url, endpoint.address)


@functools.lru_cache(maxsize=4096)
def _shared_name(name: str, url: str, address: str | None) -> str:
    parts = urlsplit(url)
    return f"{name}@{_HOST}:{parts.port}" if is_loopback(address or parts.hostname or "") else name


class Peers:
    def __init__(self, fleet: Fleet, access: Access) -> None:
        self.sides: dict[str, Mapping[str, Presence]] = {}  # then by process
        self._fleet = fleet
        self._access = access
        self._debited: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)  # by side
        self._drains: dict[str, Drain] = {}
        self._drained: set[str] = set()  # `fleet.drained`, as it was last left

    def hear(self, side: str, presences: Mapping[str, Presence]) -> None:
        """Take in everyone who is now on one side."""
        self._note_drains()
        before, self.sides[side] = self.sides.get(side, {}), presences
        for process, presence in presences.items():
            self._debit(side, before[process].keys if process in before else {}, presence.keys)
            self.adopt_runs(presence.runs)
            for where, drain in presence.drains.items():
                self._drains[where] = max(drain, self._drains.get(where, drain))
        engines, sequences, keys = self._in_flight(but=None)
        for upstream in self._fleet.upstreams.values():
            where = shared_name(upstream.endpoint)
            upstream.elsewhere, upstream.engine.load.elsewhere = engines[where], sequences[where]
        for name, quota in self._access.quotas.items():
            quota.elsewhere = keys[name]
        self._apply_drains()

    def tell(self, side: str) -> Presence:
        """This process, and everyone who is not on that side."""
        self._note_drains()
        engines, sequences, keys = self._in_flight(but=side)
        for upstream in self._fleet.upstreams.values():
            if upstream.in_flight:
                engines[shared_name(upstream.endpoint)] += upstream.in_flight
                sequences[shared_name(upstream.endpoint)] += upstream.engine.load.sequences
        passed = [debited for other, debited in self._debited.items() if other != side]
        now = time.monotonic()

        def spending(name: str, kind: str, bucket: Bucket) -> Spending:
            total = bucket.spent + sum(debited[name, kind] for debited in passed)
            return Spending(total, bucket.level(now))

        uses = {
            name: Use(
                quota.in_flight + keys[name],
                spending(name, "requests", quota.requests),
                spending(name, "tokens", quota.tokens),
            )
            for name, quota in self._access.quotas.items()
            if _is_limited(quota)
        }
        return Presence(dict(engines), uses, dict(self._drains), self.runs, dict(sequences))

    @property
    def runs(self) -> dict[str, int]:
        return {
            shared_name(upstream.endpoint): upstream.run
            for upstream in self._fleet.upstreams.values()
            if upstream.run
        }

    def adopt_runs(self, runs: Mapping[str, int]) -> None:
        for upstream in self._fleet.upstreams.values() if runs else ():
            upstream.reach_run(runs.get(shared_name(upstream.endpoint), 0))

    def _in_flight(self, but: str | None) -> tuple[Counter[str], ...]:
        engines: Counter[str] = Counter()
        sequences: Counter[str] = Counter()
        keys: Counter[str] = Counter()
        for side, presences in self.sides.items():
            for presence in presences.values() if side != but else ():
                engines.update(presence.in_flight)
                sequences.update(presence.sequences or presence.in_flight)
                keys.update({name: use.in_flight for name, use in presence.keys.items()})
        return +engines, +sequences, +keys

    def _debit(self, side: str, before: Mapping[str, Use], uses: Mapping[str, Use]) -> None:
        now = time.monotonic()
        for name, use in uses.items():
            if (quota := self._access.quotas.get(name)) is None:
                continue
            for kind in ("requests", "tokens"):
                bucket, spending = getattr(quota, kind), getattr(use, kind)
                if name in before:
                    amount = spending.total - getattr(before[name], kind).total
                    self._debited[side][name, kind] += amount
                    bucket.debit(amount, now)
                else:  # what it spent while unheard may be hours old, so only its level counts
                    bucket.debit(max(round(spending.level - bucket.level(now)), 0), now)

    def _note_drains(self) -> None:
        """Stamp what an operator has told this process."""
        upstreams, drained = self._fleet.upstreams, self._fleet.drained
        for name in (drained ^ self._drained) & upstreams.keys():
            latest = max((drain.stamp for drain in self._drains.values()), default=0.0)
            stamp = max(time.time(), latest + 1e-3)
            self._drains[shared_name(upstreams[name].endpoint)] = Drain(stamp, name in drained)
        self._drained = set(drained)
        if len(self._drains) > MAX_DRAINS:
            ordered = sorted(self._drains.items(), key=lambda entry: entry[1])
            self._drains = dict(ordered[-MAX_DRAINS:])

    def _apply_drains(self) -> None:
        for name, upstream in self._fleet.upstreams.items() if self._drains else ():
            drain = self._drains.get(shared_name(upstream.endpoint))
            if drain and drain.drained != (name in self._drained):
                self._drained ^= {name}
                self._fleet.drain(name, drain.drained)


def _is_limited(quota: Quota) -> bool:
    return bool(quota.max_concurrency or quota.requests.per_minute or quota.tokens.per_minute)
