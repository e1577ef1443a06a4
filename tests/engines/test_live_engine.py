from dataclasses import replace

import pytest

from engines.simulator.assumptions import DEFAULT
from engines.simulator.live import LiveEngine
from engines.simulator.profiles import profile
from engines.simulator.sequences import Job
from engines.simulator.simulation import Simulation
from policies.requests import MATH, Label
from policies.settings import Setting

DENSE = "google/gemma-4-31B-it"
LIVE = Setting("mtp", 4, live=True)


def alone(setting, users, **options):
    run = Simulation(DENSE, [setting], policy="least_load", learning=False, users=users, **options)
    return run, run.slots["engine-0"].model


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_pinned_at_a_length_it_runs_as_an_engine_launched_with_it(method):
    (pinned, engine), (fixed, other) = (
        alone(replace(LIVE, method=method), 16),
        alone(Setting(method, 2), 16),
    )
    engine.control.configure({"length": 2})
    assert pinned.run(150).tokens_per_second == pytest.approx(
        fixed.run(150).tokens_per_second, rel=0.01
    )
    ours, theirs = engine.counters(), other.counters()
    assert ours.acceptance.accepted == pytest.approx(theirs.acceptance.accepted, rel=0.02)
    assert (ours.length_mode, theirs.length_mode) == ("pinned", "fixed")


def test_the_length_follows_the_load():
    run, engine = alone(LIVE, 2)
    run.run(seconds=15)
    light = engine.control.rule.best
    run.set_users(200)
    run.run(seconds=30)
    assert light >= 3 > 1 >= engine.control.rule.best


def test_the_rule_hears_of_each_step_late_and_with_noise():
    engine, heard = LiveEngine(profile(DENSE, LIVE)), []
    engine.control.configure({"length": 4})
    engine.control.observe = heard.append
    engine.submit(Job(Label(MATH), 10, 1000), 0.0)
    times = [engine.step(0.0).duration for _ in range(50)]
    assert [step.seconds for step in heard] == times[:-1]
    assert max(times[1:]) > 1.05 * min(times[1:])


def test_a_cap_holds_the_batch_until_its_request_ends():
    engine = LiveEngine(profile(DENSE, LIVE))
    free = engine.submit(Job(Label(MATH), 10, 300), 0.0)
    capped = engine.submit(Job(Label(MATH), 10, 20), 0.0, hints=(None, 0))
    while engine.busy:
        engine.step(0.0)
    assert (capped.acceptance.drafted, capped.steps) == (0, 19)
    assert free.acceptance.drafted > 0


def test_every_answer_completes_through_preemptions():
    run, engine = alone(LIVE, 30, assumptions=replace(DEFAULT, kv_capacity=4000))
    run.run(50), run.set_users(0)
    run.run(seconds=600)
    assert engine.counters().preemptions > 0
    assert (engine.busy, engine.kv_used, engine.queued_tokens) == (False, 0, 0)
