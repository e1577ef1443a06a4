"""Tokens a second of `adaptive` against `least_load`, on real engines that are running already.

    python -m loadtests.routing_real --engine URL --engine URL --engine URL

In each round both policies serve the same greedy requests: equal shares of the four workloads,
where all code is a copy of its prompt. A new cache salt keeps the second from profiting
by the first. Nothing else should be using the engines.
"""

import argparse
import asyncio
import contextlib
import secrets
import time
from dataclasses import dataclass
from itertools import cycle, islice
from random import Random
from statistics import fmean
from urllib.parse import urlsplit

import httpx
import psutil

from engines.wire.client import Client
from gateway.cli.demo.prompts import draw_prompt
from gateway.cli.demo.traffic import TrafficCounts, exchange
from gateway.cli.demo.users import Turn
from loadtests.peers import Proxy, proxy
from loadtests.plugin.engine import copying_prompt
from policies.requests import CODE, WORKLOADS

POLICIES = ("adaptive", "least_load")


@dataclass(frozen=True, slots=True)
class RealRound:
    tokens: int
    seconds: float
    engine_cpu: float  # seconds; 0 where the engines are on another machine


def requests(model: str, flags: argparse.Namespace, count: int, seed: int) -> list[Turn]:
    rng, turns = Random(seed), []
    fields = {"model": model, "temperature": 0, "max_tokens": flags.max_tokens, "stream": False}
    for workload in islice(cycle(WORKLOADS), count):
        request = (
            {"messages": copying_prompt(rng)}
            if workload == CODE
            else draw_prompt(workload, rng).request
        )
        turns.append(Turn(workload, request | fields | {"cache_salt": secrets.token_hex()}))
    rng.shuffle(turns)
    return turns


async def serve(url: str, turns: list[Turn], users: int) -> int:
    """Returns the tokens made."""
    tally, waiting = TrafficCounts(), iter(turns)

    async def user(client: Client) -> None:
        for turn in waiting:
            await exchange(client, turn, tally)

    with contextlib.closing(Client(url)) as client:
        await asyncio.gather(*(user(client) for _ in range(users)))
    if tally.failures:
        raise RuntimeError(f"requests failed: {dict(tally.failures)}")
    return tally.tokens


def local_engines(urls: list[str]) -> list[Proxy]:
    ports = {urlsplit(url).port for url in urls if urlsplit(url).hostname == "127.0.0.1"}
    listening = [each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
    pids = {each.pid for each in listening if each.laddr and each.laddr.port in ports}
    return [Proxy("vllm", "", pid) for pid in pids if pid]


def run_once(gateway: Proxy, turns: list[Turn], flags: argparse.Namespace) -> RealRound:
    engines = local_engines(flags.engine)
    start, cpu = time.monotonic(), sum(engine.cpu_seconds() for engine in engines)
    tokens = asyncio.run(serve(gateway.url, turns, flags.users))
    seconds = time.monotonic() - start
    return RealRound(tokens, seconds, sum(engine.cpu_seconds() for engine in engines) - cpu)


def summary(measure: str, adaptive: list[float], least_load: list[float]) -> str:
    ratios = [ours / theirs for ours, theirs in zip(adaptive, least_load, strict=True)]
    each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    means = f"{fmean(adaptive):.1f} | {fmean(least_load):.1f}"
    return f"| {measure} | {means} | {fmean(adaptive) / fmean(least_load):.2f} | {each} |"


def compare(flags: argparse.Namespace) -> None:
    model = httpx.get(f"{flags.engine[0]}/v1/models", trust_env=False).json()["data"][0]["id"]
    runs: dict[str, list[RealRound]] = {policy: [] for policy in POLICIES}
    with contextlib.ExitStack() as stack:
        gateways = {
            policy: stack.enter_context(proxy("draftgate", flags.engine, model, policy))
            for policy in POLICIES
        }
        run_once(gateways["adaptive"], requests(model, flags, flags.warm_up, flags.seed), flags)
        for number in range(1, flags.rounds + 1):
            for policy in POLICIES if number % 2 else POLICIES[::-1]:
                turns = requests(model, flags, flags.requests, flags.seed + number)
                runs[policy].append(run := run_once(gateways[policy], turns, flags))
                took = f"{run.seconds:.1f} s, and {run.engine_cpu:.1f} s of the engines' CPU"
                print(f"round {number}, {policy}: {run.tokens} tokens in {took}", flush=True)
        state = httpx.get(f"{gateways['adaptive'].url}/admin/state", trust_env=False).json()

    print(f"\n{model}, {flags.users} users\n")
    print("| measure | `adaptive` | `least_load` | ratio | by round |\n|---|--:|--:|--:|---|")
    speeds = [[run.tokens / run.seconds for run in own] for own in runs.values()]
    print(summary("tokens a second", *speeds))
    if all(run.engine_cpu for own in runs.values() for run in own):
        yields = [[run.tokens / run.engine_cpu for run in own] for own in runs.values()]
        print(summary("tokens a second of the engines' CPU", *yields))
    print("\nWhere adaptive sent each workload, as requests (tokens a step):")
    for engine in state["engines"]:
        sent = engine["workloads"].items()
        cells = [f"{name} {w['requests']} ({w['tokens_per_step'] or 0:.2f})" for name, w in sent]
        print(f"  {engine['url']}: {', '.join(cells)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--engine", action="append", required=True, metavar="URL", help="repeat for each")
    add("--users", type=int, default=3)
    add("--rounds", type=int, default=4)
    add("--requests", type=int, default=12, help="for each policy in a round")
    add("--warm-up", type=int, default=36, help="requests from which adaptive learns first")
    add("--max-tokens", type=int, default=96)
    add("--seed", type=int, default=0)
    compare(parser.parse_args())


if __name__ == "__main__":
    main()
