"""The tuner on the simulator, against the best pool by the true parameters. All is simulated.

    python -m loadtests.tuning [--targets MODEL...] [--users 8] [--starts plain] [--uncompressed]

A case is one target, load and starting pool. The tuner runs until it settles, and then for a steady
hour. After the last start, the load changes for good, and at one load the mix does too. Exits with
1 if a target is missed.
"""

import argparse
import gc
import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean

from engines import published
from engines.simulator import pools
from loadtests.tuning_runs import (
    ENGINES,
    Conditions,
    Pool,
    TunedPool,
    best_pools,
    candidates,
    throughput,
)
from policies.settings import Setting

LEAST_SHARE = 0.97  # of the best pool
MOST_RESTARTS = 16
STEADY = 3600.0  # seconds
# Seconds that the tuner is given to notice a change. The router's mix is a mean over about 1,000
# requests, and a compressed hour has only 3,600.
NOTICE_LOAD, NOTICE_MIX = 1500.0, 3600.0

NEXT_LOAD = {8: 512, 128: 8, 512: 128}
MIX_CHANGES_AT = 128  # users
MOSTLY_CHAT = (0.05, 0.05, 0.85, 0.05)

STARTS: dict[str, Callable[[str], list[Setting]]] = {
    "plain": lambda target: [Setting()] * ENGINES,
    "length-1": lambda target: [min(candidates(target)[:-1], key=lambda s: s.length)] * ENGINES,
    "one-a-method": lambda target: _one_a_method(target),
}


@dataclass(frozen=True, slots=True)
class Result:
    """The ratios compare pools under ideal routing, on the same requests."""

    phase: str
    target: str
    users: int
    pool: list[str]
    of_best: float
    over_start: float
    over_plain: float
    over_best_uniform: float
    restarts: int
    hours: float  # until its last decision
    failed: int  # requests
    later_restarts: int | None  # in the steady hour
    live_of_best: float | None  # that hour's throughput under the real router, on other requests

    @property
    def met(self) -> bool:
        enough = self.of_best >= LEAST_SHARE and self.restarts <= MOST_RESTARTS
        return enough and not self.failed and not self.later_restarts


def _one_a_method(target: str) -> list[Setting]:
    """Each method at its best published length, and plain engines for the rest."""
    methods = min(len(published.methods(target)), ENGINES)
    return pools.drafters(target, methods) + [Setting()] * (ENGINES - methods)


def follow(run: TunedPool, phase: str, conditions: Conditions, notice: float = 0.0) -> Result:
    start: Pool = run.pool
    run.change(conditions)
    tuning = run.settle(notice)
    pool = run.pool
    steady = None if notice else run.run(STEADY)
    best, uniform = (throughput(conditions, each) for each in best_pools(conditions))
    reached = throughput(conditions, pool)
    return Result(
        phase,
        conditions.target,
        conditions.users,
        sorted(setting.label for setting in pool),
        reached / best,
        reached / throughput(conditions, start),
        reached / throughput(conditions, (Setting(),) * ENGINES),
        reached / uniform,
        tuning.restarts,
        tuning.seconds / 3600,
        tuning.failed + (steady.failed if steady else 0),
        steady.restarts if steady else None,
        steady.tokens_per_second / best if steady else None,
    )


def cell(
    conditions: Conditions, starts: list[str], seed: int, compressed: bool, changes: bool
) -> Iterator[Result]:
    for start in starts:
        run = TunedPool(conditions, tuple(STARTS[start](conditions.target)), seed, compressed)
        yield follow(run, f"from {start}", conditions)
    if changes:
        moved = replace(conditions, users=NEXT_LOAD[conditions.users])
        yield follow(run, "the load changes", moved, NOTICE_LOAD)
        if moved.users == MIX_CHANGES_AT:
            chatty = replace(moved, mix=MOSTLY_CHAT)
            yield follow(run, "the mix changes", chatty, NOTICE_MIX)


def summarise(results: list[Result]) -> None:
    def spread(values: list[float], digits: int = 2) -> str:
        return f"{fmean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"

    print(
        "\n| phase | met | of the best pool | restarts | over the start | over no speculation "
        "| over the best uniform pool |\n|---|---|---|---|---|---|---|"
    )
    for phase in dict.fromkeys(each.phase for each in results):
        own = [each for each in results if each.phase == phase]
        cells = [
            f"{sum(each.met for each in own)} of {len(own)}",
            spread([each.of_best for each in own], 3),
            f"{fmean(each.restarts for each in own):.1f} (at most {max(e.restarts for e in own)})",
            spread([each.over_start for each in own]),
            spread([each.over_plain for each in own]),
            spread([each.over_best_uniform for each in own]),
        ]
        print(f"| {phase} | {' | '.join(cells)} |")
    live = [each.live_of_best for each in results if each.live_of_best]
    print(f"\nFailed requests: {sum(each.failed for each in results)}")
    print(f"Restarts in {len(live)} steady hours: {sum(e.later_restarts or 0 for e in results)}")
    print(f"Those hours under the real router, of the best pool routed ideally: {spread(live, 3)}")
    print(f"Hours until the last decision: {spread([each.hours for each in results], 1)}")
    print(f"Simulated, in {time.process_time() / 60:.1f} minutes of CPU.")


def main() -> int:
    targets = [target for target in published.targets() if len(published.methods(target)) > 1]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=targets, default=targets)
    parser.add_argument("--users", nargs="+", type=int, choices=NEXT_LOAD, default=list(NEXT_LOAD))
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=list(STARTS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-changes", action="store_true", help="keep the load and the mix")
    parser.add_argument("--uncompressed", action="store_true", help="simulate every request")
    parser.add_argument("--json", type=Path, help="write every case here")
    options = parser.parse_args()
    gc.set_threshold(50_000)  # a run makes millions of short-lived objects
    results: list[Result] = []
    for target, users in product(options.targets, options.users):
        how = options.starts, options.seed, not options.uncompressed, not options.no_changes
        for each in cell(Conditions(target, users), *how):
            results.append(each)
            print(
                f"{'met' if each.met else 'MISSED'}: {target} at {each.users}, {each.phase}: "
                f"{each.of_best:.3f} in {each.restarts} restarts, {' '.join(each.pool)}",
                flush=True,
            )
        if options.json:
            options.json.write_text(json.dumps(list(map(asdict, results))), encoding="utf-8")
    summarise(results)
    return 0 if all(each.met for each in results) else 1


if __name__ == "__main__":
    sys.exit(main())
