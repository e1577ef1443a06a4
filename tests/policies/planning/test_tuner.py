"""The tuner's decisions, on exact evidence and a clock that the test moves."""

from dataclasses import replace

import pytest

from policies.planning.evidence import FAILURES_LAST, Memory
from policies.planning.forecasts import SLO
from policies.planning.plans import Plan
from policies.planning.tuner import Action, Limits, Tuner
from policies.settings import Setting
from tests.support.situations import DENSE, PLAIN, evidence, mtp, situation

COOLDOWN = Limits().cooldown


class Driver:
    """Each look comes a cool-down after the last, with enough new requests."""

    def __init__(self, **limits):
        self.tuner, self.now, self.answered = Tuner(Memory(), Limits(**limits)), 0.0, 0

    def look(self, seen, after=COOLDOWN, requests=1000, load=None):
        self.now += after
        self.answered += requests
        engines = tuple(replace(engine, answered=self.answered) for engine in seen.engines)
        return self.tuner.look(replace(seen, engines=engines), load or seen.usage.load, self.now)

    def start(self, seen):
        """Begin a trial, and return the pool with the candidate in it."""
        (decision,) = self.look(seen)
        assert decision.action is Action.TRY
        self.tuner.started(self.now)
        return [decision.after if p.name == decision.engine else p.setting for p in seen.engines]


def changed(seen, index, **changes):
    engines = list(seen.engines)
    engines[index] = replace(engines[index], **changes)
    return replace(seen, engines=tuple(engines))


def test_a_candidate_that_wins_is_kept_with_its_evidence_and_then_spread_after_a_cool_down():
    driver = Driver()
    pool = driver.start(situation([PLAIN] * 4, [mtp(4)], 128))
    during = situation(pool, load=128)
    (verdict,) = driver.look(during)
    assert (verdict.action, verdict.before, verdict.after) == (Action.KEEP, PLAIN, mtp(4))
    speeds = verdict.evidence["tokens_per_second_at_like_load"]
    assert speeds["mtp-4"] > 2 * speeds["plain"]
    assert driver.look(during, after=COOLDOWN - 1) == []
    (spread,) = driver.look(during, after=1)
    assert (spread.action, spread.before, spread.after) == (Action.TRY, PLAIN, mtp(4))


def test_a_candidate_that_loses_is_rolled_back_and_not_tried_again():
    driver, slow = Driver(), evidence(mtp(4), 32, slower=8)
    pool = driver.start(situation([PLAIN] * 4, [mtp(4)], 128))
    (verdict,) = driver.look(situation(pool, load=128, seen=[slow]))
    assert (verdict.action, verdict.after) == (Action.ROLL_BACK, PLAIN)
    driver.tuner.started(driver.now)
    after = situation([PLAIN] * 4, [mtp(4)], 128, [slow])
    assert [driver.look(after, after=86400) for _ in range(3)] == [[], [], []]


def test_a_difference_within_the_error_of_measurement_decides_nothing():
    def verdict(slower, engines=4):
        driver, other = Driver(), Setting("mtp", 4, "other")
        pool = driver.start(situation([mtp(4)] * engines, [other], 32 * engines))
        seen = evidence(other, 32, slower=slower)
        return driver, situation(pool, [mtp(4)], 32 * engines, [seen])

    driver, tie = verdict(1.02)
    (kept,) = driver.look(tie)
    least, most = kept.evidence["gain_range"]
    assert kept.action is Action.KEEP and "within the error" in kept.reason
    assert least < kept.evidence["gain"] < 1 < most
    driver, hardly_faster = verdict(0.99)
    assert driver.look(hardly_faster)[0].action is Action.KEEP and driver.look(hardly_faster) == []
    driver, one_of_many = verdict(1.1, engines=64)
    assert driver.look(one_of_many)[0].action is Action.ROLL_BACK


def test_a_trial_promises_its_own_part_of_the_gain_and_nothing_for_an_unknown_drafter():
    assert Driver().look(situation([PLAIN] * 4, [mtp(4)], 128))[0].evidence["expected_gain"] is None
    driver = Driver()
    (trial,) = driver.look(situation([PLAIN] * 4, [mtp(4)], 128, [mtp(4)]))
    driver.tuner.started(driver.now)
    pool = [mtp(4) if f"e{at}" == trial.engine else PLAIN for at in range(4)]
    (verdict,) = driver.look(situation(pool, load=128))
    assert trial.evidence["expected_gain"] == pytest.approx(verdict.evidence["gain"], abs=0.01)


def test_a_loser_goes_straight_on_to_the_next_trial_and_still_rolls_back_to_the_first_setting():
    driver, dflash = Driver(), Setting("dflash", 7)
    pool = driver.start(situation([PLAIN] * 4, [mtp(4), dflash], 128))
    lost, onward = driver.look(situation(pool, [dflash], 128, [evidence(mtp(4), 32, slower=8)]))
    assert (lost.action, lost.restarts) == (Action.REJECT, False)
    assert (onward.engine, onward.before, onward.after) == (lost.engine, mtp(4), dflash)
    assert driver.tuner.failed("it did not start", driver.now)[0].after == PLAIN


def test_nothing_else_starts_while_an_engine_restarts_or_has_answered_too_little():
    driver, before = Driver(), situation([PLAIN] * 4, [mtp(4)], 128)
    assert driver.look(before) and driver.look(before) == []
    driver.tuner.started(driver.now)
    driver.answered = 0
    during = situation([PLAIN] * 3 + [mtp(4)], load=128)
    assert driver.look(during, requests=50) == []
    assert driver.look(during, after=Limits().trial_timeout, requests=0)[0].action is Action.KEEP


def test_a_candidate_that_will_not_start_is_remembered_with_its_longer_lengths():
    driver, seen = Driver(), situation([PLAIN] * 4, [mtp(2), mtp(4), mtp(5)], 128)
    assert driver.look(seen)[0].after == mtp(4)
    (back,) = driver.tuner.failed("it did not start", driver.now)
    assert (back.action, back.after) == (Action.ROLL_BACK, PLAIN)
    driver.tuner.started(driver.now)
    assert driver.look(seen)[0].after == mtp(2)
    driver.tuner.failed("it did not start", driver.now)
    driver.tuner.started(driver.now)
    with_shorter = replace(seen, candidates=(mtp(1), *seen.candidates))
    assert driver.look(with_shorter) == []
    assert driver.look(with_shorter, after=FAILURES_LAST)[0].action is Action.TRY


def test_the_only_engine_is_never_restarted_nor_any_while_another_is_out():
    assert Driver().look(situation([PLAIN], [mtp(4)], 4)) == []
    driver = Driver()
    assert driver.look(changed(situation([PLAIN] * 4, [mtp(4)]), 2, serving=False)) == []
    assert "e2" in driver.tuner.waiting


def test_the_last_engine_in_service_is_not_rolled_back():
    driver = Driver()
    pool = driver.start(situation([PLAIN] * 2, [mtp(4)], 8))
    losing = situation(pool, load=8, seen=[evidence(mtp(4), 4, slower=8)])
    assert driver.look(changed(losing, pool.index(PLAIN), serving=False)) == []
    assert driver.look(losing)[0].action is Action.ROLL_BACK


def test_an_engine_that_may_not_change_is_left_alone():
    seen = changed(situation([PLAIN] * 2, [mtp(4)], 8), 1, changeable=False)
    assert Driver().look(seen)[0].engine == "e0"


def test_no_trial_starts_while_the_others_could_not_carry_the_load():
    driver = Driver()
    seen = situation([PLAIN] * 4, [mtp(4)], 128, [evidence(PLAIN, 32, batch_limit=40)])
    assert driver.look(seen) == [] and "room for 120" in driver.tuner.waiting
    assert driver.look(seen, load=100)[0].action is Action.TRY


def test_no_trial_starts_if_the_others_would_go_over_an_slo():
    seen = situation([PLAIN] * 4, [mtp(4)], 512)
    driver, tight = Driver(), SLO(tpot=Plan(seen).present.tpot * 1.02)
    assert driver.look(replace(seen, slo=tight)) == [] and "SLO" in driver.tuner.waiting


def test_a_gain_must_repay_its_restarts():
    seen = situation([mtp(2)] * 4, [mtp(4)], 128, [mtp(4)])
    assert Driver(payback_time=120).look(seen) == []
    assert Driver().look(seen)[0].after == mtp(4)


def test_without_traffic_nothing_is_tried():
    assert Driver().look(situation([PLAIN] * 4, [mtp(4)]), requests=5) == []


def test_a_settled_pool_follows_a_change_only_if_it_lasts():
    driver = Driver()
    calm, busy = (situation([mtp(5)] * 4, [mtp(2)], load, [mtp(2)], DENSE) for load in (8, 1000))
    assert [driver.look(seen) for seen in (calm, busy, calm, busy)] == [[]] * 4
    assert driver.look(busy)[0].after == mtp(2)


def test_a_newly_trained_drafter_gets_a_trial_in_a_settled_pool():
    driver, seen = Driver(), situation([mtp(4)] * 4, load=128)
    assert driver.look(seen) == [] and driver.tuner.is_settled
    trained = Setting("mtp", 4, "/models/trained")
    (trial,) = driver.look(replace(seen, candidates=(mtp(4), trained)))
    assert trial.after == trained and "/models/trained" in trial.reason
