"""Sends traffic through three replicas while engines, Redis and a replica are made to fail.

    python -m loadtests.chaos [--requests 50000] [--rate 180]

The gateways and Redis are real processes on loopback, and the engines are simulated. It prints
each claim with its evidence, and exits with 1 if any does not hold.
"""

import argparse
import asyncio
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvloop

from gateway.server import lift_open_file_limit
from loadtests.chaos.faults import ADMIN_KEY, Fault, Faults, Stack
from loadtests.chaos.traffic import Clients, Ending, SentRequest
from loadtests.replicas_rig import Program, comes_true, rig, start_all

LEVEL = 1.02  # the most that the last third's peak may be, over the peak before it
LONG_RUN = 40_000  # requests; in fewer, the gateway's bounded caches are still filling
_LEVEL_OF_A_SHORT_RUN = 1.10
_SETTLE = 30.0  # seconds for everything to come to rest
_NOTICE = 0.5  # seconds after a fault's end in which a request can still meet its effects


@dataclass(frozen=True, slots=True)
class Claim:
    text: str
    holds: bool
    evidence: str


def judge_requests(records: Sequence[SentRequest], faults: Sequence[Fault]) -> list[Claim]:
    def met(record: SentRequest, victim: str, *actions: str) -> bool:
        return any(
            fault.victim == victim
            and fault.action in actions
            and record.began <= fault.ended + _NOTICE
            and fault.began <= record.ended
            for fault in faults
        )

    failed = [each for each in records if each.ending not in (Ending.COMPLETE, Ending.HUNG_UP)]
    killed = [r for r in failed if r.ending is Ending.SILENT and met(r, r.replica, "kill")]
    cut = [
        each
        for each in failed
        if each.ending is Ending.CUT and met(each, each.engine, "kill", "freeze", "restart")
    ]
    lost = [each for each in failed if each not in killed and each not in cut]
    unclean = [each for each in lost if each.ending in (Ending.SILENT, Ending.WRONG)]
    examples = "".join(f"\n      {each}" for each in lost[:8])
    return [
        Claim(
            "no request is lost, other than on the killed replica",
            not lost,
            f"{len(lost)} lost; {len(killed)} died with the replica{examples}",
        ),
        Claim(
            "a cut stream ends in an error, never in silence or repeated text",
            bool(cut) and not unclean,  # a run that cut none has shown nothing
            f"{len(cut)} cut by their engine's failure; {len(unclean)} silent or wrong",
        ),
    ]


def judge_level(what: str, samples: Sequence[float], unit: str = "", level: float = LEVEL) -> Claim:
    third = len(samples) // 3
    peaks = [max(part) for part in (samples[:third], samples[third:-third], samples[-third:])]
    evidence = f"peaks by third of the run: {', '.join(f'{peak:.0f}{unit}' for peak in peaks)}"
    evidence += f"; the last may add {level - 1:.0%}"
    return Claim(f"{what} levels off", 0 < peaks[2] <= level * max(peaks[:2]), evidence)


class Gauges:
    """Samples the replicas that live through the whole run."""

    def __init__(self, replicas: Sequence[Program]) -> None:
        self._memory: dict[Program, list[float]] = {each: [] for each in replicas}
        self._series: dict[Program, list[float]] = {each: [] for each in replicas}

    async def run(self) -> None:
        while True:
            for each in self._memory:
                self._memory[each].append(each.memory() / 2**20)
                page = await each.get("/metrics", ADMIN_KEY) or b""
                self._series[each].append(len(re.findall(rb"^[a-z]", page, re.M)))
            await asyncio.sleep(1)

    def claims(self, requests: int) -> list[Claim]:
        judge = partial(judge_level, level=LEVEL if requests >= LONG_RUN else _LEVEL_OF_A_SHORT_RUN)
        return [
            *(judge(f"{r.name}: memory", s, " MiB") for r, s in self._memory.items()),
            *(judge(f"{r.name}: the number of series", s) for r, s in self._series.items()),
        ]


async def judge_rest(stack: Stack, traffic: Clients) -> list[Claim]:
    """What must hold once the traffic and the faults have ended."""
    counts: dict[str, float] = {}

    async def idle() -> bool:
        for each, state in zip(stack.replicas, await stack.states(), strict=True):
            in_flight = sum(engine["in_flight"] for engine in state.get("engines", ()))
            counts[each.name] = in_flight + state.get("queued", float("nan"))
        for each in stack.engines:
            page = await each.get("/metrics") or b""
            gauges = re.findall(rb"^vllm:num_requests_(?:running|waiting)\{.*\} (.+)$", page, re.M)
            counts[each.name] = sum(map(float, gauges)) if gauges else float("nan")
        return not any(counts.values())

    async def whole() -> bool:
        return all(
            state
            and state["sharing"]["peers"] == len(stack.replicas) - 1
            and [each["healthy"] for each in state["engines"]] == [True] * len(stack.engines)
            for state in await stack.states()
        )

    at_rest, mended = await comes_true(idle, _SETTLE), await comes_true(whole, _SETTLE)
    logs = "".join(each.log.read_text() for each in stack.replicas)
    alarms = re.findall(r"Traceback.*\n(?: .*\n)*.*|.*(?:set aside|damaged).*", logs)
    return [
        Claim("in-flight counts end at zero", at_rest, str(counts)),
        await _judge_quota(stack, traffic),
        Claim("every engine is back, and every replica sees the others", mended, "/admin/state"),
        Claim(
            "no traceback or damaged state is logged",
            not alarms,
            "".join(alarms[:1]) or "none",
        ),
    ]


async def _judge_quota(stack: Stack, traffic: Clients) -> Claim:
    """With a limit of one request at a time, a single count that leaked would refuse them all."""
    stack.write_policy("round_robin", concurrency=1)

    async def applied() -> bool:
        return all(state.get("policy") == "round_robin" for state in await stack.states())

    holds = await comes_true(applied, _SETTLE)
    for each in stack.replicas:

        async def served(name: str = each.name) -> bool:
            return (await traffic.send([name])).ending is Ending.COMPLETE

        holds = holds and await comes_true(served, 5)
    return Claim("the key's in-flight count ends at zero", holds, "a request under a limit of 1")


async def run(requests: int, rate: float, pause: float, seed: int, logs: Path | None) -> bool:
    async with rig() as (folder, programs):
        stack = Stack(folder)
        programs += [stack.redis, *stack.engines, *stack.replicas]
        await start_all([stack.redis, *stack.engines])
        await start_all(stack.replicas)
        traffic, gauges = Clients(stack.replicas, seed), Gauges(stack.steady)
        faults, began = Faults(stack, traffic, pause), time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(faults.run())
            sampling = tasks.create_task(gauges.run())
            await traffic.run(requests, rate, faults.all_tried)
            seconds = time.monotonic() - began
            faults.over.set()
            sampling.cancel()
        claims = judge_requests(traffic.records, faults.done)
        noticed = "a frozen engine is given up, and one that is back is readmitted"
        claims.append(Claim(noticed, not faults.unnoticed, f"unnoticed: {faults.unnoticed}"))
        claims += [*await judge_rest(stack, traffic), *gauges.claims(requests)]
        traffic.close()
        await asyncio.gather(*(each.stop() for each in stack.replicas))
        if logs:
            shutil.copytree(folder, logs, dirs_exist_ok=True)
    _print(traffic.records, faults.done, claims, seconds)
    return all(claim.holds for claim in claims)


def _print(
    records: Sequence[SentRequest], faults: Sequence[Fault], claims: Sequence[Claim], seconds: float
) -> None:
    def listed(counts: Counter[str]) -> str:
        return "; ".join(f"{name}: {count:,}" for name, count in sorted(counts.items()))

    slowest = max(each.ended - each.began for each in records)
    print(f"{len(records):,} requests in {seconds:.0f} s; the slowest took {slowest:.1f} s")
    print(listed(Counter(each.ending for each in records)))
    print(listed(Counter(f"{each.kind} {each.action}" for each in faults)))
    for claim in claims:
        print(f"{'ok  ' if claim.holds else 'FAIL'}  {claim.text} ({claim.evidence})")


def main() -> None:
    parser = argparse.ArgumentParser("python -m loadtests.chaos", description=__doc__)
    add = parser.add_argument
    add("--requests", type=int, default=50_000, help="more are sent until each fault has happened")
    add("--rate", type=float, default=180, help="requests a second")
    add("--pause", type=float, default=5, help="seconds between the faults of one track")
    add("--seed", type=int, default=0, help="of the requests")
    add("--logs", type=Path, help="a folder to copy every process's log to")
    options = parser.parse_args()
    if not options.rate > 0:
        parser.error("--rate must be above 0")
    lift_open_file_limit()
    sys.exit(0 if uvloop.run(run(**vars(options))) else 1)
