"""The CPU time that routing costs: `python -m loadtests.routing_speed`."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

from policies.estimation.engines import Engine
from policies.prefixes import measure_prompt
from policies.requests import WORKLOADS, Acceptance, Outcome, Request, Source
from policies.routing.placements import Placement
from policies.routing.router import Router
from policies.settings import Setting

REQUESTS = 100  # a round
WARM_UP = 3000
ROUNDS = 100  # the quickest is reported: the others were disturbed


def _least_microseconds(work: Callable[[], object], times: int) -> float:
    rounds = []
    for _ in range(ROUNDS):
        start = time.process_time()
        for _ in range(times):
            work()
        rounds.append(time.process_time() - start)
    return min(rounds) / times * 1e6


def router_time(engine_count: int, policy: str) -> float:
    """Microseconds for route, finish and learn, with eight requests in flight on each engine."""
    rng = Random(0)
    router = Router(rng, policy)
    engines = [Engine(f"e{i}", f"s{i % 4}", Setting("mtp", 3)) for i in range(engine_count)]
    for engine in engines:
        router.add(engine)
    counts = Acceptance(100, 300, 150, (80, 50, 20))
    outcomes = [
        Outcome(251, 1.1, Source.REPLY, 100, counts, 500, 0, 0.0, 0.1, rng.uniform(0.95, 1.05))
        for _ in range(64)
    ]
    requests = deque(
        Request(str(i), "m", WORKLOADS[i % 4], prompt_tokens=500, prefixes=((1, 100), (i + 2, 500)))
        for i in range(WARM_UP + REQUESTS * ROUNDS)
    )
    running: deque[Placement] = deque()

    def one() -> None:
        now = -len(requests) / 100
        placement = router.route(requests.popleft(), engines, now)
        assert placement
        running.append(placement)
        if len(running) > 8 * engine_count:
            observation = router.finish(running.popleft(), outcomes[len(requests) % 64], now)
            assert observation
            router.learn(observation, now)

    for _ in range(WARM_UP):
        one()
    return _least_microseconds(one, REQUESTS)


def _conversation(messages: int, characters: int) -> dict[str, Any]:
    text = ("lorem ipsum " * characters)[: characters // messages]
    roles = ("user", "assistant")
    return {
        "model": "m",
        "messages": [{"role": roles[index % 2], "content": text} for index in range(messages)],
    }


def main() -> None:
    print("| work | µs of CPU |\n|---|---|")
    for policy in ("adaptive", "least_load"):
        for engines in (4, 64):
            spent = router_time(engines, policy)
            print(f"| route, finish and learn: `{policy}`, {engines} engines | {spent:.0f} |")
    for messages, size in ((3, 2_000), (1, 200_000), (201, 200_000)):
        spent = _least_microseconds(partial(measure_prompt, _conversation(messages, size)), 50)
        print(f"| measure a prompt: {size // 1000} KB, messages: {messages} | {spent:.0f} |")


if __name__ == "__main__":
    main()
