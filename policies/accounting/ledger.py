"""Prices a pool's work in engine-seconds, and sums up any number of such entries.

An entry is a flat mapping of sums, so entries of any period add up. Errors are added as they are,
not in quadrature: one wrong baseline misprices every stretch the same way.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import exp
from statistics import fmean, median

from policies.accounting.comparisons import BaselineKind, Basis, Comparer, Comparison, Stint
from policies.accounting.work import Work, summed

Entry = defaultdict[str, float]

USED = "used"  # by the work that could be priced
UNPRICED = "unpriced"  # by the rest
PLAIN, LOW, HIGH = "plain", "low", "high"  # what that work would have taken, and its interval
MEASURED = "measured"  # the part of `USED` whose price was; each `BaselineKind` names a part too
HELD_OUT, HOLDOUT_COST = "held_out", "holdout_cost"  # used by the holdout, and lost by it

_USUAL = 8  # stretches over which an engine's usual load is taken
_SURE = 2.0  # standard errors on either side, for 95%
_COVERED = 0.8  # of the time, that a figure for all of it must rest on
_MOSTLY = 0.9  # of the time, that must have been measured for the whole to be called so


@dataclass(frozen=True, slots=True)
class Speedup:
    value: float | None = None
    low: float | None = None
    high: float | None = None
    basis: Basis = "unknown"
    baseline: BaselineKind | None = None  # behind most of it

    def times(self, factor: float) -> "Speedup":
        value, low, high = (each and each * factor for each in (self.value, self.low, self.high))
        return Speedup(value, low, high, self.basis, self.baseline)


class Ledger:
    """Prices one pool's stretches of time, in their order.

    A pool of plain engines would have shared the requests evenly. So an engine that the router
    keeps busier or idler than the others is priced at the pool's mean load. The chance differences
    of a moment are left as they are, since plain engines would have had those too.
    """

    def __init__(self, comparer: Comparer) -> None:
        self.comparer = comparer
        self._past: deque[dict[str, Work]] = deque(maxlen=_USUAL)

    def price(self, stints: Collection[Stint]) -> tuple[Entry, dict[str, Comparison | None]]:
        """The entry, and the comparison of each engine that worked. `stints` has the idle too."""
        entry: Entry = defaultdict(float)
        drafting, held = entry.copy(), entry.copy()
        working = [each for each in stints if each.work.is_timed]
        if not working:
            return entry, {}
        loads = self._loads({each.engine: each.work for each in stints})
        all_plain, found = all(each.plain for each in working), {}
        for stint in working:
            work = stint.work
            load = work.load if all_plain else loads[stint.engine]
            # An engine with several data-parallel ranks is one engine, with a batch for each.
            used = work.request_seconds / load * work.seconds / work.rank_seconds
            found[stint.engine] = self.comparer.compare(stint, load)
            for each in (entry, held if stint.held_out else drafting):
                book(each, used, found[stint.engine])
        if held[USED] and drafting[PLAIN]:
            entry[HELD_OUT] = held[USED]
            entry[HOLDOUT_COST] = held[USED] - held[PLAIN] * drafting[USED] / drafting[PLAIN]
        return entry, found

    def _loads(self, works: dict[str, Work]) -> dict[str, float]:
        """For each engine that worked, a load from its own to the mean."""
        self._past.append(works)
        usual = {name: summed(each[name] for each in self._past if name in each) for name in works}
        mean, usual_mean = _mean_load(works.values()), _mean_load(usual.values())
        return {
            name: median([work.load, work.load * usual_mean / usual[name].load, mean])
            for name, work in works.items()
            if work.is_timed
        }


def _mean_load(engines: Collection[Work]) -> float:
    """Requests on each, had they been spread evenly while the pool had any."""
    works = [work for work in engines if work.is_timed]
    held = [work.request_seconds / work.rank_seconds for work in works]
    active = fmean([work.busy_seconds / work.rank_seconds for work in works], held)
    return max(sum(held) / active / len(engines), 1.0)


def book(entry: Entry, used: float, found: Comparison | None) -> None:
    if found is None:
        entry[UNPRICED] += used
        return
    plain, margin = used * found.speedup, exp(_SURE * found.error)
    entry[USED] += used
    entry[PLAIN] += plain
    entry[LOW] += plain / margin
    entry[HIGH] += plain * margin
    entry[found.source] += used
    entry[MEASURED] += used * (found.basis == "measured")


def speedup(entry: Mapping[str, float], covered: float = _COVERED) -> Speedup:
    """Unknown unless the share `covered` of the time could be priced."""
    used = entry.get(USED, 0.0)
    if not used or used < covered * (used + entry.get(UNPRICED, 0.0)):
        return Speedup()
    value, low, high = (entry.get(key, 0.0) / used for key in (PLAIN, LOW, HIGH))
    basis: Basis = "measured" if entry.get(MEASURED, 0.0) >= _MOSTLY * used else "estimated"
    return Speedup(
        value, low, high, basis, max(BaselineKind, key=lambda each: entry.get(each, 0.0))
    )


@dataclass(frozen=True, slots=True)
class Answers:
    """Sums over one workload's requests."""

    tokens: float
    seconds: float  # to the last token, without time in queues
    first_token_seconds: float


def apportion(whole: float, parts: Mapping[str, Answers]) -> dict[str, float]:
    """Each workload's speedup, as a factor on that of them all together, which is `whole`.

    A plain engine takes the same time for a token of any workload, and about as long as the pool
    did for a first token. Weighted by their seconds, the factors average 1.
    """
    parts = {name: each for name, each in parts.items() if each.seconds and each.tokens}
    if not parts:
        return {}
    plain = whole * sum(each.seconds for each in parts.values())
    waits = sum(each.first_token_seconds for each in parts.values())
    kept = min(0.9 * plain / waits, 1.0) if waits else 1.0
    per_token = (plain - kept * waits) / sum(each.tokens for each in parts.values())
    return {
        name: (kept * each.first_token_seconds + per_token * each.tokens) / each.seconds / whole
        for name, each in parts.items()
    }
