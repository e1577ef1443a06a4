"""Compares the throughput of one simulated pool behind one gateway, and behind several.

    python -m loadtests.replicas [--users 16 64 256] [--seconds 60]

Each arrangement has its own copy of the pool and gets the same requests. All run side by side, so
whatever else the machine is doing weighs on each alike. The gateways and Redis are real, and the
engines run in real time. Exits with 1 if three replicas on Redis miss the target.
"""

import argparse
import asyncio
import contextlib
import json
import sys
import time
from dataclasses import dataclass
from itertools import count
from math import log
from pathlib import Path
from random import Random

import uvloop

from engines.simulator import pools
from engines.wire.client import Client
from gateway.server import lift_open_file_limit
from loadtests.replicas_rig import (
    MODEL,
    Program,
    RedisServer,
    replica,
    rig,
    simulated_engine,
    start_all,
)
from policies.requests import WORKLOADS

TARGET = 0.95  # of one replica's throughput
_SETTINGS = pools.mixed(MODEL, 4)
_MEDIAN_OUTPUT, _OUTPUT_SPREAD = 250, 0.7  # as in the simulator's traffic


@dataclass(frozen=True, slots=True)
class Arrangement:
    name: str
    replicas: int
    redis: bool = False
    workers: int = 1


ONE = Arrangement("1 replica", 1)
SHARING = Arrangement("3 replicas, Redis", 3, redis=True)
ARRANGEMENTS = (
    ONE,
    SHARING,
    Arrangement("3 replicas, no Redis", 3),
    Arrangement("3 workers", 1, workers=3),
)


def lay_out(
    arrangement: Arrangement, folder: Path, redis: RedisServer
) -> tuple[list[Program], list[Program]]:
    """Its engines and its gateways."""
    folder.mkdir()
    engines = [simulated_engine(each.label, folder, each, time_scale=1) for each in _SETTINGS]
    policy = {
        "version": 1,
        "engines": [
            {"name": engine.name, "url": engine.url, "speculative": setting.to_config()}
            for engine, setting in zip(engines, _SETTINGS, strict=True)
        ],
        "state": {"redis_url": redis.url if arrangement.redis else None},
        "logging": {"requests": False},
    }
    path = folder / "policy.yaml"
    path.write_text(json.dumps(policy))
    names = [f"replica-{number}" for number in range(arrangement.replicas)]
    return engines, [replica(name, path, arrangement.workers) for name in names]


async def throughput(gateways: list[Program], users: int, warm_up: float, seconds: float) -> float:
    """Output tokens a second. Each user sends one request after another, each to any gateway."""
    start = time.monotonic() + warm_up
    end, tokens = start + seconds, 0.0
    clients, numbers, balancer = [Client(each.url) for each in gateways], count(), Random(0)

    async def user() -> None:
        nonlocal tokens
        await asyncio.sleep(balancer.uniform(0, warm_up / 5))
        while (began := time.monotonic()) < end:
            length = await _ask(balancer.choice(clients), Random(f"{users} {next(numbers)}"))
            ended = time.monotonic()
            tokens += length * max(min(ended, end) - max(began, start), 0) / (ended - began)

    with contextlib.ExitStack() as stack:
        for client in clients:
            stack.callback(client.close)
        await asyncio.gather(*(user() for _ in range(users)))
    return tokens / seconds


async def _ask(client: Client, rng: Random) -> int:
    workload = rng.choice(WORKLOADS)
    length = min(round(rng.lognormvariate(log(_MEDIAN_OUTPUT), _OUTPUT_SPREAD)) + 1, 1000)
    request = {
        "model": MODEL,
        "messages": [{"role": "user", "content": f"{rng.getrandbits(64)} {'and so on ' * 60}"}],
        "temperature": 0,
        "simulated": {"workload": workload, "output_tokens": length},
    }
    headers = f"content-type: application/json\r\nx-draftgate-workload: {workload}\r\n".encode()
    reply = await client.open(
        b"POST", b"/v1/chat/completions", headers, json.dumps(request).encode()
    )
    try:
        body = await reply.read_all()
    finally:
        reply.release()
    if reply.status != 200:
        raise RuntimeError(f"a request failed: {reply.status} {body[:300]!r}")
    return int(json.loads(body)["usage"]["completion_tokens"])


async def run(users: list[int], warm_up: float, seconds: float) -> bool:
    async with rig() as (folder, programs):
        redis = RedisServer(folder)
        layouts = [lay_out(each, folder / each.name, redis) for each in ARRANGEMENTS]
        programs += [redis, *(each for layout in layouts for part in layout for each in part)]
        await redis.start()
        for engines, gateways in layouts:
            await start_all(engines)
            await start_all(gateways)
        print("SIMULATED output tokens a second, and as a share of one replica's\n")
        print(f"| users | {' | '.join(each.name for each in ARRANGEMENTS)} |")
        print("|---" * (len(ARRANGEMENTS) + 1) + "|")
        met = True
        for number in users:
            runs = [throughput(gateways, number, warm_up, seconds) for _, gateways in layouts]
            rates = dict(zip(ARRANGEMENTS, await asyncio.gather(*runs), strict=True))
            cells = [f"{rate:,.0f} ({rate / rates[ONE]:.3f})" for rate in rates.values()]
            print(f"| {number} | {' | '.join(cells)} |", flush=True)
            met = met and rates[SHARING] >= TARGET * rates[ONE]
    return met


def main() -> None:
    parser = argparse.ArgumentParser("python -m loadtests.replicas", description=__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--warm-up", type=float, default=15, help="seconds at each load")
    parser.add_argument("--seconds", type=float, default=60, help="measured at each load")
    lift_open_file_limit()
    sys.exit(0 if uvloop.run(run(**vars(parser.parse_args()))) else 1)


if __name__ == "__main__":
    main()
