"""Goodput over HTTP, on emulated engines: draftgate beside vllm-router and smg.

    python -m loadtests.goodput

The gateways run side by side, each before engines of its own, and get the same arrivals at 1.3
times what those can serve. Half are interactive streams, timed by the client. The others are batch,
and say so with `priority` and smg's header.
 What is unanswered after the last arrival's grace counts as missed.
"""

import argparse
import asyncio
import contextlib
import json
import time
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from random import Random

import uvloop

from engines.emulator.options import Options
from engines.emulator.server import emulate
from engines.simulator.assumptions import DEFAULT
from engines.simulator.pools import uniform
from engines.simulator.simulation import Simulation
from engines.simulator.traffic import Traffic
from engines.wire.client import Client, EngineError
from engines.wire.dialects import CHAT
from engines.wire.streams import EventStream, has_output
from loadtests.peers import proxy
from policies.admission.slos import PercentileSLO

_TARGET = "google/gemma-4-31B-it"
_POOL = uniform(_TARGET, 2)
_BATCH_LIMIT = 16  # so that one machine can emulate every contender's engines
_SLO = PercentileSLO("interactive", ttft=2, tpot=0.05, priorities=(0,))
_GRACE = 15.0  # seconds; most answers take 3
_JSON = b"content-type: application/json\r\n"
_POLICY = json.dumps([{"name": _SLO.name, "ttft": _SLO.ttft, "tpot": _SLO.tpot, "priorities": 0}])
_POLL_OFTEN = ("--load-monitor-interval", "1")
_SMG_PRIORITIES = (
    *("--priority-scheduler-enabled", "--priority-scheduler-default-max-class", "interactive"),
    *(
        "--priority-scheduler-config",
        str(Path(__file__).absolute().with_name("smg-priorities.yaml")),
    ),
)

CONTENDERS: dict[str, tuple[str, str | None, tuple[str, ...], dict[str, str]]] = {
    "draftgate, with the SLO": ("draftgate", None, (), {"DRAFTGATE_SLOS": _POLICY}),
    "draftgate, without": ("draftgate", None, (), {}),
    "vllm-router": ("vllm-router", "power_of_two", (), {}),
    "smg": ("smg", "least_load", _POLL_OFTEN, {}),
    "smg, with priorities": ("smg", "least_load", _POLL_OFTEN + _SMG_PRIORITIES, {}),
}


@dataclass(slots=True)
class Showing:
    first_tokens: list[float] = field(default_factory=list)  # of every interactive request
    met: int = 0
    refused: int = 0  # of either kind
    tokens_per_second: float = 0.0


def capacity() -> float:
    """Requests a second."""
    limited, chats = replace(DEFAULT, batch_limit=_BATCH_LIMIT), Traffic(mix={"chat": 1})
    users = 2 * _BATCH_LIMIT * len(_POOL)
    run = Simulation(_TARGET, _POOL, chats, policy="least_load", users=users, assumptions=limited)
    return run.run(2000).requests_per_second


async def ask(client: Client, number: int, interactive: bool, figures: Showing) -> None:
    messages = [{"role": "user", "content": f"Tell me story number {number}. " * 10}]
    body = {"model": _TARGET, "messages": messages, "temperature": 0, "priority": 10}
    if interactive:
        body |= {"priority": 0, "stream": True, "stream_options": {"include_usage": True}}
    headers = _JSON + b"x-smg-priority: %b\r\n" % (b"interactive" if interactive else b"bulk")
    sent, first, stream = time.monotonic(), inf, EventStream(CHAT)
    try:
        reply = await client.open(b"POST", CHAT.path.encode(), headers, json.dumps(body).encode())
        try:
            while data := await reply.read():
                if interactive and has_output(stream.feed(data)):
                    first = min(first, time.monotonic() - sent)
            figures.refused += reply.status != 200
        finally:
            reply.release()
    except EngineError:
        figures.refused += 1
    finally:
        if interactive:
            figures.first_tokens.append(first)
    if stream.ended and (tokens := stream.feedback.counts()[1]):
        figures.met += _SLO.is_met(first, (time.monotonic() - sent - first) / max(tokens - 1, 1))


async def contend(name: str, rate: float, seconds: float, ready: asyncio.Barrier) -> Showing:
    gateway, policy, flags, variables = CONTENDERS[name]
    async with contextlib.AsyncExitStack() as stack:
        options = [Options(_TARGET, each, batch_limit=_BATCH_LIMIT) for each in _POOL]
        engines = [await stack.enter_async_context(emulate(each)) for each in options]
        starting = proxy(gateway, [each.url for each in engines], _TARGET, policy, flags, variables)
        started = await asyncio.to_thread(starting.__enter__)  # the engines must answer meanwhile
        stack.push_async_callback(asyncio.to_thread, starting.__exit__, None, None, None)
        client = stack.enter_context(contextlib.closing(Client(started.url)))
        await ready.wait()
        rng, figures, began, at = Random(0), Showing(), time.monotonic(), 0.0
        tasks: list[asyncio.Task[None]] = []
        while (at := at + rng.expovariate(rate)) < seconds:
            await asyncio.sleep(began + at - time.monotonic())
            tasks.append(asyncio.create_task(ask(client, len(tasks), rng.random() < 0.5, figures)))
        made = sum(each.simulated.counters().generated for each in engines)
        figures.tokens_per_second = made / (time.monotonic() - began)
        for task in (await asyncio.wait(tasks, timeout=_GRACE))[1]:
            task.cancel()
        await asyncio.wait(tasks)
        return figures


async def compare(load: float, seconds: float) -> None:
    rate, ready = load * capacity(), asyncio.Barrier(len(CONTENDERS))
    results = await asyncio.gather(*(contend(name, rate, seconds, ready) for name in CONTENDERS))
    print(f"SIMULATED: {rate:.1f} requests a second.\n")
    print("| gateway | interactive | goodput | median TTFT | tokens a second | refused |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, each in zip(CONTENDERS, results, strict=True):
        waits = sorted(each.first_tokens)
        cells = [
            name,
            len(waits),
            f"{each.met / len(waits):.1%}",
            f"{waits[len(waits) // 2]:.2f} s",
        ]
        print(f"| {' | '.join(map(str, cells))} | {each.tokens_per_second:,.0f} | {each.refused} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", type=float, default=1.3, help="times the engines' capacity")
    parser.add_argument("--seconds", type=float, default=90)
    flags = parser.parse_args()
    uvloop.run(compare(flags.load, flags.seconds))


if __name__ == "__main__":
    main()
