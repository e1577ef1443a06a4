"""Running counts of ended calls, which /metrics and the dashboard's history both read.

A row is a flat mapping of sums that only grow. So the rows of several workers merge by addition,
and two samples give the time between them by subtraction.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from math import inf

from gateway.monitoring import goodput
from gateway.relay.calls import Call, Result
from policies.accounting.ledger import Answers
from policies.admission.slos import PercentileSLO, slo_of
from policies.requests import Outcome

Row = defaultdict[str, float]
Rows = dict[tuple[str, str], Row]  # by engine and workload; "" where a call had none

GATEWAY = ("", "")  # this row also holds what belongs to no engine
LINGER = 120.0  # seconds that a departed engine's counts stay, so that its last ones are scraped
MAX_TENANTS = 256  # pairs of a model and a key that one process counts apart
OTHERS = ("(other)", "(other)")
MAX_POSITIONS = 32  # twice the longest published draft
POSITIONS = tuple(f"position {index}" for index in range(1, MAX_POSITIONS + 1))

# Ten bounds a decade, from 0.1 ms to 8,000 s, keep a quantile's error within a few percent.
_BOUNDS = tuple(
    float(f"{digits}e{power}")
    for power in range(-4, 4)
    for digits in (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
)


class Histogram:
    """The keys under which a row holds a distribution of seconds."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.sum = f"{name} sum"
        self._keys = [f"{name} {bound}" for bound in (*_BOUNDS, "inf")]

    def add(self, row: Row, seconds: float) -> None:
        row[self._keys[bisect_left(_BOUNDS, seconds)]] += 1
        row[self.sum] += seconds

    def spread(self, row: Row, low: float, high: float, count: float) -> None:
        """Count values that are known only to lie between two bounds. The sum is left alone."""
        high = low * 1.25 if high == inf else high
        first, last = bisect_right(_BOUNDS, low), bisect_left(_BOUNDS, high)
        edges = [low, *_BOUNDS[first:last], high]
        for key, (start, end) in zip(self._keys[first:], pairwise(edges), strict=False):
            row[key] += count * (end - start) / (high - low) if high > low else count

    def at_most(self, row: Mapping[str, float], bounds: Iterable[float]) -> list[float]:
        """How many values were at most each bound, which is one of `_BOUNDS` or infinity."""
        counts = self._cumulative(row)
        return [counts[bisect_left(_BOUNDS, bound)] for bound in bounds]

    def quantile(self, row: Mapping[str, float], share: float) -> float | None:
        counts = self._cumulative(row)
        if not counts[-1]:
            return None
        index = bisect_left(counts, share * counts[-1])
        if index == len(_BOUNDS):
            return _BOUNDS[-1]
        low, below = (_BOUNDS[index - 1], counts[index - 1]) if index else (0.0, 0.0)
        return low + (_BOUNDS[index] - low) * (share * counts[-1] - below) / (counts[index] - below)

    def _cumulative(self, row: Mapping[str, float]) -> list[float]:
        return list(accumulate(row.get(key, 0.0) for key in self._keys))


class _Bucketed(Histogram):
    """One that also counts up to the operator's own bounds."""

    def __init__(self, name: str, bounds: Sequence[float]) -> None:
        super().__init__(name)
        self._own = sorted(bounds)
        self._own_keys = [f"{name} up to {bound}" for bound in (*self._own, inf)]

    def add(self, row: Row, seconds: float) -> None:
        super().add(row, seconds)
        row[self._own_keys[bisect_left(self._own, seconds)]] += 1

    def at_most(self, row: Mapping[str, float], bounds: Iterable[float]) -> list[float]:
        counts = list(accumulate(row.get(key, 0.0) for key in self._own_keys))
        return [counts[bisect_left(self._own, bound)] for bound in bounds]


DURATION = Histogram("duration")
FIRST_TOKEN = Histogram("first_token_time")
TOKEN_TIME = Histogram("token_time")
QUEUE_TIME = Histogram("queue_time")
WAITED = "waited"  # seconds of `FIRST_TOKEN` that are known to have been spent in queues
ANSWER_KEYS = ("output_tokens", DURATION.sum, FIRST_TOKEN.sum, WAITED)


_LONG = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_SHORT = (0.001, 0.002, 0.003, 0.005, 0.008, 0.0125, 0.02, 0.03, 0.05, 0.1, 0.25, 1)
_EXPORTED = {  # by their names in /metrics and in `metrics.buckets`
    "request_duration": (DURATION, _LONG),
    "time_to_first_token": (FIRST_TOKEN, _LONG),
    "time_per_output_token": (TOKEN_TIME, _SHORT),
    "queue_wait": (QUEUE_TIME, _LONG),
}


class Tally:
    """This process's counts. A call is counted once, and sorted into both tables on reading."""

    def __init__(self, buckets: Mapping[str, Sequence[float]] | None = None) -> None:
        self.engines: dict[str, float] = {}  # those counted by name, and when last in the pool
        self.slos: Sequence[PercentileSLO] = ()
        self.histograms: dict[str, tuple[Histogram, Sequence[float]]] = {}  # with their bounds
        for name, (histogram, usual) in _EXPORTED.items():
            own = sorted({*(buckets or {}).get(name, ())})
            chosen = _Bucketed(histogram.name, own) if own else histogram
            self.histograms[name] = chosen, (*(own or usual), inf)
        self._duration, self._first_token, self._token_time, self._queue_time = (
            histogram for histogram, _ in self.histograms.values()
        )
        self._rows: Rows = defaultdict(new_row)
        self._tenants: Rows = defaultdict(new_row)
        self._new: dict[tuple[str, str, str, str, str, int], Row] = defaultdict(new_row)
        self.own = self._rows[GATEWAY]

    @property
    def rows(self) -> Rows:
        self._sort()
        return self._rows

    @property
    def tenants(self) -> Rows:
        """By model and key, in place of engine and workload."""
        self._sort()
        return self._tenants

    def add(self, call: Call) -> None:
        request, outcome = call.request, call.outcome
        engine = call.engine if call.engine and call.engine in self.engines else ""
        workload, model = (request.workload, request.model) if request else ("", "")
        key = call.key.name if call.key else ""
        row = self._new[engine, workload, model, key, call.dialect.path, call.status]
        row[call.result] += 1
        if call.error_code:
            self.own[f"error {call.error_code}"] += 1
        if call.attempts > 1:
            self.own["retries"] += call.attempts - 1
        if call.queued:
            self._queue_time.add(self.own, call.queued)
            self._queue_time.add(self._tenant(model, key), call.queued)
        if call.result is Result.OK:
            self._duration.add(row, call.ended - call.started)
        if request and outcome:
            _add_tokens(row, outcome)
            if (seconds := first_token_time(call)) is not None:
                self._first_token.add(row, seconds)
                row[WAITED] += min(call.queued + (outcome.queue_time or 0.0), seconds)
            decoded = outcome.output_tokens / request.sequences - 1
            if outcome.decode_time and decoded >= 1:
                self._token_time.add(row, outcome.decode_time / decoded)
        if self.slos and request and call.dialect.generates:
            slo = slo_of(self.slos, model, request.priority)
            if slo and (verdict := goodput.verdict_on(call, slo, first_token_time(call))):
                for counted in (self.own, self._tenant(model, key)):
                    counted[goodput.key_of(slo.name, verdict)] += 1

    def _sort(self) -> None:
        for (engine, workload, model, key, route, status), row in self._new.items():
            total([row], into=self._rows[engine, workload])
            total([row], into=self._tenant(model, key))
            self.own[f"response {route} {status}"] += requests(row)
        self._new.clear()

    def _tenant(self, model: str, key: str) -> Row:
        fits = (model, key) in self._tenants or len(self._tenants) < MAX_TENANTS
        return self._tenants[(model, key) if fits else OTHERS]

    def follow(self, pool: Collection[str], now: float) -> None:
        """Count under these engines' names, and forget those that left `LINGER` ago."""
        self.engines.update(dict.fromkeys(pool, now))
        if gone := {name for name, seen in self.engines.items() if now - seen > LINGER}:
            self.engines = {name: at for name, at in self.engines.items() if name not in gone}
            for key in [key for key in self.rows if key[0] in gone]:
                del self.rows[key]


def first_token_time(call: Call) -> float | None:
    """Seconds from a call's arrival to its first token, where its stream or its engine shows it."""
    if call.streamed and call.answered and call.dialect.generates:
        return call.answered - call.started
    if call.outcome and call.outcome.decode_time:
        return max(call.ended - call.started - call.outcome.decode_time, 0.0)
    return None


def _add_tokens(row: Row, outcome: Outcome) -> None:
    row["output_tokens"] += outcome.output_tokens
    if outcome.prompt_tokens:
        row["prompt_tokens"] += outcome.prompt_tokens
        if outcome.cached_tokens is not None:
            row["cached_tokens"] += outcome.cached_tokens
    if counts := outcome.acceptance:
        row["drafts"] += counts.drafts
        row["drafted"] += counts.drafted
        row["accepted"] += counts.accepted
        for key, count in zip(POSITIONS, counts.per_position, strict=False):
            row[key] += count


def new_row() -> Row:
    return defaultdict(float)


def total(rows: Iterable[Mapping[str, float]], into: Row | None = None) -> Row:
    sums = new_row() if into is None else into
    for row in rows:
        for key, count in row.items():
            sums[key] += count
    return sums


def requests(row: Mapping[str, float]) -> float:
    return sum(row.get(result, 0.0) for result in Result)


def answers_of(row: Mapping[str, float]) -> Answers:
    """A queue takes no capacity, so its time is left out."""
    tokens, whole, first, waited = (row.get(key, 0.0) for key in ANSWER_KEYS)
    return Answers(tokens, max(whole - waited, 0.0), max(first - waited, 0.0))


def growth(before: Rows, after: Rows) -> Rows:
    """What was counted between two samples. A count that shrank adds nothing."""
    grown: Rows = {}
    for key, row in after.items():
        old = before.get(key, new_row())
        if row != old:
            gains = ((name, count - old.get(name, 0.0)) for name, count in row.items())
            grown[key] = defaultdict(float, {name: gain for name, gain in gains if gain > 0})
    return grown
