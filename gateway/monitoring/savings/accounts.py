"""One pool's accounts: its engines' work, priced as it ends, and the latest figures."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import exp

from engines.launch import catalog
from engines.simulator.profiles import expected_costs
from engines.wire.metrics import Counters
from gateway.monitoring.counts import total
from gateway.pool.upstreams import Upstream
from policies.accounting import ledger
from policies.accounting.comparisons import BaselineKind, Comparer, Comparison, Stint
from policies.accounting.ledger import Entry
from policies.accounting.work import Work
from policies.lengths.control import PINNED
from policies.settings import Setting

TOKENS = "tokens"  # an entry's count of output tokens

_COLD = 2  # an engine's first requests wait for kernels to compile
# The latest figure rests on at least so many entries and tokens, among those of the last minutes.
_LEAST_ENTRIES, _LEAST_TOKENS, _LATEST = 3, 4000, 300.0
_BYPASS_HORIZON = 50  # requests over which the gateway's share of them fades
_BYPASS_SHARE = 0.25  # with less of the traffic, the gateway's own requests teach too little
_BYPASS_REQUESTS = 5


@dataclass(slots=True)
class CounterSample:
    """One engine's counters, as they were last read."""

    counters: Counters
    time: float
    identity: str


class Recent:
    """The latest entries. Nothing in them is priced again."""

    def __init__(self) -> None:
        self._entries: deque[tuple[float, Entry]] = deque(maxlen=50)

    @property
    def time(self) -> float | None:
        return self._entries[-1][0] if self._entries else None

    def add(self, entry: Entry, now: float) -> None:
        self._entries.append((now, entry))

    def sum(self) -> Entry:
        """It stops at a turn between priced and unpriced work, as when a baseline was first had."""
        found: Entry = defaultdict(float)
        for count, (time, entry) in enumerate(reversed(self._entries)):
            enough = count >= _LEAST_ENTRIES and found[TOKENS] >= _LEAST_TOKENS
            turns = count and ledger.speedup(entry).basis != ledger.speedup(found).basis
            if enough or turns or self._entries[-1][0] - time > _LATEST:
                break
            total([entry], into=found)
        return found


class Account:
    def __init__(self, upstream: Upstream) -> None:
        self.model = upstream.model or ""
        self.gpus = len(upstream.endpoint.gpus) or 1
        cards = [each.card for each in upstream.models.values() if not each.is_adapter]
        names = [self.model, *(str(card.get("root")) for card in cards)]
        self._target = next((found.model for name in names if (found := catalog.find(name))), "")
        self.comparer = Comparer(expected_costs(self._target, Setting()))
        self.recent = Recent()  # in GPU-seconds
        self.note = ""  # on the source of the latest figure
        self.engines: dict[str, tuple[Recent, Comparison | None]] = {}  # each at its own load
        self.bypassed = False  # most of its requests reach it without passing the gateway
        self._ledger = ledger.Ledger(self.comparer)
        self._stints: dict[str, Stint] = {}
        self._identities: dict[str, str] = {}
        self._begun = self._relayed = 0.0  # fading counts of requests

    @property
    def slow(self) -> dict[str, float]:
        return self.comparer.baselines[BaselineKind.PLAIN].slow

    def add(
        self, upstream: Upstream, before: CounterSample, after: CounterSample, held_out: bool
    ) -> Work:
        """Take in what an engine did between two readings, and return it."""
        name, old, new = upstream.name, before.counters, after.counters
        if self._identities.get(name) != after.identity:
            self._identities[name] = after.identity
            self._stints.pop(name, None)
            self.engines.pop(name, None)
        work = Work.between(old.totals, new.totals, after.time - before.time)
        if not (work and new.follows(old) and old.complete and new.complete):
            return Work()
        if 0 < new.totals.requests <= _COLD and work.requests:
            return Work()
        setting = upstream.endpoint.setting
        stint = Stint(
            name,
            Work().add(work),
            plain=upstream.plain,
            pinned=all(each.length and each.length.mode == PINNED for each in (old, new)),
            held_out=held_out,
            published=partial(expected_costs, self._target, setting) if setting else None,
            step_times=upstream.length.step_times,
        )
        self._stints[name] = stint.after(self._stints.get(name))
        return work

    def count(self, begun: float, relayed: float, in_flight: int) -> None:
        """Requests that the engines began, and that gateways sent them, since the last count."""
        keep = exp(-max(begun, relayed) / _BYPASS_HORIZON)
        self._begun, self._relayed = self._begun * keep + begun, self._relayed * keep + relayed
        few = self._relayed + in_flight < _BYPASS_SHARE * self._begun
        self.bypassed = few and self._begun >= _BYPASS_REQUESTS

    def close(self, upstreams: Sequence[Upstream], now: float) -> Entry:
        """Price the work since the last time, and return its entry."""
        names = {each.name for each in upstreams}
        self.engines = {name: each for name, each in self.engines.items() if name in names}
        self._identities = {name: each for name, each in self._identities.items() if name in names}
        serving = {each.name for each in upstreams if each.in_service}
        stints = {name: Stint(name, Work()) for name in serving}
        stints |= {name: each for name, each in self._stints.items() if each.work.is_timed}
        self._stints = {}
        self.comparer.learn(stints.values(), now)
        entry, found = self._ledger.price(stints.values())
        if not found:
            return entry
        entry = defaultdict(float, {key: value * self.gpus for key, value in entry.items()})
        for stint in (stints[name] for name in found):
            entry[TOKENS] += stint.work.tokens + stint.work.requests
            self._compare_alone(stint, now)
        self.recent.add(entry, now)
        drafting = [name for name in found if not stints[name].plain]
        busiest = max(drafting, key=lambda name: stints[name].work.tokens, default=None)
        comparison = found.get(busiest or "")
        self.note = f"For {busiest}: {note_on(comparison)}." if busiest else ""
        return entry

    def _compare_alone(self, stint: Stint, now: float) -> None:
        comparison = self.comparer.compare(stint, stint.work.load)
        entry: Entry = defaultdict(float, {TOKENS: stint.work.tokens})
        ledger.book(entry, stint.work.request_seconds, comparison)
        recent, _ = self.engines.get(stint.engine, (Recent(), None))
        recent.add(entry, now)
        self.engines[stint.engine] = recent, comparison


def note_on(comparison: Comparison | None) -> str:
    return comparison.note if comparison else "no plain engine has served at a load near enough"
