"""The overhead benchmark measures a gateway that is doing all of its work."""

from random import Random

import httpx

from loadtests.overhead import measures
from loadtests.overhead.paced import MODEL, paced_engines
from loadtests.peers import proxy


async def test_the_measured_requests_are_classified_routed_and_learned_from():
    with paced_engines(2) as engines, proxy("draftgate", engines, MODEL) as gateway:
        assert await measures.per_request(2000, 200)(gateway, Random(0)) > 0
        assert await measures.per_chunk(8, 2)(gateway, Random(1)) > 0
        state = httpx.get(f"{gateway.url}/admin/state", trust_env=False).json()
    learned = [
        (workload, figures)
        for engine in state["engines"]
        for workload, figures in engine["workloads"].items()
        if figures["requests"]
    ]
    assert sum(figures["requests"] for _, figures in learned) == 1 + 200 + 8  # one at the start
    assert len({workload for workload, _ in learned}) > 1
    assert all(figures["per_position"] for _, figures in learned)
