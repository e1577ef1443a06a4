import json

import pytest

from engines.simulator.traces import Arrival, Trace
from loadtests import live_length
from loadtests import live_length_cases as cases
from policies.lengths.rule import LengthRule

CASE = cases.LiveCase("google/gemma-4-31B-it", "mtp", 4, size=0.1)


def test_the_benchmark_tells_a_rule_that_is_stuck_from_the_real_one(monkeypatch):
    def figures():
        return [cases.steady(CASE, 256)["best fixed"], cases.jump(CASE, "8 to 256")["best fixed"]]

    assert min(figures()) > 0.9
    monkeypatch.setattr(LengthRule, "choose", lambda *_: 4)
    assert max(figures()) < 0.85


def test_the_best_schedule_is_at_least_as_good_as_any_single_length():
    trace = Trace()
    for second in range(20):
        trace.add(Arrival(second, 2000, 60))
    for ratios in (cases.whole_day(CASE), cases.replay(CASE, trace)):
        assert 0.5 < ratios["best schedule"] <= ratios["best fixed"] <= ratios["published best"]


def test_a_tuner_that_has_no_time_to_act_leaves_the_published_length():
    trace = Trace()
    for second in range(20):
        trace.add(Arrival(second, 200, 20))
    ratios = cases.replay(CASE, trace, trace)
    assert ratios["restarting tuner"] == pytest.approx(ratios["published best"], rel=0.02)


def test_it_runs_only_what_is_asked_for(tmp_path, capsys):
    flags = "--only steady --targets qwen3-8b --methods dflash --loads 8 --size 0.1 --json"
    live_length.main([*flags.split(), str(tmp_path / "out.json")])
    table = json.loads((tmp_path / "out.json").read_text())["steady / best fixed"]
    assert {row: list(cells) for row, cells in table.items()} == {"Qwen3-8B dflash": ["8"]}
    assert "≥ 0.98 in" in capsys.readouterr().out
