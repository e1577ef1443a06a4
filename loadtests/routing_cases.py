"""The cases of the routing benchmarks. A scenario runs one policy on one case."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from engines import published
from engines.plugin.graphs import SCHEDULE_KEY
from engines.simulator import pools
from engines.simulator.assumptions import DEFAULT
from engines.simulator.reports import RunStats, combine
from engines.simulator.simulation import Simulation
from engines.simulator.traces import Trace
from engines.simulator.traffic import Conversations, LabelledPrompt, Traffic, typical_prompts
from gateway.cli.jsonl import read_rows
from gateway.cli.simulate.prompts import classify_rows
from gateway.cli.simulate.traces import read_trace
from gateway.errors import UsageError
from policies.requests import CHAT, CODE, MATH, TOOL_USE, WORKLOADS, Label, Source, Traits
from policies.settings import Setting

DENSE = ("Qwen/Qwen3-8B", "google/gemma-4-31B-it")
EXPERTS = ("google/gemma-4-26B-A4B-it", "Qwen/Qwen3.5-122B-A10B")
ENGINES = 4
SETTLE = 800  # requests before a steady figure is measured
MEASURE = 1500  # requests that it rests on
REPLAYED = 2500  # requests from the start of a trace

T = TypeVar("T")
Pool = Callable[[str, int], list[Setting]]  # from a target and a number of engines


@dataclass(frozen=True)
class Case:
    """Every policy that runs a case gets the same requests."""

    scenario: str
    target: str
    load: int  # users, or for a trace the percentage of what the pool can serve
    seed: int = 0
    prompts: tuple[Path, ...] = ()  # built-in sizes if there are none
    trace: Path | None = None
    stretch: int = 1  # times as long, for a start or a fault

    @property
    def name(self) -> str:
        return f"{self.group}, {self.target.partition('/')[2]}, {self.load}"

    @property
    def group(self) -> str:
        return f"trace {self.trace.stem}" if self.trace else self.scenario

    def run(self, policy: str) -> RunStats:
        scenario = SCENARIOS[self.scenario]
        return scenario.drive(self.start(policy), self)

    def speed(self, stats: RunStats) -> float:
        """Where arrivals are given so is the throughput, and what differs is the time in flight."""
        return stats.tokens_per_request_second if self.trace else stats.tokens_per_second

    def start(self, policy: str) -> Simulation:
        scenario, mix = SCENARIOS[self.scenario], dict.fromkeys(WORKLOADS, 1.0)
        shape = scenario.conversations
        prompts = labelled(self.prompts) or typical_prompts()
        if scenario.copying:
            edit = Label(CODE, Traits.COPIES)
            edits = [
                LabelledPrompt(edit, edit, p.tokens) for p in prompts if p.truth.workload == CODE
            ]
            prompts = prompts + edits
        traffic = Traffic(prompts, mix, conversations=shape, seed=self.seed)
        options = {"policy": policy, "learning": policy == "adaptive", **scenario.options}
        pool = scenario.pool(self.target, ENGINES)
        return Simulation(self.target, pool, traffic, seed=self.seed, **options)


@cache
def labelled(paths: tuple[Path, ...]) -> list[LabelledPrompt]:
    return classify_rows(row for path in paths for row in read_rows(path))


def steady(run: Simulation, case: Case) -> RunStats:
    run.set_users(case.load)
    run.run(SETTLE + case.load)
    return run.run(MEASURE)


def cold_start(run: Simulation, case: Case, requests: int = SETTLE) -> RunStats:
    run.set_users(case.load)
    return run.run(requests * case.stretch)


def fault(figure: str, value: float, run: Simulation, case: Case) -> RunStats:
    """The best drafter fails and later recovers. Both changes fall within what is measured."""
    cold_start(run, case)
    stats = []
    for each in (value, 1.0):
        setattr(run.slots["engine-1"].model, figure, each)
        stats.append(run.run(SETTLE * case.stretch))
    return combine(stats)


def drift(run: Simulation, case: Case) -> RunStats:
    """By stages one drafter loses 30% of its acceptance, another slows by 30%, and chat grows."""
    cold_start(run, case)
    stats = []
    for stage in range(1, 11):
        run.slots["engine-1"].model.health = 1 - 0.03 * stage
        run.slots["engine-2"].model.slowdown = 1 + 0.03 * stage
        run.traffic.mix = {MATH: 1, CODE: 1, CHAT: 1 + 0.6 * stage, TOOL_USE: 1}
        stats.append(run.run(MEASURE // 10))
    return combine(stats)


def other_hardware(run: Simulation, case: Case) -> RunStats:
    run.slots["engine-0"].model.slowdown = 2.0
    run.slots["engine-1"].model.slowdown = 1.25
    return steady(run, case)


def day(run: Simulation, case: Case) -> RunStats:
    return combine(run.run_day(hour=15))


def replay(run: Simulation, case: Case) -> RunStats:
    assert case.trace
    return run.replay(_trace(case.trace), case.load / 100 * _saturating(case.trace, case.target))


@cache
def _trace(path: Path) -> Trace:
    return read_trace(path, REPLAYED)


@cache
def _saturating(path: Path, target: str) -> float:
    """The scale of a trace's rate that `least_load` serves when all requests come at once."""
    trace = _trace(path)
    return trace.seconds / Case("trace", target, 0).start("least_load").replay(trace, 1e3).seconds


def _scheduled(pool: Pool, target: str, engines: int) -> list[Setting]:
    """The best drafter stops drafting at more than 16 sequences."""
    best = pools.ranked_settings(target)[0]
    options = json.dumps({SCHEDULE_KEY: [[1, 16, best.length], [17, 512, 0]]})
    return [
        replace(each, options=options) if each == best else each for each in pool(target, engines)
    ]


def _with_ngram(target: str, engines: int) -> list[Setting]:
    return [Setting("ngram", 5), *pools.mixed(target, engines)[1:]]


def _live(pool: Pool, target: str, engines: int) -> list[Setting]:
    return [replace(each, live=each.speculates) for each in pool(target, engines)]


@dataclass(frozen=True)
class Scenario:
    pool: Pool = pools.mixed
    drive: Callable[[Simulation, Case], RunStats] = steady
    loads: tuple[int, ...] = (32, 256)
    conversations: Conversations | None = None
    copying: bool = False  # half of the code requests ask for an edited copy
    options: dict[str, Any] = field(default_factory=dict)  # of the `Simulation`


_STRETCH = "make each start and each fault last N times as long"
_BARE = {"source": Source.TIMINGS, "declared": False}
_NOISY = {"assumptions": replace(DEFAULT, timing_noise=0.3)}  # as engines that share a CPU
SCENARIOS = {
    "mixed": Scenario(loads=(8, 32, 128, 512)),
    "drafters": Scenario(pools.drafters),
    "ngram": Scenario(_with_ngram, copying=True),
    "uniform": Scenario(pools.uniform),
    "other_hardware": Scenario(pools.uniform, other_hardware),
    "conversations": Scenario(pools.uniform, conversations=Conversations(pause=2.0)),
    "schedule": Scenario(partial(_scheduled, pools.mixed), loads=(64, 128, 512)),
    "schedule_uniform": Scenario(partial(_scheduled, pools.uniform), loads=(64, 256)),
    "full": Scenario(loads=(110,), options={"assumptions": replace(DEFAULT, batch_limit=24)}),
    "cold_start": Scenario(drive=cold_start),
    "noisy_start": Scenario(
        drive=partial(cold_start, requests=300), loads=(1, 2, 4), options=_NOISY
    ),
    "collapse": Scenario(drive=partial(fault, "health", 0.1)),
    "slowdown": Scenario(drive=partial(fault, "slowdown", 2.0)),
    "drift": Scenario(drive=drift),
    "bare": Scenario(options=_BARE),
    "bare_collapse": Scenario(drive=partial(fault, "health", 0.1), options=_BARE),
    "live": Scenario(partial(_live, pools.mixed), loads=(200,)),
    "live_uniform": Scenario(partial(_live, pools.uniform), loads=(200,)),
    "day": Scenario(drive=day, loads=(0,)),
    "trace": Scenario(drive=replay, loads=(30, 60)),
}


def parse_options(parser: argparse.ArgumentParser, targets: Iterable[str]) -> argparse.Namespace:
    """Add the options that choose cases, and read the command line."""
    known = [target for target in published.targets() if len(published.methods(target)) > 1]
    add = parser.add_argument
    add("prompts", type=Path, nargs="*", help="labelled requests, as JSON Lines")
    add("--trace", type=Path, action="append", default=[], help="repeat for each")
    add("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    add("--targets", nargs="+", choices=known, default=list(targets))
    add("--users", nargs="+", type=int, help="in place of each steady scenario's own loads")
    add("--seeds", type=int, choices=range(1, 101), default=1, metavar="N")
    add("--stretch", type=int, choices=range(1, 101), default=1, metavar="N", help=_STRETCH)
    add("--jobs", type=int, help="processes; by default one for each core")
    add("--json", type=Path, help="write every case here")
    options = parser.parse_args()
    try:
        found = {prompt.truth.workload for prompt in labelled(tuple(options.prompts))}
        for path in options.trace:
            _trace(path)
    except UsageError as error:
        parser.error(str(error))
    if options.prompts and (missing := set(WORKLOADS) - found):
        parser.error(f"there are no prompts of {', '.join(sorted(missing))}")
    return options


def chosen(options: argparse.Namespace) -> Iterator[Case]:
    for name, target in product(options.only, options.targets):
        loads, traces = SCENARIOS[name].loads, options.trace if name == "trace" else [None]
        if name not in ("trace", "day"):
            loads = options.users or loads
        for trace, load, seed in product(traces, loads, range(options.seeds)):
            yield Case(name, target, load, seed, tuple(options.prompts), trace, options.stretch)


def measure(work: Callable[[Case], T], options: argparse.Namespace) -> dict[Case, list[T]]:
    """Run `work` on every chosen case. The results of a case's seeds are listed under seed 0."""
    cases, results = list(chosen(options)), dict[Case, list[T]]()
    with ProcessPoolExecutor(options.jobs) as processes:
        for case, result in zip(cases, processes.map(work, cases), strict=True):
            results.setdefault(replace(case, seed=0), []).append(result)
            print(case.name, case.seed, json.dumps(result), file=sys.stderr, flush=True)
    if options.json:
        by_name = {case.name: seeds for case, seeds in results.items()}
        options.json.write_text(json.dumps(by_name, indent=1), encoding="utf-8")
    return results
