"""What each part of the router gains: `adaptive` is run with one part removed at a time.

    python -m loadtests.routing_ablation [PROMPTS.jsonl...] [--trace FILE]... [--without NAME...]

Every figure is simulated. A single case is only good to about 0.5%, so a gain is the mean over a
scenario's targets, loads and seeds. Exits with 1 if a part gains under 0.5% wherever it is tried.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from math import inf, log2
from statistics import NormalDist, fmean
from typing import Any
from unittest.mock import patch

from loadtests.routing_cases import DENSE, EXPERTS, Case, measure, parse_options
from policies.estimation import fitting
from policies.estimation.acceptance import Mean, Means
from policies.estimation.anomalies import CollapseWatch, Creep, Surprises
from policies.estimation.engines import Engine
from policies.estimation.load import Load
from policies.estimation.step_times import Point, StepTimes
from policies.routing import exploration, prices

WORTH = 0.005  # the least gain, in its best scenario, for which a part is kept
WHOLE = "whole"


class Buckets(StepTimes):
    """The plain baseline: a moving average of the step time for each doubling of the batch.

    The slope is that between the present bucket and its nearest neighbour, prefill time comes from
    TTFTs, and context and stalls are simply part of each average.
    """

    def __init__(self, *figures: Any) -> None:
        super().__init__(*figures)
        self.buckets: dict[int, tuple[Mean, Mean]] = {}

    def add(self, seconds: float, point: Point, error: float, weight: float = 1.0) -> bool:
        batch, step = self.buckets.setdefault(round(log2(point[0])), (Mean(), Mean()))
        batch.add(point[0], weight, 50)
        step.add(seconds, weight, 50)
        return super().add(seconds, point, error, weight)

    def scale(self, factor: float) -> None:
        for _, step in self.buckets.values():
            step.value *= factor
        super().scale(factor)

    def fit(self) -> None:
        self.prefill_time_per_token = self.lone_prefill.value or self.usual * 3e-3
        near = sorted(self.buckets.values(), key=lambda each: abs(log2(each[0].value / self.batch)))
        points = [(batch.value, step.value) for batch, step in near[:2]]
        batch, step = points[0] if points else (self.batch, self.usual)
        slope = step / (batch + 100)
        if len(points) > 1:
            slope = (points[1][1] - step) / (points[1][0] - batch)
        self.slope = min(max(slope, step / 1000), 0.9 * step / batch)
        self.fixed = step - self.slope * batch

    def predict(self, batch: float, context: float, prefilled: float) -> float:
        return self.fixed + self.slope * batch


def _returning(value: object) -> Callable[..., Any]:
    return lambda *arguments: value


def _blind(owner: type, *names: str) -> dict[str, Callable[..., object]]:
    """Methods that take a workload and traits, made to overlook the traits."""

    def without_traits(method: Callable[..., object]) -> Callable[..., object]:
        return lambda self, workload, _, *rest: method(self, workload, 0, *rest)

    return {name: without_traits(getattr(owner, name)) for name in names}


def _set(owner: object, **values: Any) -> Callable[[], AbstractContextManager[Any]]:
    return lambda: patch.multiple(owner, **values)


REMOVALS = {
    "line": _set(fitting, StepTimes=Buckets),
    "shifts": _set(Surprises, shift=_returning(0.0)),
    "creep": _set(Creep, shift=_returning(0.0)),
    "grouping": _set(prices, _MISFIT_PENALTY=0.0),
    "collapse": _set(CollapseWatch, judge=_returning(None)),
    "nominal": _set(Engine, is_nominal=property(lambda engine: engine.watch.collapsed)),
    "twins": _set(Engine, find_twin=_returning(None)),
    "traits": _set(Means, **_blind(Means, "expect", "add")),
    "backlog": _set(
        Load, prefilling_until=property(_returning(0.0), _returning(None)), create=True
    ),
    "knock_on": _set(prices, MOST_KNOCK_ON=1.0),
    "edges": _set(prices, _EDGE_PENALTY=0.0),
    "waiting": _set(prices, _WAITING_PENALTY=0.0),
    "sampling": _set(exploration, NormalDist=partial(NormalDist, 0, 1e-9)),
    "probes": _set(exploration, _is_due=_returning(False), _IDLE_WHILE_BETTER=inf),
}


# The scenarios that each part is meant for. One gain is enough to keep it.
MEANT_FOR = {
    "line": "drafters uniform conversations schedule slowdown drift bare trace",
    "shifts": "slowdown bare_collapse trace",
    "creep": "slowdown bare_collapse",
    "grouping": "live_uniform",
    "collapse": "collapse",
    "nominal": "schedule live",
    "twins": "uniform schedule_uniform",
    "traits": "ngram",
    "backlog": "trace",
    "knock_on": "conversations",
    "edges": "schedule schedule_uniform",
    "waiting": "full",
    "sampling": "noisy_start",
    "probes": "collapse slowdown",
}


def speeds(names: list[str], everywhere: bool, case: Case) -> dict[str, float]:
    found = {}
    for name in names:
        if everywhere or case.scenario in MEANT_FOR[name].split():
            with REMOVALS[name]():
                found[name] = case.speed(case.run("adaptive"))
    return found and found | {WHOLE: case.speed(case.run("adaptive"))}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without", nargs="+", choices=REMOVALS, default=list(REMOVALS))
    parser.add_argument("--everywhere", action="store_true", help="try each part in all scenarios")
    options = parse_options(parser, (DENSE[0], EXPERTS[0]))
    results = measure(partial(speeds, options.without, options.everywhere), options)
    by_group: dict[str, list[dict[str, float]]] = {}
    for case, seeds in results.items():
        by_group.setdefault(case.group, []).extend(seeds)
    print("| part | gain, by scenario |\n|---|---|")
    idle = []
    for name in options.without:
        gains = {
            group: fmean(run[WHOLE] / run[name] for run in runs) - 1
            for group, runs in by_group.items()
            if name in runs[0]
        }
        print(f"| {name} | {', '.join(f'{group} {gain:+.1%}' for group, gain in gains.items())} |")
        if gains and max(gains.values()) < WORTH:
            idle.append(name)
    print(f"\nSimulated. Parts that gain too little: {', '.join(idle) or 'none'}.")
    return bool(idle)


if __name__ == "__main__":
    sys.exit(main())
