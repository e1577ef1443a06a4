"""The live draft length against set lengths, on one simulated engine. Every figure is simulated.

    python -m loadtests.live_length [--only steady jumps] [--targets 31B] [--traces FILE...]

Each figure is the live engine's speed over another's. Exits with 1 if a target is missed.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import call
from pathlib import Path
from statistics import fmean

from engines import published
from engines.simulator.profiles import methods
from engines.simulator.shapes import BLOCK_METHODS
from gateway.cli.simulate.traces import read_trace
from gateway.errors import UsageError
from loadtests import live_length_cases as cases

EXPERIMENTS = ("steady", "jumps", "day", "traces")
LOADS = (1, 2, 4, 8, 16, 32, 64, 128, 256)

_GOALS = {
    ("steady", "best fixed"): 0.98,
    ("jumps", "best fixed"): 0.97,
    ("day", "best fixed"): 1.0,
    ("day", "best schedule"): 1.0,
    ("traces", "best fixed"): 1.0,
    ("traces", "best schedule"): 1.0,
}

Task = tuple[str, str, str, Callable[[], cases.Ratios]]  # experiment, row, column, and what to run
Table = dict[str, dict[str, list[float]]]  # by row and column, a ratio for each seed


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS)
    add("--targets", nargs="+", default=[""], help="parts of their names")
    add("--methods", nargs="+", help="by default, all that were published")
    add("--loads", nargs="+", type=int, choices=range(1, 257), default=LOADS, metavar="N")
    add("--jumps", nargs="+", choices=cases.JUMPS, default=cases.JUMPS)
    add("--traces", nargs="+", type=Path, default=[], metavar="FILE")
    add("--requests", type=int, default=500, help="from the start of each trace")
    add("--longest", type=int, choices=range(1, 33), metavar="N", help="else as published")
    add("--tuner", action="store_true", help="also against the restarting tuner, which is slow")
    add("--hints", action="store_true", help="behind the router, which sends expected acceptance")
    add("--size", type=float, default=1.0, help="scales the steady runs and the day's hours")
    add("--seeds", type=int, choices=range(1, 101), default=1, metavar="N")
    add("--jobs", type=int, default=1, help="processes")
    add("--brief", action="store_true", help="print only the summary")
    add("--json", type=Path, help="write every figure here")
    return parser.parse_args(argv)


def tasks(options: argparse.Namespace) -> Iterator[Task]:
    longer = 8 * options.requests  # twice the time, on four engines
    traces = {
        path.stem: [
            read_trace(path, most) for most in (options.requests, longer)[: 1 + options.tuner]
        ]
        for path in options.traces
    }
    for target in published.targets():
        if not any(part.lower() in target.lower() for part in options.targets):
            continue
        for method in (each for each in methods(target) if each in (options.methods or [each])):
            longest = options.longest or cases.published_lengths(target, method)[-1]
            row = f"{target.partition('/')[2]} {method}"
            for seed in range(options.seeds):
                case = cases.LiveCase(target, method, longest, seed, options.size, options.hints)
                for load in options.loads:
                    yield "steady", row, str(load), partial(cases.steady, case, load)
                for name in options.jumps:
                    yield "jumps", row, name, partial(cases.jump, case, name)
                yield "day", row, "day", partial(cases.whole_day, case, options.tuner)
                for name, stretches in traces.items():
                    yield "traces", row, name, partial(cases.replay, case, *stretches)


def measure(options: argparse.Namespace) -> dict[tuple[str, str], Table]:
    """A table for each experiment and engine compared with."""
    chosen = [task for task in tasks(options) if task[0] in options.only]
    tables: dict[tuple[str, str], Table] = {}
    with ProcessPoolExecutor(options.jobs) as pool:
        results = (pool.map if options.jobs > 1 else map)(call, [task[3] for task in chosen])
        for (experiment, row, column, _), ratios in zip(chosen, results, strict=True):
            for other, ratio in ratios.items():
                table = tables.setdefault((experiment, other), {})
                table.setdefault(row, {}).setdefault(column, []).append(ratio)
    return tables


def show(title: str, table: Table) -> None:
    headings = list(next(iter(table.values())))
    print(f"| {title} | {' | '.join(headings)} |\n|{'---|' * (len(headings) + 1)}")
    for row, cells in table.items():
        print(f"| {row} | {' | '.join(f'{fmean(seeds):.3f}' for seeds in cells.values())} |")
    print()


def main(argv: list[str]) -> int:
    options = parse(argv)
    if not (tables := measure(options)):
        raise UsageError("these options select nothing to run")
    if options.json:
        named = {" / ".join(key): table for key, table in tables.items()}
        options.json.write_text(json.dumps(named, indent=1), encoding="utf-8")
    summary, missed = [], 0
    for (experiment, other), table in tables.items():
        if not options.brief:
            show(f"{experiment}: live / {other}", table)
        for kind, is_block in (("eagle3, mtp", False), ("dflash, dspark", True)):
            rows = [
                cells for row, cells in table.items() if row.endswith(BLOCK_METHODS) == is_block
            ]
            if not (values := [fmean(seeds) for cells in rows for seeds in cells.values()]):
                continue
            verdict = ""
            if goal := _GOALS.get((experiment, other)):
                met = sum(value >= goal for value in values)
                verdict = f"≥ {goal:.2f} in {met} of {len(values)}"
                missed += len(values) - met
            figures = " | ".join(f"{figure(values):.3f}" for figure in (fmean, min, max))
            summary.append(f"| {experiment} | {kind} | {other} | {figures} | {verdict} |")
    print("| simulated | drafters | live over | mean | lowest | highest | target |")
    print("|---" * 7 + "|")
    print(*summary, sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except UsageError as error:
        sys.exit(f"error: {error}")
