"""The tuner's decisions where a candidate is tried on a canary, or waits for approval."""

from dataclasses import replace

import pytest

from policies.planning.evidence import Memory
from policies.planning.tuner import Action, Limits, Tuner
from policies.settings import Setting
from tests.support.situations import PLAIN, evidence, mtp, situation


def grouped(seen, **fields):
    return replace(seen, engines=tuple(replace(e, group="vllm", **fields) for e in seen.engines))


def new_tuner():
    return Tuner(Memory(), Limits())


@pytest.mark.parametrize("engines", [1, 3])
def test_a_single_engine_or_a_full_pool_gets_a_trial_only_with_an_extra_gpu(engines):
    load = 64 * engines
    full = situation([PLAIN] * engines, [mtp(4)], load, [evidence(PLAIN, 64, batch_limit=64)])
    assert new_tuner().look(grouped(full), load, 0) == []
    (decision,) = new_tuner().look(grouped(full, spare=True), load, 0)
    assert (decision.action, decision.after) == (Action.TRY, mtp(4))


@pytest.mark.parametrize(
    ("slower", "action"), [(0.7, Action.KEEP), (0.995, Action.ROLL_BACK), (1.5, Action.ROLL_BACK)]
)
def test_a_canary_wins_only_by_a_margin_that_is_worth_restarting_its_group(slower, action):
    tuner, other = new_tuner(), Setting("mtp", 4, "other")
    assert tuner.look(grouped(situation([mtp(4)] * 3, [other], 96), spare=True), 96, 0)
    tuner.trial.engine, tuner.goes_on = "e3", False
    tuner.started(0)
    during = situation([mtp(4)] * 3 + [other], [], 128, [evidence(other, 32, slower=slower)])
    (verdict,) = tuner.look(grouped(during, spare=True), 128, 100)
    assert verdict.action is action
    assert verdict.evidence["gain"] == pytest.approx(1 / slower, rel=0.05)


def test_an_approved_trial_begins_only_when_the_peers_can_stand_in():
    tuner = new_tuner()
    seen = situation([PLAIN] * 3, [mtp(4)], 24, [evidence(PLAIN, 8, batch_limit=64)])
    assert not tuner.begin(seen, "e1", mtp(4), 190, 0)
    assert "can't stand in for e1" in tuner.waiting
    assert tuner.begin(seen, "e1", mtp(4), 24, 0)
    assert (tuner.trial.engine, tuner.trial.origin, tuner.trial.setting) == ("e1", PLAIN, mtp(4))
