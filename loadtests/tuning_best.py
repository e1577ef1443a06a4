"""The best pool for some traffic, found by simulation alone: no part of the planner is used.

Every uniform pool is simulated. From the best, one engine at a time is given each other setting,
for as long as that gains. A short run screens the pools, and a long one ranks the leaders.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from pathlib import Path

from engines.simulator.sequences import Job
from engines.simulator.simulation import Simulation
from engines.simulator.traces import Arrival, Trace
from engines.simulator.traffic import Session, Traffic
from gateway.cli.simulate.traces import read_trace
from loadtests.tuning_runs import Pool
from policies.requests import WORKLOADS, Request
from policies.settings import Setting

ENGINES = 4
_SHORT, _LONG = 500, 2500  # requests
_LEADERS = 3
_SEED = 100  # every pool gets the same requests, and no run of the tuner gets those


@dataclass(frozen=True, slots=True)
class TuningCase:
    target: str
    users: int
    trace: Path | None = None  # where the requests' sizes and prefixes come from
    mix: tuple[float, ...] = (1, 1, 1, 1)  # in the order of WORKLOADS
    live: bool = False

    @property
    def shares(self) -> Mapping[str, float]:
        return dict(zip(WORKLOADS, self.mix, strict=True))

    def simulate(self, pool: Pool, seed: int, policy: str = "adaptive") -> Simulation:
        traffic = Traffic(mix=self.shares, seed=seed)
        if self.trace:
            traffic = _TraceUsers(_read(self.trace), self.shares, seed)
        return Simulation(self.target, pool, traffic, policy=policy, users=self.users, seed=seed)


class _TraceUsers(Traffic):
    """Users send a trace's requests in turn. At its own times, every pool's throughput is equal."""

    def __init__(self, trace: Trace, mix: Mapping[str, float], seed: int) -> None:
        super().__init__(mix=mix, seed=seed)
        self.mean_output = trace.mean_output
        self._arrivals: Iterator[Arrival] = cycle(trace.arrivals())

    def next(self, model: str, session: Session) -> tuple[Request, Job]:
        return self.replay(model, next(self._arrivals), session)


_read = cache(read_trace)


def throughput(case: TuningCase, pool: Iterable[Setting], requests: int = _LONG) -> float:
    """Tokens a second under ideal routing."""
    return _throughput(case, tuple(sorted(pool, key=lambda each: each.label)), requests)


@cache
def _throughput(case: TuningCase, pool: Pool, requests: int) -> float:
    run = case.simulate(pool, _SEED, "ideal")
    run.run(case.users + 50)
    return run.run(requests).tokens_per_second


@cache
def best_pools(case: TuningCase, settings: tuple[Setting, ...]) -> tuple[Pool, Pool]:
    """The best pool, and the best uniform one."""
    best = uniform = _fastest(case, [(setting,) * ENGINES for setting in settings])
    while True:
        swaps = [
            (*best[:at], setting, *best[at + 1 :])
            for at in map(best.index, dict.fromkeys(best))
            for setting in settings
            if setting != best[at]
        ]
        better = _fastest(case, swaps)
        if throughput(case, better) <= throughput(case, best):
            return best, uniform
        best = better


def _fastest(case: TuningCase, pools: Sequence[Pool]) -> Pool:
    ranked = sorted(pools, key=lambda pool: -throughput(case, pool, _SHORT))
    return max(ranked[:_LEADERS], key=lambda pool: throughput(case, pool))
