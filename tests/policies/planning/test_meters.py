"""What the planner measures of a simulated pool, against what is true of it."""

import pytest
from msgspec.structs import replace

from engines.simulator.profiles import profile
from engines.simulator.simulation import Simulation
from policies.planning.evidence import HORIZON, Memory
from policies.planning.meters import Meters
from policies.requests import Label, Source
from tests.support.situations import DENSE, GEMMA, PLAIN, evidence, mtp


def metered(engines=1, users=8, target=GEMMA, **options):
    run = Simulation(target, [mtp(3)] * engines, users=users, **options)
    meters = Meters(run.router)
    return run, lambda: meters.evidence(dict.fromkeys(run.slots, mtp(3)))


@pytest.mark.parametrize("source", [Source.REPLY, Source.CHUNKS, Source.COUNTERS])
def test_evidence_gives_the_true_speed_whatever_the_replies_carry(source):
    run, found = metered(source=source)
    run.run(100)
    result = run.run(500).tokens_per_second
    seen = found()[-1]
    steps = [1 / each.tokens_per_step for each in seen.workloads.values()]
    assert seen.batch / seen.step / (sum(steps) / 4) == pytest.approx(result, rel=0.05)
    truth = profile(GEMMA, mtp(3)).tokens_per_step(Label("math"))
    assert seen.workloads["math"].tokens_per_step == pytest.approx(truth, rel=0.1)


def test_each_load_that_an_engine_has_run_at_is_measured_apart():
    run, found = metered(users=2)
    run.run(60)
    run.set_users(64)
    run.run(300)
    busy, quiet = (max(found(), key=lambda e: e.requests * ((e.batch > 8) == b)) for b in (1, 0))
    assert (round(quiet.batch), round(busy.batch / 4)) == (2, 16) and busy.step > 1.5 * quiet.step


def test_an_engine_that_the_router_avoids_is_measured_from_its_first_requests_at_any_load():
    run = Simulation(GEMMA, [PLAIN, *[mtp(3)] * 3], users=16)
    meters = Meters(run.router)
    while meters.answered("engine-0") < 7:
        run.run(1)
    (seen,) = meters.evidence({"engine-0": PLAIN})
    truth = profile(GEMMA, PLAIN).step_time(seen.batch, seen.batch * seen.context, stairs=False)
    assert seen.step == pytest.approx(truth, rel=0.15)


def test_one_slow_engine_is_not_held_against_its_setting():
    run, found = metered(engines=3, users=24, target=DENSE, policy="least_load")
    run.run(300)
    usual = found()[-1].step
    run.slots["engine-0"].model.slowdown = 3
    run.run(500)
    assert run.router.engines["engine-0"].warnings
    assert found()[-1].step == pytest.approx(usual, rel=0.05)


def test_an_absurd_reply_does_no_lasting_harm_and_old_requests_fade():
    run, found = metered()
    seen = []
    run.router.listeners.append(seen.append)
    run.run(200)
    usual, add = found()[-1].step, run.router.listeners[0]
    add(replace(seen[-1], seconds=9e5))
    assert found()[-1].step == pytest.approx(usual, rel=0.06)
    for each in seen * (4 * HORIZON // len(seen)):
        add(replace(each, seconds=2 * each.seconds))
    assert found()[-1].step == pytest.approx(2 * usual, rel=0.02) and found()[-1].requests < HORIZON


def test_a_few_new_requests_do_not_replace_many_old_ones_at_the_same_load():
    memory, old = Memory(), evidence(PLAIN, 8)
    memory.learn([old, evidence(PLAIN, 8.2, requests=6), other := evidence(PLAIN, 32, requests=6)])
    assert memory.evidence == [old, other]
    memory.learn([new := evidence(PLAIN, 8.2, requests=200)])
    assert memory.evidence == [other, new]
