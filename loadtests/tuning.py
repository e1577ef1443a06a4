"""The tuner on the simulator, against the best pool that simulation finds. All is simulated.

    python -m loadtests.tuning [--traces FILE...] [--targets MODEL...] [--users 8] [--seeds 1]

A case is one target, load and seed. The tuner runs until it settles, and then for a steady half
hour. Each seed starts from another pool. After one of them the load changes for good, and at one
load the mix does too. Exits with 1 if a target is missed.
"""

import argparse
import gc
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

from engines import published
from engines.simulator import pools
from engines.simulator.reports import combine
from loadtests.tuning_best import ENGINES, TuningCase, best_pools, throughput
from loadtests.tuning_runs import Pool, TunedPool, candidates
from policies.planning.lengths import live_choices
from policies.settings import Setting

LEAST_SHARE = 0.97  # of the best pool, in each case
LEAST_OF_UNIFORM = 0.99  # of the best uniform pool, in the mean of each kind of steady case
PROMISE_TOLERANCE = 0.25
STEADY = 1800.0  # seconds
# Seconds that the tuner is given to notice a change. The router's mix is a mean over about 1,000
# requests, and a compressed hour has only 3,600.
NOTICE_LOAD, NOTICE_MIX = 1500.0, 3600.0

DENSE = ("Qwen/Qwen3-8B", "google/gemma-4-31B-it")
EXPERTS = ("google/gemma-4-26B-A4B-it", "Qwen/Qwen3.6-35B-A3B")
NEXT_LOAD = {8: 512, 128: 8, 512: 128}
TRACE_USERS = 64  # as many of Mooncake's requests as three engines' KV caches hold with ease
MIDDLING = 128  # users, of the cases that are run at one load only
MOSTLY_CHAT = (0.05, 0.05, 0.85, 0.05)

STARTS: list[Callable[[str], list[Setting]]] = [
    lambda target: [Setting()] * ENGINES,
    lambda target: [min(candidates(target)[:-1], key=lambda each: each.length)] * ENGINES,
    lambda target: _one_a_method(target),
]


@dataclass(frozen=True, slots=True)
class TuningResult:
    """The ratios compare pools under ideal routing, on the same requests."""

    phase: str
    case: str
    of_best: float
    over_start: float
    over_plain: float
    over_best_uniform: float
    restarts: int
    hours: float  # until its last decision
    failed: int  # requests
    later_restarts: int | None  # in the steady time
    routed: float | None  # that time's throughput under the real router, over the ideal one's
    # For each trial of a drafter that had run before: promised, measured and simulated gain.
    gains: list[tuple[float, float | None, float]]

    @property
    def met(self) -> bool:
        return self.of_best >= LEAST_SHARE and not self.failed


def _one_a_method(target: str) -> list[Setting]:
    """Each method at its best published length, and plain engines for the rest."""
    methods = min(len(published.methods(target)), ENGINES)
    return pools.drafters(target, methods) + [Setting()] * (ENGINES - methods)


def follow(run: TunedPool, phase: str, case: TuningCase, notice: float = 0.0) -> TuningResult:
    start, rate = run.pool, partial(throughput, case)
    run.simulation.set_users(case.users)
    run.simulation.traffic.mix = case.shares
    tuning = run.settle(notice)
    pool = run.pool
    steady = None if notice else run.run(STEADY)
    found, uniform = best_pools(case, run.candidates)
    best = max(found, pool, key=rate)
    return TuningResult(
        phase,
        f"{case.target}, {case.users} users: {_name(pool)}; the best is {_name(best)}",
        rate(pool) / rate(best),
        rate(pool) / rate(start),
        rate(pool) / rate([Setting()] * ENGINES),
        rate(pool) / rate(uniform),
        tuning.restarts,
        tuning.seconds / 3600,
        combine(tuning.reports + (steady.reports if steady else [])).failed,
        steady.restarts if steady else None,
        # A trace's requests change as it goes on, so its throughputs can't be compared.
        combine(steady.reports).tokens_per_second / rate(pool)
        if steady and not case.trace
        else None,
        [
            (each.promised, each.measured, rate(each.after) / rate(each.before))
            for each in tuning.trials + (steady.trials if steady else [])
            if each.promised
        ],
    )


def _name(pool: Pool) -> str:
    return " ".join(sorted(setting.label for setting in pool))


def _cases(case: TuningCase, seeds: Sequence[int], changes: bool) -> Iterator[TuningResult]:
    kind = "dense" if case.target in DENSE else "other"
    kind = "mixture of experts" if case.target in EXPERTS else kind
    phase = case.trace.stem if case.trace else f"steady, {kind}"
    for seed in seeds:
        if case.live:
            allowed = live_choices(candidates(case.target))
            start = (allowed[seed % len(allowed)],) * ENGINES
            yield follow(TunedPool(case.simulate(start, seed), allowed), "live", case)
            continue
        start = tuple(STARTS[seed % len(STARTS)](case.target))
        run = TunedPool(case.simulate(start, seed))
        yield follow(run, phase, case)
        if changes and seed % 3 == list(NEXT_LOAD).index(case.users):
            moved = replace(case, users=NEXT_LOAD[case.users])
            yield follow(run, "the load changes", moved, NOTICE_LOAD)
            if moved.users == MIDDLING:
                yield follow(run, "the mix changes", replace(moved, mix=MOSTLY_CHAT), NOTICE_MIX)


def _job(seeds: list[int], changes: bool, group: list[TuningCase]) -> list[TuningResult]:
    """One target's loads share a process, since a change of load needs the others' best pools."""
    gc.set_threshold(50_000)  # a run makes millions of short-lived objects
    results, changes = [], changes and len(group) > 1
    for each in (result for case in group for result in _cases(case, seeds, changes)):
        verdict = f"{'met' if each.met else 'MISSED'}: {each.of_best:.3f}"
        print(f"{verdict} in {each.restarts} restarts, {each.phase}, {each.case}", flush=True)
        results.append(each)
    return results


def _spread(values: list[float], digits: int = 2) -> str:
    if not values:
        return "none"
    return f"{fmean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def summarise(results: list[TuningResult]) -> bool:
    """Print the figures, and return whether every target is met."""
    print(
        "\n| cases | met | of the best pool | of the best uniform pool | restarts "
        "| over the start | over no speculation |\n|---|---|---|---|---|---|---|"
    )
    for phase in sorted({each.phase for each in results}):
        own = [each for each in results if each.phase == phase]
        cells = [
            f"{sum(each.met for each in own)} of {len(own)}",
            _spread([each.of_best for each in own], 3),
            _spread([each.over_best_uniform for each in own], 3),
            f"{fmean(each.restarts for each in own):.1f} (at most {max(e.restarts for e in own)})",
            _spread([each.over_start for each in own]),
            _spread([each.over_plain for each in own]),
        ]
        print(f"| {phase} | {' | '.join(cells)} |")
    steady = [each for each in results if each.later_restarts is not None]
    print(f"\nFailed requests: {sum(each.failed for each in results)}")
    print(f"Restarts in {len(steady)} steady spells: {sum(e.later_restarts or 0 for e in steady)}")
    print(f"The real router, over the ideal: {_spread([e.routed for e in steady if e.routed], 3)}")
    print(f"Hours until the last decision: {_spread([each.hours for each in results], 1)}")
    kept = all(
        fmean(each.over_best_uniform for each in steady if each.phase == phase) >= LEAST_OF_UNIFORM
        for phase in {each.phase for each in steady}
    )
    return _promises_hold(results) and kept and all(each.met for each in results)


def _promises_hold(results: list[TuningResult]) -> bool:
    gains = [gain for each in results for gain in each.gains]
    if not gains:
        return True
    promised, measured, simulated = (
        median(gain - 1 for gain in column if gain) for column in zip(*gains, strict=True)
    )
    error = median(abs(promise - result) for promise, _, result in gains)
    print(
        f"Median gain of {len(gains)} trials: {promised:.2%} promised, {measured:.2%} measured by "
        f"the tuner, {simulated:.2%} simulated apart. Median error of a promise: {error:.2%}"
    )
    return bool(abs(promised - simulated) <= PROMISE_TOLERANCE * abs(simulated))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=published.targets())
    parser.add_argument("--users", nargs="*", type=int, choices=NEXT_LOAD, default=list(NEXT_LOAD))
    parser.add_argument("--traces", nargs="+", type=Path, default=[], metavar="FILE")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--no-changes", action="store_true", help="keep the load and the mix")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--json", type=Path, help="write every case here")
    options = parser.parse_args()
    targets = options.targets or (DENSE[0], EXPERTS[0])
    groups = [[TuningCase(target, users) for users in options.users] for target in targets]
    groups += [
        [TuningCase(target, TRACE_USERS, trace)] for trace in options.traces for target in targets
    ]
    if not options.targets:
        groups.append([TuningCase(EXPERTS[0], MIDDLING, live=True)])
        groups += [[TuningCase(target, MIDDLING)] for target in (EXPERTS[1], DENSE[1])]
    results: list[TuningResult] = []
    with ProcessPoolExecutor(options.processes) as processes:
        jobs = [processes.submit(_job, options.seeds, not options.no_changes, g) for g in groups]
        for job in as_completed(jobs):
            results += job.result()
            if options.json:
                options.json.write_text(json.dumps(list(map(asdict, results))), encoding="utf-8")
    return 0 if summarise(results) else 1


if __name__ == "__main__":
    sys.exit(main())
