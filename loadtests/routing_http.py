"""Tokens a second over HTTP, on emulated engines: draftgate beside vllm-router and smg.

    python -m loadtests.routing_http

In a round all the gateways run side by side, so that they meet the same noise. Each starts with no
estimates, and has engines and users of its own. `in engines` is the share of the users' requests
that were inside an engine: near 100%, neither a gateway nor this machine's CPU held them up. Exits
with 1 if it was lower; a larger --time-scale cures that.
"""

import argparse
import asyncio
import contextlib
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import uvloop

from engines.emulator.options import Options
from engines.emulator.server import Emulator, emulate
from engines.simulator.pools import mixed
from gateway.cli.demo.traffic import TrafficCounts, send_traffic
from gateway.cli.demo.users import Habits
from gateway.tasks import background
from loadtests.peers import Proxy, proxy
from policies.requests import MATH

_ENGINES = 4
_SAMPLE_INTERVAL = 0.1  # seconds
_STAGGER = 0.7  # seconds between starts, which take most of a core
_LEAST_IN_ENGINES = 0.97
_ALWAYS_BALANCE = ("--balance-abs-threshold", "0", "--balance-rel-threshold", "1.0")
_POLL_OFTEN = ("--load-monitor-interval", "1")  # seconds; by default, 10


@dataclass(frozen=True, slots=True)
class Contender:
    gateway: str
    policy: str
    flags: tuple[str, ...] = ()


BASELINE = "draftgate least_load"
CONTENDERS = {
    "draftgate adaptive": Contender("draftgate", "adaptive"),
    BASELINE: Contender("draftgate", "least_load"),
    "vllm-router cache_aware": Contender("vllm-router", "cache_aware"),
    "vllm-router cache_aware, balancing": Contender("vllm-router", "cache_aware", _ALWAYS_BALANCE),
    "vllm-router power_of_two": Contender("vllm-router", "power_of_two"),
    "vllm-router sticky_least_loaded": Contender("vllm-router", "sticky_least_loaded"),
    "smg cache_aware": Contender("smg", "cache_aware", _POLL_OFTEN),
    "smg cache_aware, balancing": Contender("smg", "cache_aware", _ALWAYS_BALANCE + _POLL_OFTEN),
    "smg least_load": Contender("smg", "least_load", _POLL_OFTEN),
    "smg power_of_two": Contender(
        "smg", "power_of_two", ("--power-of-two-load-metric", "least_requests")
    ),
}


@dataclass(frozen=True, slots=True)
class HttpRound:
    speed: float  # tokens a simulated second
    in_engines: float
    gateway_cpu: float  # cores
    own_cpu: float  # cores, of the users and the engines
    failures: int


async def run_once(contender: Contender, flags: argparse.Namespace, seed: int) -> HttpRound:
    async with contextlib.AsyncExitStack() as stack:
        engines = [
            await stack.enter_async_context(emulate(Options(flags.target, each, flags.time_scale)))
            for each in mixed(flags.target, _ENGINES)
        ]
        urls = [engine.url for engine in engines]
        starting = proxy(contender.gateway, urls, flags.target, contender.policy, contender.flags)
        # In a thread, because the engines must answer while it starts and stops.
        gateway = await asyncio.to_thread(starting.__enter__)
        stack.push_async_callback(asyncio.to_thread, starting.__exit__, None, None, None)
        habits, tally = (
            Habits(flags.target, streamed=flags.streamed, simulated=True),
            TrafficCounts(),
        )
        async with background(partial(send_traffic, gateway.url, habits, flags.users, tally, seed)):
            await asyncio.sleep(flags.warm_up * flags.time_scale)
            return await _measure(gateway, engines, tally, flags)


async def _measure(
    gateway: Proxy, engines: list[Emulator], tally: TrafficCounts, flags: argparse.Namespace
) -> HttpRound:
    def totals() -> tuple[float, ...]:
        tokens = sum(engine.simulated.counters().generated for engine in engines)
        return time.monotonic(), tokens, gateway.cpu_seconds(), time.process_time()

    before, loads, workloads = totals(), [], set()
    while time.monotonic() < before[0] + flags.seconds * flags.time_scale:
        await asyncio.sleep(_SAMPLE_INTERVAL)
        held = [each for e in engines for each in (*e.simulated.running, *e.simulated.waiting)]
        loads.append(len(held))
        workloads |= {sequence.job.label.workload for sequence in held}
    seconds, tokens, *cpu = (now - then for now, then in zip(totals(), before, strict=True))
    if MATH not in workloads:
        saw = f"{gateway.name}'s engines made {tokens} tokens, of {workloads}, after {tally}"
        raise RuntimeError(f"{saw}; were requests, or their `simulated` field, not passed on?")
    speed, share = tokens / seconds * flags.time_scale, fmean(loads) / flags.users
    return HttpRound(speed, share, cpu[0] / seconds, cpu[1] / seconds, tally.failures.total())


def table(runs: dict[str, list[HttpRound]]) -> str:
    lines = [
        "| gateway and policy | tokens a second | against `least_load` (range) | in engines "
        "| gateway's CPU | users' and engines' CPU | failures |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for name, own in runs.items():
        ratios = [run.speed / base.speed for run, base in zip(own, runs[BASELINE], strict=True)]
        cells = [
            name,
            f"{fmean(run.speed for run in own):,.0f}",
            f"{fmean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{fmean(run.in_engines for run in own):.1%}",
            f"{fmean(run.gateway_cpu for run in own):.0%}",
            f"{fmean(run.own_cpu for run in own):.0%}",
            str(sum(run.failures for run in own)),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _run_in_process(name: str, delay: float, flags: argparse.Namespace, seed: int) -> HttpRound:
    time.sleep(delay)
    return uvloop.run(run_once(CONTENDERS[name], flags, seed))


def compare(flags: argparse.Namespace) -> dict[str, list[HttpRound]]:
    names = [name for name in CONTENDERS if name in (BASELINE, *(flags.only or CONTENDERS))]
    runs: dict[str, list[HttpRound]] = {name: [] for name in names}
    with ProcessPoolExecutor(len(names)) as processes:
        for seed in range(flags.rounds):
            order = names[::-1] if seed % 2 else names
            delays = [_STAGGER * place for place in range(len(order))]
            done = processes.map(partial(_run_in_process, flags=flags, seed=seed), order, delays)
            for name, run in zip(order, done, strict=True):
                runs[name].append(run)
                held = f"{run.in_engines:.1%} in engines"
                print(f"round {seed + 1}, {name}: {run.speed:,.0f}, {held}", flush=True)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--target", default="google/gemma-4-31B-it")
    add("--users", type=int, default=128)
    add("--rounds", type=int, default=3)
    add("--warm-up", type=float, default=20, help="simulated seconds")
    add("--seconds", type=float, default=40, help="simulated seconds that are measured")
    add("--time-scale", type=float, default=1.0, help="real seconds for each simulated one")
    add("--streamed", type=float, default=0.1, help="share of requests; streams cost most CPU")
    add("--only", action="append", choices=CONTENDERS, metavar="NAME", help="repeat for each")
    flags = parser.parse_args()
    runs = compare(flags)
    print(f"\nSIMULATED: {flags.target}, {flags.users} users. CPU is in shares of one core.\n")
    print(table(runs))
    if any(run.in_engines < _LEAST_IN_ENGINES for own in runs.values() for run in own):
        sys.exit("Requests were held up outside the engines, so this does not compare routing.")


if __name__ == "__main__":
    main()
