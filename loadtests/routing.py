"""Routing policies compared on the simulator, in virtual time. Every figure is simulated.

    python -m loadtests.routing [PROMPTS.jsonl...] [--trace FILE]... [--only mixed] [--seeds 1]

A case is one scenario, target and load, averaged over the seeds. Exits with 1 if one misses a goal.
"""

import argparse
import sys
from statistics import fmean

from engines.simulator.baselines import IDEALS
from loadtests.routing_cases import DENSE, EXPERTS, Case, measure, parse_options

GOALS = {"least_load": 0.99, "ideal": 0.97}  # the least speed of `adaptive` over each

Figures = dict[str, float]


def compare(case: Case) -> Figures:
    """Each policy's speed, and `adaptive`'s latencies over `least_load`'s."""
    runs = {policy: case.run(policy) for policy in ("adaptive", "least_load", *IDEALS)}
    if case.scenario == "live_uniform":
        runs["by_workload"] = case.run("by_workload")
    ours, theirs = runs["adaptive"], runs["least_load"]
    return {policy: case.speed(stats) for policy, stats in runs.items()} | {
        "ttft": ours.time_to_first_token(99) / theirs.time_to_first_token(99),
        "tpot": ours.time_per_token(99) / theirs.time_per_token(99),
    }


def ratios(seeds: list[Figures]) -> Figures:
    """`ideal` is whichever of its variants did best over the seeds."""
    mean = {name: fmean(seed[name] for seed in seeds) for name in seeds[0]}
    rivals = {"least_load": mean["least_load"], "ideal": max(mean[name] for name in IDEALS)}
    if "by_workload" in mean:
        mean["by_workload"] /= mean["least_load"]
    return mean | {name: mean["adaptive"] / speed for name, speed in rivals.items()}


def main() -> int:
    options = parse_options(argparse.ArgumentParser(description=__doc__), (DENSE[0], EXPERTS[0]))
    found = {case: ratios(seeds) for case, seeds in measure(compare, options).items()}
    print("| scenario | cases | over `least_load` | over `ideal` | p99 TTFT | p99 TPOT |")
    print("|---|--:|---|---|--:|--:|")
    for group in dict.fromkeys(case.group for case in found):
        rows = [figures for case, figures in found.items() if case.group == group]
        columns = [[row[name] for row in rows] for name in GOALS]
        cells = [f"{fmean(each):.3f} ({min(each):.3f} to {max(each):.3f})" for each in columns]
        cells += [f"{fmean(row[name] for row in rows):.2f}" for name in ("ttft", "tpot")]
        print(f"| {group} | {len(rows)} | {' | '.join(cells)} |")
    for case, figures in found.items():
        if grouped := figures.get("by_workload"):
            print(
                f"\n{case.name}: an engine for each workload gives {grouped:.3f} of `least_load`."
            )
    missed = [
        f"{case.name}: {figures[rival]:.3f} of {rival}"
        for case, figures in found.items()
        for rival, least in GOALS.items()
        if figures[rival] < least
    ]
    print(
        "\nSimulated. Missed:" if missed else "\nSimulated. Every goal is met.", *missed, sep="\n"
    )
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
