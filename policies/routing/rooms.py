"""How much each engine may be given while an SLO is set, so that the rest waits in the gateway.

An engine's useful concurrency is the least of three: its batch limit, what its KV cache holds, and
the batch at which TPOT reaches the SLO. Beyond it, a request would wait in the engine's own queue,
where the gateway can't order it, or would slow the others too much.

The model's best priority *leads*, and the others *yield*: they leave it some room, and keep their
prompts from piling up before its own.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf
from statistics import fmean
from weakref import WeakKeyDictionary

from policies.admission.slos import PercentileSLO, slo_of, strictest
from policies.estimation.engines import Engine
from policies.estimation.observations import Observation
from policies.requests import Outcome, Request
from policies.routing.prefills import Prefill, Prefills
from policies.routing.prices import Enquiry, Price

_SAMPLES = 200  # replies; the fifth slowest of them is the 97.5th percentile
_REFIT = 10  # replies between fits
_MISSES_ON_TPOT = 0.5  # of those that the SLO allows; the rest are left for TTFT
_YIELDING_FILL = 0.95  # of the batch limit and the KV cache, with no leader there
_SURGE = 0.3  # the growth of the leaders' load that room is kept for
_VENTURE = 1.2  # times the load that the router holds proven
_SAFE = 0.5  # of the TTFT limit, which a prediction must be within; it is often that far off
_LENT = 0.25  # of the concurrency, which leaders may exceed while others hold slots
_BACKLOG = 0.25  # of the TTFT limit: the most prefill that a yielding request may join
_LEAST_LOADED = 0.25  # of a step's fixed time; with less load on top, holding back gains nothing
_UNSEEN = 32  # sequences that may yield on an engine that has not yet run any
_NEAR = 1.1  # times the least excess over an SLO; predictions can't tell those apart
_STALE = 250  # requests to the pool, after which an engine that was too slow is tried again


class Room:
    """One engine's."""

    def __init__(self) -> None:
        self.models: set[str] = set()
        self.slo: PercentileSLO | None = None  # the strictest of its models'
        self.concurrency = inf  # sequences at which TPOT reaches the SLO
        self.spread = 1.0  # TPOT at the SLO's percentile, over its mean
        self.yielding = 0  # requests from this process
        self.prefills = Prefills()
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)  # batch, and TPOT
        self._count = 0

    def useful(self, engine: Engine) -> float:
        """Sequences, at the present sizes of requests."""
        load = engine.load
        held = load.kv_tokens * load.sequences / load.context if load.context else inf
        return min(self.concurrency, load.limit, held)

    def admits(self, engine: Engine, leads: bool, now: float) -> bool:
        load, slo = engine.load, self.slo
        if slo is None or not (total := load.total):
            return True
        context = load.context * total / load.sequences if load.sequences else 0.0
        if leads:
            most = self.concurrency + min(self.yielding, _LENT * self.concurrency)
            return total < min(most, load.limit) and context < load.kv_tokens
        proven = _UNSEEN if load.limit == load.proven == inf else _VENTURE * load.proven
        leading = 1 - self.yielding / load.sequences if load.sequences else 0.0
        fill = _YIELDING_FILL / (1 + _SURGE * leading)
        return (
            total < min(self.concurrency, proven)
            and total + 1 <= fill * load.limit
            and context < fill * load.kv_tokens
            and self.prefills.backlog(now) < _BACKLOG * slo.ttft
        )

    def learn(self, engine: Engine, seen: Observation) -> None:
        if seen.seconds and seen.output_tokens > 1:
            tokens = seen.output_tokens - (not seen.with_prefill)
            self._samples.append((seen.batch, seen.seconds / tokens))
            self._count += 1
            if self._count % _REFIT == 0:
                self.fit(engine)

    def fit(self, engine: Engine) -> None:
        """Each reply tells the batch at which it would just have met the SLO. Take a low one."""
        slo, times, samples = self.slo, engine.fitter.measured, self._samples
        if slo is None or times is None or not samples or slo.tpot == inf:
            self.concurrency = inf
            return
        # The batch that doubles a step, and so the TPOT, of an idle engine.
        doubling = times.fixed * times.batch / (times.at(times.batch, times.context) - times.fixed)
        fitting = sorted((batch + doubling) * slo.tpot / tpot - doubling for batch, tpot in samples)
        rank = int(len(samples) * (1 - slo.percentile / 100) * _MISSES_ON_TPOT)
        self.concurrency = max(fitting[rank], _LEAST_LOADED * doubling, 1.0)
        paces = sorted(tpot / (batch + doubling) for batch, tpot in samples)
        self.spread = max(paces[-1 - int(rank / _MISSES_ON_TPOT)] / fmean(paces), 1.0)


@dataclass(frozen=True, slots=True)
class Stay:
    """One request's time in a room."""

    room: Room
    yields: bool
    prefill: Prefill

    def end(self, outcome: Outcome | None, engine: Engine, now: float) -> None:
        self.room.yielding -= self.yields
        times, measured = engine.fitter.measured, 0.0
        if times and outcome and outcome.prefill_time:
            # It shared its first step, which the others would have taken anyway.
            measured = max(outcome.prefill_time - times.usual, outcome.prefill_time / 4)
        self.room.prefills.end(self.prefill, measured, now)


class Rooms:
    def __init__(self) -> None:
        self.slos: tuple[PercentileSLO, ...] = ()
        self._priorities: Collection[int] = ()
        self._rooms: WeakKeyDictionary[Engine, Room] = WeakKeyDictionary()

    def configure(self, slos: Sequence[PercentileSLO], priorities: Collection[int] = ()) -> None:
        """`priorities` are those of the API keys."""
        self.slos, self._priorities = tuple(slos), priorities
        for engine, room in self._rooms.items():
            room.slo = strictest(slos, room.models)
            room.fit(engine)

    def get(self, engine: Engine) -> Room | None:
        room = self._rooms.get(engine)
        return room if room and room.slo else None

    def of(self, engine: Engine, model: str) -> Room:
        room = self._rooms.get(engine) or self._rooms.setdefault(engine, Room())
        if model not in room.models:
            room.models.add(model)
            room.slo = strictest(self.slos, room.models)
        return room

    def leads(self, request: Request) -> bool:
        """Whether no request for its model that has an SLO can outrank it."""
        own = (slo for slo in self.slos if not slo.models or request.model in slo.models)
        best = (min(slo.priorities or self._priorities or (0,)) for slo in own)
        first = min(best, default=None)
        return first is not None and request.priority <= first

    def enter(self, engine: Engine, request: Request, cached: float, now: float) -> Stay:
        room, yields = self.of(engine, request.model), not self.leads(request)
        room.yielding += yields
        return Stay(room, yields, room.prefills.add(_uncached(request, cached), now))

    def within_slo(
        self, enquiry: Enquiry, priced: list[tuple[Price, Engine]], tick: int, now: float
    ) -> list[tuple[Price, Engine]]:
        """The engines where the request is expected to meet its SLO, or else to come nearest."""
        request = enquiry.request
        if (slo := slo_of(self.slos, request.model, request.priority)) is None:
            return priced

        def excess(price: Price, engine: Engine) -> float:
            room = self.of(engine, request.model)
            prefill = room.prefills.seconds(_uncached(request, price.cached_tokens))
            ttft = room.prefills.backlog(now) + prefill
            tpot = price.decode / enquiry.output * room.spread
            return max(ttft / (_SAFE * slo.ttft), tpot / slo.tpot, 1.0)

        excesses = [excess(*each) for each in priced]
        return [
            each
            for each, own in zip(priced, excesses, strict=True)
            if own <= _NEAR * min(excesses) or tick - each[1].routed_at > _STALE
        ]


def _uncached(request: Request, cached: float) -> float:
    return max(request.prompt_tokens * request.prompts - cached, 0.0)
