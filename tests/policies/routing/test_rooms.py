"""Useful concurrency, found on simulated engines behind the gateway's queue."""

from random import Random

import pytest

from engines.simulator.traces import Arrival, Trace
from loadtests.priorities import Tenants
from policies.admission.slos import PercentileSLO
from policies.estimation.engines import Engine
from policies.requests import Request
from policies.routing.prefills import Prefills
from policies.routing.prices import Enquiry, Price
from policies.routing.rooms import Rooms
from policies.settings import Setting

TARGET = "Qwen/Qwen3-8B"


def overloaded(tpot, governed=True):
    """One plain engine, at about 1.3 times what it can serve."""
    rng, trace, at = Random(0), Trace(), 0.0
    for _ in range(1500):
        at += rng.expovariate(10)
        trace.add(Arrival(at, rng.randint(500, 3500), rng.randint(100, 400)))
    run = Tenants(TARGET, [Setting()], PercentileSLO("chat", 2, tpot, priorities=(0,)), governed)
    served, (engine,) = run.overload(trace, 1), run.router.engines.values()
    return served, run.router.rooms.of(engine, TARGET).concurrency


def test_interactive_requests_meet_their_slo_at_little_cost_in_throughput():
    (before, _), (after, _) = overloaded(0.25, governed=False), overloaded(0.25)
    assert before.goodput < 0.5 and after.goodput >= 0.95
    assert after.total >= 0.95 * before.total


def test_a_tighter_tpot_lowers_the_concurrency_and_one_out_of_reach_does_not_stop_the_engine():
    (met, tight), (_, loose), (_, hopeless) = map(overloaded, (0.05, 0.1, 1e-4))
    assert met.goodput >= 0.95
    assert 2 < hopeless < tight < 0.7 * loose


def timed(*samples):
    prefills = Prefills()
    for at, (tokens, seconds) in enumerate(samples):
        prefills.end(prefills.add(tokens, 100.0 * at), seconds, 100.0 * at + 99)
    return prefills


def test_long_prompts_are_timed_apart_and_an_abandoned_one_leaves_no_backlog():
    prefills = timed((100, 0.1), (2000, 0.1), (100_000, 15.0))
    times = [prefills.seconds(tokens) for tokens in (100, 2000, 100_000)]
    assert times == pytest.approx([0.005, 0.1, 15])
    huge = prefills.add(10**7, 1000.0)
    assert prefills.backlog(1001.0) > 1000
    prefills.end(huge, 0.0, 1001.0)
    assert prefills.backlog(1001.0) == pytest.approx(0)


def test_routing_passes_over_a_cheaper_engine_that_would_miss_the_slo():
    rooms, engines = Rooms(), [Engine(name, name, Setting()) for name in ("slow", "busy", "fit")]
    rooms.configure([PercentileSLO("chat", 2, 0.05, models=(TARGET,), priorities=(0,))])
    rooms.of(engines[1], TARGET).prefills.until = 5.0
    blank = Price(*[0.0] * len(Price._fields))
    priced = [(blank._replace(decode=9.0 if e.name == "slow" else 2.0), e) for e in engines]

    def chosen(model=TARGET, priority=0, tick=0):
        request = Request("1", model, "chat", priority=priority)
        enquiry = Enquiry(request, 100.0, [], None, True)
        return [engine.name for _, engine in rooms.within_slo(enquiry, priced, tick, 0.0)]

    assert chosen() == ["fit"]
    assert chosen(priority=10) == chosen("other") == chosen(tick=1000) == ["slow", "busy", "fit"]
