"""Each measure takes one gateway through one round, and returns one figure."""

import asyncio
import random
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median

from loadtests.overhead.load import Received, request, send
from loadtests.peers import Proxy

Measure = Callable[[Proxy, random.Random], Awaitable[float]]

USERS = 16
_SLOW = {"litellm": 20}  # it gets this fraction of the requests, or a round would take minutes


async def _cpu(proxy: Proxy, bodies: list[bytes], users: int) -> tuple[float, Received]:
    before = proxy.cpu_seconds()
    received = await send(proxy.url, bodies, users, ramp=users / 2000)
    if received.errors:
        raise RuntimeError(f"{proxy.name} failed {received.errors} of {len(bodies)} requests")
    return (proxy.cpu_seconds() - before) * 1e6, received


def per_request(size: int, count: int, users: int = USERS) -> Measure:
    """CPU microseconds for an unstreamed request of `size` bytes."""

    async def measure(proxy: Proxy, rng: random.Random) -> float:
        bodies = [request(rng, size) for _ in range(count // _SLOW.get(proxy.name, 1))]
        return (await _cpu(proxy, bodies, users))[0] / len(bodies)

    return measure


def per_chunk(streams: int, interval: int) -> Measure:
    """CPU microseconds for an event, `interval` ms apart. The requests' own cost is included."""

    async def measure(proxy: Proxy, rng: random.Random) -> float:
        events = 20 if proxy.name in _SLOW else 250
        options = {"stream": True, "max_tokens": events, "seed": interval}
        cpu, received = await _cpu(
            proxy, [request(rng, **options) for _ in range(streams)], streams
        )
        return cpu / received.events

    return measure


def added_latency(engine: str, count: int = 600) -> Measure:
    """Microseconds by which one user's median exceeds that of calling the engine directly."""

    async def measure(proxy: Proxy, rng: random.Random) -> float:
        bodies = [request(rng) for _ in range(count // _SLOW.get(proxy.name, 1))]
        direct = await send(engine, bodies, 1)
        _, through = await _cpu(proxy, bodies, 1)
        return (median(through.latencies) - median(direct.latencies)) * 1e6

    return measure


async def open_streams(proxy: Proxy, rng: random.Random, streams: int) -> tuple[Received, float]:
    """Hold that many streams open. Returns what came, and the most MB that were resident."""
    options = {"stream": True, "max_tokens": 20, "seed": 1000}
    bodies, peak = [request(rng, **options) for _ in range(streams)], 0
    async with asyncio.TaskGroup() as tasks:
        load = tasks.create_task(send(proxy.url, bodies, streams, ramp=5))
        while not load.done():
            peak = max(peak, proxy.memory())
            await asyncio.wait([load], timeout=0.5)
    return load.result(), peak / 1e6


async def large_body(proxy: Proxy, rng: random.Random, size: int) -> tuple[float, float]:
    """CPU ms for a body of `size` bytes, and MB at the peak above rest. Needs a fresh gateway."""
    await send(proxy.url, [request(rng) for _ in range(50)], 1)
    Path(f"/proc/{proxy.pid}/clear_refs").write_text("5")  # resets the peak
    rest, count = _peak(proxy), 400_000_000 // size
    cpu, _ = await _cpu(proxy, [request(rng, size)] * count, 1)
    return cpu / 1000 / count, (_peak(proxy) - rest) / 1e6


def _peak(proxy: Proxy) -> int:
    status = Path(f"/proc/{proxy.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) * 1024
