"""Interactive and batch traffic on an overloaded pool, with and without priorities. Simulated.

    python -m loadtests.priorities AZURE.csv:2:0.15 MOONCAKE.jsonl:30:0.2

Each trace is followed by its SLO: the TTFT and the TPOT, in seconds, of 95% of the interactive
requests. Nothing is shed, since vLLM's own queue sheds nothing either.
Exits with 1 if a case misses that, or serves under 0.95 of the tokens.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from random import Random

import msgspec

from engines.simulator import pools
from engines.simulator.sequences import Job, Sequence
from engines.simulator.simulation import Instance, Simulation
from engines.simulator.traces import Trace
from engines.simulator.traffic import Session
from gateway.cli.simulate.traces import read_trace
from gateway.relay.dispatch import POLL
from policies.admission.queues import FairQueue
from policies.admission.slos import PercentileSLO
from policies.requests import Request
from policies.settings import Setting

INTERACTIVE, BATCH = 0, 10
TARGETS = ("Qwen/Qwen3-8B", "google/gemma-4-26B-A4B-it")
_ENGINES = 4
_LEAST_THROUGHPUT = 0.95
_FILLING = 0.25  # of a replay


@dataclass(frozen=True, slots=True)
class Throughputs:
    goodput: float  # of the interactive requests
    total: float  # prompt and output tokens a second
    output: float
    seconds: float  # until the last request had ended


@dataclass(slots=True, eq=False)
class _Asked:
    request: Request
    job: Job
    session: Session
    arrived: float


class Tenants(Simulation):
    """Half of the requests are batch. With `governed`, the gateway's queue stands before them."""

    def __init__(
        self, target: str, pool: list[Setting], slo: PercentileSLO, governed: bool, seed: int = 0
    ) -> None:
        super().__init__(target, pool, seed=seed)
        self.slo, self.met, self.sent = slo, 0, 0  # of the interactive requests
        self._coin = Random(f"tenants {seed}")
        self._queue: FairQueue[_Asked] = FairQueue()
        self._calls: dict[str, _Asked] = {}
        if governed:
            self.router.rooms.configure([slo])
            self.every(POLL, self._advance)

    def overload(self, trace: Trace, rate_scale: float) -> Throughputs:
        """Tokens are counted once the engines have filled, and until requests stop arriving."""
        seconds, counts = trace.seconds / rate_scale, list[tuple[int, int]]()

        def count() -> None:
            prompts = sum(each.model.totals(self.now).prompt_tokens for each in self.slots.values())
            counts.append((self._tokens(), prompts))

        self.after(_FILLING * seconds, count)
        self.after(seconds, count)
        self.replay(trace, rate_scale)
        output, prompts = ((b - a) / (1 - _FILLING) / seconds for a, b in zip(*counts, strict=True))
        return Throughputs(self.met / self.sent, output + prompts, output, self.now)

    def _submit(self, request: Request, job: Job, session: Session, returns: bool) -> None:
        priority = self._coin.choice((INTERACTIVE, BATCH))
        self.sent += priority == INTERACTIVE
        call = _Asked(msgspec.structs.replace(request, priority=priority), job, session, self.now)
        self._calls[request.id] = call
        self._queue.add(call, priority, None)
        self._advance()

    def _advance(self) -> None:
        while turn := next(self._turns(), None):
            self._queue.serve(turn, turn.request.prompt_tokens)
            self._queue.discard(turn)

    def _turns(self) -> Iterator[_Asked]:
        """As `Dispatcher.advance`."""
        rooms, every, refused = self.router.rooms, self._candidates, set()
        for call, owed in self._queue.in_order():
            leads = rooms.leads(call.request)
            if (leads or owed) in refused:
                if not owed and not leads:
                    return
                continue
            self._candidates = [
                engine
                for engine in every
                if rooms.of(engine, self.target).admits(engine, leads or owed, self.now)
            ]
            if placed := bool(self._candidates):
                super()._submit(call.request, call.job, call.session, False)
            self._candidates = every
            if placed:
                yield call
            refused.add(leads or owed)

    def _answer(self, instance: Instance, sequence: Sequence) -> None:
        super()._answer(instance, sequence)
        call, answer = self._calls.pop(sequence.owner[0].request.id), self._answers[-1]
        if call.request.priority == INTERACTIVE:
            first_token = sequence.arrived - call.arrived + answer.first_token
            self.met += self.slo.is_met(first_token, answer.per_token)
        self._advance()


def capacity(trace: Trace, target: str, pool: list[Setting]) -> float:
    """The scale of a trace's rate that the pool serves when it always has requests waiting."""
    rough = trace.seconds / Simulation(target, pool, policy="least_load").replay(trace, 1e3).seconds
    served = (
        Tenants(target, pool, PercentileSLO(""), governed=False).overload(trace, 1.5 * rough).total
    )
    tokens = sum(each.prompt_tokens + each.output_tokens for each in trace.arrivals())
    return served * trace.seconds / tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("traces", nargs="+", metavar="TRACE:TTFT:TPOT")
    add("--targets", nargs="+", default=TARGETS)
    add("--pools", nargs="+", default=["uniform", "mixed"], choices=["uniform", "mixed"])
    add("--requests", type=int, default=20_000, help="from the start of each trace")
    add("--load", type=float, default=1.3, help="times the pool's capacity")
    add("--seed", type=int, default=0)
    flags, missed = parser.parse_args(), False
    print("| trace | SLO | target | pool | goodput without | with | total | output | whole |")
    print("|---|---|---|---|--:|--:|--:|--:|--:|")
    for given, target, name in product(flags.traces, flags.targets, flags.pools):
        path, ttft, tpot = given.rsplit(":", 2)
        trace, pool = read_trace(Path(path), flags.requests), getattr(pools, name)(target, _ENGINES)
        slo = PercentileSLO("interactive", float(ttft), float(tpot), priorities=(INTERACTIVE,))
        scale = flags.load * capacity(trace, target, pool)
        before, after = (
            Tenants(target, pool, slo, governed, flags.seed).overload(trace, scale)
            for governed in (False, True)
        )
        total, output = after.total / before.total, after.output / before.output
        cells = [Path(path).stem, f"{ttft} s, {tpot} s", target.partition("/")[2], name]
        cells += [f"{before.goodput:.1%}", f"{after.goodput:.1%}", f"{total:.3f}", f"{output:.3f}"]
        print(f"| {' | '.join(cells)} | {before.seconds / after.seconds:.3f} |", flush=True)
        missed |= after.goodput < slo.percentile / 100 or total < _LEAST_THROUGHPUT
    sys.exit(missed)


if __name__ == "__main__":
    main()
