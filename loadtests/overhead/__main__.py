"""Prints the overhead table of docs/benchmarks.md. Exits with 1 if a target is missed."""

import argparse
import contextlib
import random
import sys
from collections.abc import Sequence
from statistics import median

import uvloop

from gateway.server import lift_open_file_limit
from loadtests.overhead import measures
from loadtests.overhead.measures import Measure
from loadtests.overhead.paced import MODEL, paced_engines
from loadtests.peers import PEERS, Proxy, proxy

ENGINES, MANY_ENGINES = 4, 64
STREAMS, STREAMS_MB = 5000, 350
# glibc otherwise keeps enough freed memory to hold a 2 MB body, whose cost would then not show.
_NO_SPARE_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}


class Benchmark:
    def __init__(self, engines: Sequence[str], rounds: int) -> None:
        self.missed: list[str] = []
        self._engines = engines
        self._rounds = rounds
        self._rng = random.Random(0)

    async def against_peers(self, peers: Sequence[str]) -> None:
        table: list[tuple[str, Measure, dict[str, float]]] = [
            (
                "CPU a 2 KB request",
                measures.per_request(2000, 4000),
                {"smg": 2.3, "litellm": 1 / 30},
            ),
            ("CPU a chunk, 64 streams", measures.per_chunk(64, 20), {"smg": 1.5}),
            ("CPU a chunk, 512 streams", measures.per_chunk(512, 50), {"smg": 1.5}),
            ("CPU a 200 KB request", measures.per_request(200_000, 600), {"smg": 1}),
            ("added median latency", measures.added_latency(self._engines[0]), {"smg": 3}),
        ]
        with contextlib.ExitStack() as stack:
            proxies = [stack.enter_context(self._proxy(name)) for name in ("draftgate", *peers)]
            print(f"| µs | draftgate | {' | '.join(peers)} | draftgate's ratio |")
            print("|---" * (len(peers) + 3) + "|")
            for title, measure, limits in table:
                ours, *theirs = await self._interleave(measure, proxies)
                verdicts = [
                    f"{name}: {self._judge(title, _ratio(ours, figures), limits[name])}"
                    for name, figures in zip(peers, theirs, strict=True)
                    if name in limits
                ]
                cells = [f"{median(figures):,.0f}" for figures in (ours, *theirs)]
                print(f"| {title} | {' | '.join(cells)} | {'; '.join(verdicts)} |", flush=True)

    async def many_engines(self) -> None:
        with self._proxy("draftgate") as few, self._proxy("draftgate", MANY_ENGINES) as many:
            low, high = await self._interleave(measures.per_request(2000, 4000), [few, many])
        verdict = self._judge("many engines", _ratio(high, low), 1.5)
        figures = f"{median(high):.0f} µs against {median(low):.0f}"
        print(f"{MANY_ENGINES} engines against {ENGINES}: {figures}, {verdict}")

    async def open_streams(self) -> None:
        with self._proxy("draftgate") as gateway:
            received, megabytes = await measures.open_streams(gateway, self._rng, STREAMS)
        print(f"{received.most_open:,} open streams: {received.errors} errors, {megabytes:.0f} MB")
        if received.errors or received.most_open < STREAMS or megabytes >= STREAMS_MB:
            self.missed.append("open streams")

    async def large_bodies(self) -> None:
        figures = []
        for size in (2_000_000, 20_000_000):
            engines = self._engines[:ENGINES]
            with proxy("draftgate", engines, MODEL, variables=_NO_SPARE_MEMORY) as gateway:
                figures.append(await measures.large_body(gateway, self._rng, size))
        for unit, small, large in zip(("ms of CPU", "MB"), *figures, strict=True):
            verdict = self._judge(f"large bodies, {unit}", large / small, 10)
            print(f"20 MB against 2 MB: {large:.1f} {unit} against {small:.1f}, {verdict}")

    def _proxy(self, name: str, engines: int = ENGINES) -> contextlib.AbstractContextManager[Proxy]:
        # The Rust routers' default keeps a tree of every prompt. Round robin is their cheapest.
        policy = None if name in ("draftgate", "litellm") else "round_robin"
        return proxy(name, self._engines[:engines], MODEL, policy)

    async def _interleave(self, measure: Measure, proxies: Sequence[Proxy]) -> list[list[float]]:
        """Each proxy's figure in each round, after a warm-up."""
        for each in proxies:
            await measures.per_request(2000, 1000)(each, self._rng)
        rounds = [[await measure(each, self._rng) for each in proxies] for _ in range(self._rounds)]
        return [list(figures) for figures in zip(*rounds, strict=True)]

    def _judge(self, title: str, ratio: float, limit: float) -> str:
        if ratio > limit:
            self.missed.append(title)
        return f"{ratio:.3g}× ({'MISSES' if ratio > limit else 'target'} {limit:.3g}×)"


def _ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median of the rounds' ratios, in which the machine's drift cancels."""
    return median(a / b for a, b in zip(ours, theirs, strict=True))


async def main() -> None:
    parts = ["peers", "engines", "streams", "bodies"]
    parser = argparse.ArgumentParser(prog="python -m loadtests.overhead", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    lift_open_file_limit()
    with paced_engines(MANY_ENGINES) as engines:
        benchmark = Benchmark(engines, options.rounds)
        if "peers" in options.only:
            await benchmark.against_peers(options.peers)
        if "engines" in options.only:
            await benchmark.many_engines()
        if "streams" in options.only:
            await benchmark.open_streams()
        if "bodies" in options.only:
            await benchmark.large_bodies()
    if benchmark.missed:
        sys.exit(f"missed: {'; '.join(benchmark.missed)}")


if __name__ == "__main__":
    uvloop.run(main())
