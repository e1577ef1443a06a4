"""Advice where the pool is too small, and advice from counters alone."""

from dataclasses import replace

import pytest

from engines.simulator.simulation import Simulation
from policies.accounting.work import Work
from policies.planning import capacity
from policies.planning.counters import advise_length
from policies.planning.forecasts import SLO
from policies.planning.plans import Plan
from policies.settings import INFERRED, Setting
from tests.support.situations import DENSE, PLAIN, evidence, mtp, situation

CANDIDATES = [PLAIN, *map(mtp, range(1, 6))]


def full(load, **changes):
    seen = [evidence(each, 16, DENSE, batch_limit=16) for each in (PLAIN, mtp(1), mtp(4))]
    return situation([mtp(4)] * 3, CANDIDATES, load, seen, DENSE, **changes)


@pytest.mark.parametrize(("slo", "lacking"), [(SLO(), 4), (SLO(ttft=0.5), 4)])
def test_an_overloaded_pool_is_told_how_many_engines_it_lacks_and_keeps_its_throughput(
    slo, lacking
):
    advice = capacity.advise(full(112, slo=slo), 0.02, None)
    assert advice.summary.startswith(f"The pool is short of capacity, by about {lacking} engines.")
    assert advice.gain >= 1 and PLAIN not in advice.pool
    grown = full(112, slo=slo)
    grown = replace(grown, engines=(grown.engines * 3)[: 3 + advice.lacking])
    assert Plan(grown).best.excess < 1.03
    assert not capacity.advise(grown, 0.02, None).lacking


def test_an_slo_that_no_pool_meets_is_set_aside():
    advice = capacity.advise(full(24, slo=SLO(ttft=1e-4)), 0.02, None)
    assert advice.summary.startswith("The SLO is out of reach.")
    assert (advice.confident, advice.lacking, advice.gain >= 1) == (False, 0, True)


def test_a_pool_that_is_uniform_already_is_not_told_to_become_so():
    for pool, words in (([mtp(1)] * 2, "on every engine"), ([mtp(1), PLAIN], "all the same")):
        known = situation(pool, [mtp(4)], 8, [mtp(4)], DENSE)
        assert words in capacity.advise(known, 0.02, None).summary


def counted(setting, users):
    run = Simulation(DENSE, [setting], users=users, learning=False, policy="least_load")
    run.run(seconds=10)
    before = run.slots["engine-0"].model.totals(run.now)
    speed = run.run(seconds=60).tokens_per_second
    return [Work.between(before, run.slots["engine-0"].model.totals(run.now), 60)], speed


@pytest.mark.parametrize(
    ("setting", "users", "direction"),
    [(mtp(1), 4, "longer"), (Setting("dflash", 15), 200, "shorter")],
)
def test_counters_alone_show_which_way_the_length_should_go(setting, users, direction):
    works, speed = counted(setting, users)
    unnamed = Setting(INFERRED, setting.length)
    found = advise_length(unnamed, {unnamed: works})
    assert (found.direction, found.probability > 0.5) == (direction, True)
    assert counted(replace(setting, length=found.advice.pool[0].length), users)[1] > 1.05 * speed


def test_a_second_length_brings_the_promise_near_the_truth():
    runs = {each: counted(each, 32) for each in (mtp(1), mtp(3))}
    found = advise_length(mtp(1), {setting: works for setting, (works, _) in runs.items()})
    truth = counted(found.advice.pool[0], 32)[1] / runs[mtp(1)][1]
    assert (found.advice.gain, found.advice.confident) == (pytest.approx(truth, rel=0.05), True)
    assert advise_length(mtp(2), {mtp(2): [Work()]}).direction == "unknown"
