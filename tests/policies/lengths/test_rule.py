import json
from math import isfinite
from random import Random
from statistics import fmean, mode

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from policies.lengths.control import LengthControl
from policies.lengths.rule import LengthRule, StepResult, draft_lengths
from tests.support.toy_engine import ToyEngine, dense, experts


def stair(batch, drafts):
    """Lengths 1 to 4 all cost the same, and more than length 0 by more than length 1 gains."""
    return 0.01 if not drafts else 0.019 if drafts <= 4 else 0.05


@pytest.mark.parametrize("curve", [dense, experts])
@pytest.mark.parametrize("batch", [1, 16, 128])
def test_it_finds_the_best_length_whatever_the_curve(curve, batch):
    engine = ToyEngine(curve, batch=batch, lag=1)
    engine.run(300)
    assert engine.share_of_best(engine.run(600)) > 0.97


@pytest.mark.parametrize("seed", range(4))
def test_it_finds_a_best_length_that_lies_at_a_cliff_and_beyond_a_dip(seed):
    engine = ToyEngine(stair, batch=8, lag=1, rng=Random(seed))
    assert mode(engine.run(3000)[2700:]) == 4


def test_a_step_that_costs_the_same_at_every_length_gets_the_longest():
    engine = ToyEngine(lambda batch, drafts: 0.05, batch=64, noise=0.0, acceptance=(0.85,))
    assert mode(engine.run(100)[50:]) == 7


def test_the_length_follows_the_load():
    engine = ToyEngine(dense, batch=4)
    assert mode(engine.run(400)[200:]) >= 4
    engine.batch = 256
    lengths = engine.run(140)[60:]
    assert mode(lengths) == 0
    assert engine.share_of_best(lengths) > 0.97


def test_a_batch_that_is_draining_is_spared_the_tries():
    engine = ToyEngine(lambda batch, drafts: 0.02 * (1 + 0.1 * drafts), batch=256, noise=0.0)
    engine.run(200)
    rule, tries = engine.control.rule, []
    for step in range(120):
        tries.append(rule.choose(round(256 * 0.98**step), 500) != rule.best)
    assert not any(tries[16:])
    assert any(rule.choose(23, 500) != rule.best for _ in range(24))


def test_it_finds_its_way_back_from_length_0():
    engine = ToyEngine(dense, batch=48, acceptance=(0.02,))
    engine.curve = lambda batch, drafts: 0.005 * (1 + 0.2 * drafts)
    lengths = engine.run(900)[300:]
    assert lengths.count(0) > 0.9 * len(lengths)
    engine.acceptance = (0.9,)
    assert engine.share_of_best(engine.run(700)[400:]) > 0.97


def test_hints_set_the_length_before_any_draft_is_verified():
    def first_length(hint):
        engine = ToyEngine(lambda batch, drafts: 0.005 * (1 + 0.15 * drafts), batch=4)
        engine.run(400)
        rule = engine.control.rule
        for name in range(100):
            rule.leave(name)
        rule.join("new", hint)
        rule.choose(4, 500)
        return rule.best

    assert first_length(0.05) == 0
    assert first_length(0.95) >= 6


@pytest.mark.parametrize("batch", [8, 16])
@pytest.mark.parametrize(("before", "accepted", "expected"), [(0.97, 1, 1.25), (0.1, 3, 1.75)])
def test_a_new_batch_without_hints_outweighs_the_last_within_a_few_steps(
    batch, before, accepted, expected
):
    engine = ToyEngine(lambda batch, drafts: 0.01, batch=batch, acceptance=(before,))
    engine.run(400)
    rule = engine.control.rule
    for name in range(2000):
        rule.leave(name)
    for name in range(batch):
        rule.join(f"new {name}")
    rule.skip()
    outcomes = {(1, 1): batch * accepted // 4, (1, 0): batch * (4 - accepted) // 4}
    for _ in range(9):
        rule.observe(StepResult(0.01, rule.choose(batch, 500, allowed=(1,)), outcomes, 500))
    assert rule.acceptance_lengths[1] == pytest.approx(expected, abs=0.06)


def test_a_machine_that_changes_speed_is_not_taken_for_a_better_length():
    engine, lengths = ToyEngine(dense, batch=64), []
    engine.run(300)
    for speed in [0.5, 1.0, 2.0, 0.7] * 3:
        engine.speed = speed
        lengths += engine.run(50)
    assert engine.share_of_best(lengths) > 0.97


def test_prefill_in_every_step_is_not_charged_to_the_drafts():
    engine = ToyEngine(dense, batch=100, prompt=400)
    engine.run(400)
    assert engine.share_of_best(engine.run(300)) > 0.97
    rule = engine.control.rule
    assert rule.step_times()[rule.best] == pytest.approx(dense(100, rule.best), rel=0.1)


def test_a_drafter_that_seldom_drafts_is_charged_only_when_it_does():
    engine = ToyEngine(dense, batch=128, drafted_share=0.1, acceptance=(0.8,))
    engine.run(200)
    assert engine.share_of_best(engine.run(300)) > 0.97


def slow_request_tpot(options):
    """One request in four drafts badly, and so pays for the long drafts of the others."""
    engine = ToyEngine(batch=32, acceptance=(0.95, 0.95, 0.95, 0.2))
    engine.curve = lambda batch, drafts: 0.01 * (1 + 0.1 * drafts)
    engine.control.configure(options)
    lengths = engine.run(700)[300:]
    tpots = [engine.curve(32, k) / sum(0.2**n for n in range(k + 1)) for k in lengths]
    return fmean(tpots), fmean(lengths)


def test_a_tpot_limit_holds_for_the_slow_requests_and_costs_no_more_than_it_must():
    assert slow_request_tpot({})[0] > 0.013
    tpot, length = slow_request_tpot({"tpot_limit": 0.0115})
    assert tpot <= 0.0115 * 1.02  # the slow requests' acceptance is itself an estimate
    assert length > 2.5


@pytest.mark.parametrize("options", [{"objective": "latency"}, {"tpot_limit": 0.001}])
def test_latency_or_a_limit_out_of_reach_gives_slow_requests_their_best(options):
    assert slow_request_tpot(options)[0] < 0.0097  # 0.0092 at length 1


def test_only_allowed_lengths_are_chosen():
    rule = LengthRule(draft_lengths(7))
    assert {rule.choose(8, 500, allowed=(0, 2)) for _ in range(50)} <= {0, 2}


def test_a_pin_holds_from_the_next_step_until_it_is_released():
    engine = ToyEngine(dense, batch=4)
    engine.run(300)
    engine.control.configure({"length": 1})
    assert set(engine.run(50)) == {1}
    assert engine.control.status() | {"lengths": []} == {
        "mode": "pinned",
        "reason": None,
        "mean": 1.0,
        "longest": 7,
        "pinned": 1,
        "objective": "throughput",
        "tpot_limit": None,
        "draft_latency": None,
        "lengths": [],
    }
    engine.control.configure({"length": None})
    assert engine.share_of_best(engine.run(50)) > 0.95


def test_requests_that_end_under_a_pin_are_not_taken_for_short_answers():
    engine = ToyEngine(lambda batch, drafts: 0.01 * (1 + 0.3 * drafts), batch=8, acceptance=(0.97,))
    assert mode(engine.run(400)[300:]) == 7
    engine.control.configure({"length": 0})
    engine.run(20_000)
    engine.control.configure({"length": None})
    assert mode(engine.run(60)) == 7


def test_draft_latency_is_measured_against_length_0():
    engine = ToyEngine(experts, batch=4)
    engine.run(2000)
    true = experts(4, engine.control.rule.best) - experts(4, 0)
    assert engine.control.status()["draft_latency"] == pytest.approx(true, rel=0.15)


@pytest.mark.parametrize(
    "options",
    [
        *({"length": length} for length in (8, 16, -1, 2.0, True, "3", [3])),
        *({"length": 3, "tpot_limit": limit} for limit in (0, float("nan"), "1", True)),
        {"length": 3, "objective": ["latency"]},
        {"lenght": 3},
    ],
)
def test_bad_options_are_refused_and_change_nothing(options):
    control = LengthControl(draft_lengths(15))
    before = control.status()
    with pytest.raises(ValueError, match=list(options)[-1]):
        control.configure(options)
    assert control.status() == before


def test_a_position_that_a_large_batch_wrote_off_comes_back_with_other_traffic():
    engine = ToyEngine(dense, acceptance=(0.75, 0.75, 0.0), batch=256)
    engine.run(300)
    engine.acceptance, engine.batch = (0.75,), 8
    assert engine.share_of_best(engine.run(700)[500:]) > 0.95


steps = st.tuples(
    st.floats(0, 1e4),
    st.integers(0, 1024),
    st.floats(0, 1),
    st.floats(0, 1e6),
    st.integers(0, 100_000),
    st.integers(1, 30),
)


@settings(max_examples=25, phases=[Phase.explicit, Phase.generate], derandomize=True)
@given(st.lists(steps, max_size=8))
@example([(0.057, 11, 0, 0, 96562, 2), (0.897, 7, 0, 0, 24719, 21), (50.1, 8, 0.16, 0, 77, 5)])
def test_no_run_of_odd_steps_breaks_it_or_misleads_it_for_long(odd):
    engine = ToyEngine(dense, batch=8)
    control, verified = engine.control, 0
    for seconds, batch, share, context, prefill, times in odd:
        for _ in range(times):
            length = control.choose(batch, context)
            outcomes = {(verified, int(share * verified)): batch} if batch else {}
            control.observe(StepResult(seconds, length, outcomes, context, prefill))
            verified = length
    json.dumps(control.status(), allow_nan=False)
    control.rule.skip()
    lengths = engine.run(700)
    assert all(map(isfinite, control.rule.step_times().values()))
    assert engine.share_of_best(lengths[500:]) > 0.9
