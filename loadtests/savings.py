"""The reported speedup against a true all-plain run, on the simulator. Every figure is simulated.

    python -m loadtests.savings [--trace FILE]... [--only plain_holdout] [--seeds 1]

The truth is how many times as much traffic the pool takes as a pool of as many plain engines, at
the same number of requests in flight. Exits with 1 if a holdout misses the goals.
"""

import argparse
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, product
from math import exp, log
from pathlib import Path
from random import Random
from statistics import fmean, median

from engines.simulator import pools
from engines.simulator.assumptions import DEFAULT, Assumptions
from engines.simulator.books import Books
from engines.simulator.simulation import Simulation
from engines.simulator.traces import Arrival, Trace
from gateway.cli.simulate.traces import read_trace
from gateway.errors import UsageError
from loadtests.routing_cases import DENSE, ENGINES, EXPERTS
from policies.accounting import ledger
from policies.accounting.holdout import Holdout
from policies.settings import Setting

MEDIAN, WORST, INSIDE = 0.05, 0.10, 0.9  # the goals
REQUESTS = 1000  # that are reported on, after as many that are not
HOLDOUT = Holdout(0.05, spell=20.0)
_PERIOD = HOLDOUT.spell / HOLDOUT.share / ENGINES  # seconds from one spell to the next
USERS = (8, 128)
SHARES = (30, 60)  # percent of the rate that the pool could serve


@dataclass(frozen=True)
class BaselinePool:
    plain: int = 0  # engines
    live: bool = False
    holdout: Holdout | None = None
    published: bool = False  # the estimator knows the model


SCENARIOS = {
    "plain_holdout": BaselinePool(plain=1, holdout=HOLDOUT),
    "length_0_holdout": BaselinePool(live=True, holdout=HOLDOUT),
    "idle_plain_engine": BaselinePool(plain=1),
    "plugin": BaselinePool(live=True),
    "published": BaselinePool(published=True),
}


@dataclass(frozen=True)
class SavingsCase:
    target: str
    trace: Path | None
    load: int  # users, or for a trace a share
    seed: int = 0
    requests: int = REQUESTS

    @property
    def assumptions(self) -> Assumptions:
        """Drawn, so that the curves are not those which the estimator expects of the model."""
        rng = Random(f"{self.target} {self.trace and self.trace.name} {self.load} {self.seed}")
        return replace(
            DEFAULT,
            load_factor=exp(rng.uniform(-0.4, 0.4)),
            published_batch=rng.choice((8, 16, 32, 64)),
            idle_drafter_overhead=rng.uniform(0.07, 0.22),
        )

    def start(self, pool: Iterable[Setting], policy: str = "least_load") -> Simulation:
        users = 0 if self.trace else self.load
        return Simulation(
            self.target,
            pool,
            policy=policy,
            users=users,
            seed=self.seed,
            assumptions=self.assumptions,
            learning=policy == "adaptive",
        )

    def part(self, index: int) -> Trace:
        assert self.trace
        start, trace = (2 * self.seed + index) * self.requests, Trace()
        for arrival in islice(_arrivals(self.trace), start, start + self.requests):
            trace.add(arrival)
        return trace


@dataclass(frozen=True)
class Accuracy:
    truth: float
    speedup: ledger.Speedup
    cost: float  # of the holdout, as a share of the pool's time

    @property
    def error(self) -> float:
        return (self.speedup.value or 0.0) / self.truth - 1

    @property
    def inside(self) -> bool:
        return (self.speedup.low or 0.0) <= self.truth <= (self.speedup.high or 0.0)


@cache
def _arrivals(path: Path) -> list[Arrival]:
    return list(read_trace(path).arrivals())


def measure(name: str, case: SavingsCase) -> Accuracy:
    scenario, best = SCENARIOS[name], pools.ranked_settings(case.target)[0]
    pool = [Setting()] * scenario.plain
    pool += [replace(best, live=scenario.live)] * (ENGINES - scenario.plain)
    run = case.start(pool, "adaptive")
    books = Books(run, scenario.holdout, scenario.published)
    if case.trace:
        rate = case.load / 100 * _saturating(case)
        truth = rate / _plain_rate(case, rate, _in_flight(run, case, rate, books.entry.clear))
    else:
        run.run(seconds=_PERIOD / 2)
        books.entry.clear()
        truth = run.run(seconds=_PERIOD).tokens_per_second / _plain_speed(case)
    entry = books.entry
    cost = entry[ledger.HOLDOUT_COST] / (entry[ledger.USED] or 1)
    return Accuracy(truth, ledger.speedup(entry), cost)


@cache
def _saturating(case: SavingsCase) -> float:
    """The requests a second that the best uniform pool serves when all come at once."""
    run = case.start(pools.uniform(case.target, ENGINES))
    return run.replay(case.part(1), 1e4).requests_per_second


def _in_flight(
    run: Simulation, case: SavingsCase, rate: float, begin: Callable[[], object]
) -> float:
    """The mean requests in flight over the trace's second part, by Little's law."""
    for index in (0, 1):
        begin()
        trace = case.part(index)
        answers = run.replay(trace, rate * trace.seconds / len(trace)).answers
    return rate * fmean(each.seconds for each in answers)


@cache
def _plain_speed(case: SavingsCase) -> float:
    run = case.start([Setting()] * ENGINES)
    run.run(seconds=_PERIOD / 2)
    return run.run(seconds=_PERIOD).tokens_per_second


@cache
def _plain_runs(case: SavingsCase) -> list[tuple[float, float]]:
    """The logarithms of the requests in flight and of the rate. A case's scenarios share them."""
    return []


def _plain_rate(case: SavingsCase, rate: float, in_flight: float) -> float:
    """The rate at which plain engines behind the same router hold as many requests."""
    runs, wanted, at = _plain_runs(case), log(in_flight), log(rate / 1.3)
    while True:
        if runs:
            near, *others = sorted(runs, key=lambda each: abs(each[0] - wanted))
            slope = (others[0][1] - near[1]) / (others[0][0] - near[0]) if others else 0.5
            at = near[1] + min(max(slope, 0.05), 1.0) * (wanted - near[0])
            if abs(at - near[1]) < (0.05 if others else 0.02) or len(runs) > 8:
                return exp(at)
        run = case.start([Setting()] * ENGINES, "adaptive")
        runs.append((log(_in_flight(run, case, exp(at), int)), at))


def _measure_all(names: list[str], case: SavingsCase) -> dict[str, Accuracy]:
    found = {name: measure(name, case) for name in names}
    for name, each in found.items():
        where = case.trace.stem if case.trace else "users"
        figures = f"truth {each.truth:.2f}, off {each.error:+.1%}, {each.speedup.basis}"
        figures += f", {each.speedup.low or 0:.2f} to {each.speedup.high or 0:.2f}"
        print(name, case.target, where, case.load, figures, file=sys.stderr, flush=True)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--trace", type=Path, action="append", default=[], help="repeat for each")
    add("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    add("--targets", nargs="+", choices=DENSE + EXPERTS, default=DENSE + EXPERTS)
    add("--users", nargs="*", type=int, default=USERS)
    add("--seeds", nargs="+", type=int, choices=range(4), default=[0])
    add("--jobs", type=int, help="processes; by default one for each core")
    options = parser.parse_args()
    try:
        if any(len(_arrivals(path)) < 8 * REQUESTS for path in options.trace):
            parser.error(f"a trace needs {8 * REQUESTS} requests")
    except UsageError as error:
        parser.error(str(error))
    loads = [*product([None], options.users), *product(options.trace, SHARES)]
    cases = [
        SavingsCase(target, trace, load, seed)
        for target, (trace, load), seed in product(options.targets, loads, options.seeds)
    ]
    with ProcessPoolExecutor(options.jobs) as processes:
        found = list(processes.map(_measure_all, [options.only] * len(cases), cases))
    print("| baseline | runs | no figure | median error | worst | inside | interval | cost |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    missed = False
    for name in options.only:
        known = [each[name] for each in found if each[name].speedup.value]
        errors = [abs(each.error) for each in known] or [1.0]
        inside = sum(each.inside for each in known)
        widths = [(each.speedup.high or 0) / (each.speedup.value or 1) - 1 for each in known]
        cost = f"{fmean(each[name].cost for each in found):.1%}"
        print(
            f"| `{name}` | {len(found)} | {len(found) - len(known)} | {median(errors):.1%} "
            f"| {max(errors):.1%} | {inside} | ±{median(widths or [0]):.0%} | {cost} |"
        )
        met = median(errors) <= MEDIAN and max(errors) <= WORST and inside >= INSIDE * len(found)
        missed |= bool(SCENARIOS[name].holdout) and not met
    print("\nSimulated.", "A holdout missed the goals." if missed else "The goals are met.")
    return missed


if __name__ == "__main__":
    sys.exit(main())
