import json
from dataclasses import replace

import pytest

from gateway.tuning.adviser import Question
from gateway.tuning.replies import Change
from policies.planning.lengths import UNDECLARED
from policies.planning.plans import PlannedEngine
from policies.settings import INFERRED, Setting
from tests.support.situations import DENSE, PLAIN, evidence, mtp, situation


@pytest.mark.parametrize(("answered", "length"), [(10, 1), (1000, 4)])
def test_an_engine_that_the_router_avoids_holds_up_advice_only_at_first(answered, length):
    known = situation([PLAIN, mtp(1), mtp(1)], [mtp(4)], 8, [mtp(4)], DENSE, answered)
    known = replace(known, evidence=known.evidence[1:])
    engines = [Change(each.name, None, each.setting, each.setting) for each in known.engines]
    advice = Question("m", engines, [], known, None, 0.03).answer()
    assert advice["pool"] == [None, *[mtp(length).to_config()] * 2]
    assert ("e0" in advice["reasons"][0], advice["confident"]) == (True, False)


def test_engines_whose_settings_are_not_declared_are_told_apart_by_name():
    pool = [Setting(INFERRED, 2, options=json.dumps({UNDECLARED: name})) for name in "ab"]
    seen = tuple(replace(evidence(mtp(2), 4), setting=each) for each in pool)
    planned = tuple(map(PlannedEngine, "ab", pool))
    known = replace(situation([mtp(2)] * 2), engines=planned, evidence=seen, candidates=(*pool,))
    engines = [Change(each.name, None, each.setting, each.setting) for each in planned]
    reasons = Question("m", engines, [], known, None, 0.03).answer()["reasons"]
    assert [each.split(" makes")[0] for each in reasons[1:3]] == [
        "drafter-2 as on a",
        "drafter-2 as on b",
    ]
