"""The speedup against simulated pools whose true one is measured by an all-plain run."""

from dataclasses import replace
from functools import cache

import pytest

from engines.simulator.books import Books
from engines.simulator.simulation import Simulation
from engines.simulator.traffic import LabelledPrompt, Traffic
from policies.accounting import ledger
from policies.accounting.comparisons import BaselineKind
from policies.accounting.holdout import Holdout
from policies.accounting.ledger import Answers, apportion
from policies.accounting.work import Totals, Work
from policies.lengths.control import LengthControl
from policies.lengths.rule import StepResult
from policies.requests import CHAT, Acceptance, Label
from policies.settings import Setting

TARGET = "google/gemma-4-31B-it"
PLAIN, BEST, LIVE = Setting(), Setting("dflash", 7), Setting("dflash", 7, live=True)


def long_prompts():
    return Traffic([LabelledPrompt(Label(CHAT), Label(CHAT), 6000)])


@cache
def plain_speed(engines, users, long=False):
    traffic = long_prompts() if long else None
    run = Simulation(TARGET, [PLAIN] * engines, traffic, users=users, policy="least_load")
    run.run(seconds=30)
    return run.run(seconds=120).tokens_per_second


def started(pool, users=24, policy="adaptive", **options):
    run = Simulation(TARGET, pool, users=users, policy=policy)
    books = Books(run, **options)
    run.run(seconds=60)
    return run, books


def stretch(run, books, seconds=60):
    books.entry.clear()
    return run.run(seconds=seconds), ledger.speedup(books.entry)


def test_a_holdout_measures_the_speedup_on_a_small_share_and_states_its_cost():
    run, books = started([PLAIN, BEST, BEST], holdout=Holdout(0.1, spell=18))
    stats, found = stretch(run, books, 120)
    truth = stats.tokens_per_second / plain_speed(3, 24)
    assert (found.basis, found.baseline) == ("measured", BaselineKind.PLAIN)
    assert found.low < truth < found.high < 1.1 * found.low
    assert 0.03 < stats.weights()["engine-0"] < 0.12
    held, cost = books.entry[ledger.HELD_OUT], books.entry[ledger.HOLDOUT_COST]
    assert 0.3 * held < cost < 0.7 * held


def test_spells_at_length_0_are_named_and_their_slowness_is_not_claimed():
    run, books = started([LIVE, LIVE], users=16, holdout=Holdout(0.25, spell=30))
    stats, found = stretch(run, books)
    assert (found.basis, found.baseline) == ("measured", BaselineKind.LENGTH_0)
    assert min(stats.weights().values()) > 0.3  # an engine is not starved after its spell
    assert found.value == pytest.approx(stats.tokens_per_second / plain_speed(2, 16), rel=0.05)
    assert all(
        slot.model.control.mean > 0
        for slot in run.slots.values()
        if slot.model.control.pinned is None
    )


@pytest.mark.parametrize(
    ("setting", "published", "source"),
    [(BEST, True, BaselineKind.PUBLISHED), (BEST, False, None), (Setting("ngram", 3), True, None)],
)
def test_with_no_plain_engine_only_a_published_drafter_has_an_estimate(setting, published, source):
    stats, found = stretch(*started([setting], users=8, published=published))
    assert (found.baseline, found.basis) == (source, "estimated" if source else "unknown")
    if source:
        assert found.low < stats.tokens_per_second / plain_speed(1, 8) < found.high


@pytest.mark.parametrize(("engine", "slowdown"), [("engine-1", 3), ("engine-0", 1.45)])
def test_a_slow_engine_moves_the_speedup_only_as_it_moves_throughput(engine, slowdown):
    run, books = started([PLAIN, BEST, BEST, BEST], users=32, published=True)
    run.slots[engine].model.slowdown = slowdown
    run.run(seconds=30)
    stats, found = stretch(run, books)
    assert found.value == pytest.approx(stats.tokens_per_second / plain_speed(4, 32), rel=0.07)
    slow = books.comparer.baselines[BaselineKind.PLAIN].slow
    assert slow == ({"engine-0": pytest.approx(1.45, rel=0.1)} if engine == "engine-0" else {})
    run.slots[engine].model.slowdown = 1
    run.run(seconds=60)
    assert not books.comparer.baselines[BaselineKind.PLAIN].slow


def test_the_speedup_falls_with_a_shift_to_long_prompts():
    run, books = started([PLAIN, BEST, BEST], published=True)
    _, before = stretch(run, books, 30)
    run.traffic = long_prompts()
    run.run(seconds=18)
    stats, found = stretch(run, books, 90)
    truth = stats.tokens_per_second / plain_speed(3, 24, long=True)
    assert found.value == pytest.approx(truth, rel=0.08)
    assert found.high < before.low


def test_a_plain_pool_saves_exactly_nothing():
    _, found = stretch(*started([PLAIN, PLAIN], users=5), 12)
    assert (found.value, found.low, found.high) == (1, 1, 1)


def test_workloads_share_a_speedup_by_their_tokens_and_not_their_first_tokens():
    parts = {"quick": Answers(100, 1, 0), "slow": Answers(100, 2, 0), "long": Answers(1, 1, 0.99)}
    factors = apportion(2.0, parts)
    assert factors["quick"] == pytest.approx(2 * factors["slow"])
    assert 2 * factors["long"] == pytest.approx(1, abs=0.05)
    assert sum(factors[name] * each.seconds for name, each in parts.items()) == pytest.approx(4)


def test_work_needs_no_histograms_and_is_void_across_a_restart():
    before = Totals(running=4, acceptance=Acceptance(0, 0, 0, (0, 0)))
    after = Totals(running=4, generated=1000, acceptance=Acceptance(400, 800, 600, (360, 240)))
    work = Work.between(before, after, 2.0)
    assert (work.tokens_per_step, work.step_time, work.per_position) == (2.5, 0.02, [0.9, 0.6])
    assert Work.between(after, replace(after, generated=5), 2.0) is None


def test_spells_take_their_share_of_the_time_and_take_turns():
    spells = [Holdout(0.05, 60).at(now, ["b", "a"], 4) for now in range(3000)]
    assert [each.engine for each in spells if each].count("a") == 300
    assert sum(map(bool, spells)) / 4 == 0.05 * 3000


def test_a_pin_with_seconds_lapses_and_an_operators_pin_does_not():
    control, step = LengthControl([0, 2]), StepResult(1.0, 0, {(0, 0): 1}, 100, 0)
    for options, left in (({"length": 0, "seconds": 2}, None), ({"length": 2}, 2)):
        control.configure({"length": 0, "seconds": 2})
        control.configure(options)
        for _ in range(3):
            control.observe(step)
        assert control.pinned == left
    with pytest.raises(ValueError, match="seconds"):
        control.configure({"length": 0, "seconds": "1"})
