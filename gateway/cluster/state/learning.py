"""Passes observations between the router and other processes, and sums them up in snapshots."""

import time
from collections import deque
from collections.abc import Iterable
from random import Random
from typing import Annotated, Any

import msgspec

from gateway.cluster.state.presence import Peers
from policies.estimation.observations import Observation
from policies.routing.router import Router

SNAPSHOT_VERSION = 1
MAX_UNSENT = 20_000  # observations waiting for one side; the oldest go first
MAX_EARLY = 4096  # observations of engines that this process does not know yet
_EARLY_TERM = 15.0  # seconds; discovery or a slow probe has found such an engine by then


class Snapshot(msgspec.Struct, frozen=True):
    router: dict[str, Any]
    runs: dict[str, int] = {}
    # With Redis, what it covers:
    position: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,18}-[0-9]{1,18}\Z")] | None = None
    seen: dict[str, int] = {}


def parse_snapshot(data: object) -> Snapshot:
    """Raises ValueError unless a router would take it."""
    try:
        snapshot = msgspec.convert(data, Snapshot)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is damaged: {error}") from None
    Router(Random()).load(snapshot.router)
    return snapshot


class Learning:
    def __init__(self, router: Router, peers: Peers) -> None:
        self.learned = 0  # observations, from anywhere
        self.loaded = 0  # snapshots
        self.unsent: dict[str, deque[Observation]] = {}  # by the side that has yet to get them
        self._router = router
        self._peers = peers
        self._early: deque[tuple[float, Observation]] = deque(maxlen=MAX_EARLY)

    def open(self, side: str) -> deque[Observation]:
        """Start collecting what a side has not seen."""
        unsent = self.unsent[side] = deque(maxlen=MAX_UNSENT)
        return unsent

    def share(self, observation: Observation) -> None:
        """Queue for the other processes what this one has learned."""
        self.learned += 1
        for unsent in self.unsent.values():
            unsent.append(observation)

    def hear(self, side: str, observations: list[Observation]) -> None:
        for other, unsent in self.unsent.items():
            if other != side:
                unsent.extend(observations)
        now = time.monotonic()
        self._learn(((now, observation) for observation in observations), now)

    def retry(self) -> None:
        """Another process can be the first to see that an engine has joined or restarted."""
        if self._early:
            early, self._early = self._early, deque(maxlen=MAX_EARLY)
            self._learn(early, time.monotonic())

    def snapshot(self, position: str | None = None, seen: dict[str, int] | None = None) -> Snapshot:
        return Snapshot(self._router.dump(), self._peers.runs, position, seen or {})

    def load(self, snapshot: Snapshot) -> None:
        self._peers.adopt_runs(snapshot.runs)
        self._router.load(snapshot.router)
        self.loaded += 1

    def _learn(self, arrivals: Iterable[tuple[float, Observation]], now: float) -> None:
        engines = self._router.engines
        for arrived, observation in arrivals:
            engine = engines.get(observation.engine)
            if engine and engine.identity == observation.identity:
                self._router.learn(observation, now)
                self.learned += 1
            elif now - arrived < _EARLY_TERM:
                self._early.append((arrived, observation))
