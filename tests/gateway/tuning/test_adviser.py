from dataclasses import replace

import pytest

from gateway.tuning.adviser import Question
from gateway.tuning.replies import Change
from tests.support.situations import DENSE, PLAIN, mtp, situation


@pytest.mark.parametrize(("answered", "length"), [(10, 1), (1000, 4)])
def test_an_engine_that_the_router_avoids_holds_up_advice_only_at_first(answered, length):
    known = situation([PLAIN, mtp(1), mtp(1)], [mtp(4)], 8, [mtp(4)], DENSE, answered)
    known = replace(known, evidence=known.evidence[1:])
    engines = [Change(each.name, None, each.setting, each.setting) for each in known.engines]
    advice = Question("m", engines, [], known, None, 0.03).answer()
    assert advice["pool"] == [None, *[mtp(length).to_config()] * 2]
    assert ("e0" in advice["reasons"][0], advice["confident"]) == (True, False)
