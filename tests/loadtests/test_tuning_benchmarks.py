"""The targets of advice in full, and those of the tuner on one seeded case."""

from statistics import fmean

from engines.simulator.simulation import Simulation
from loadtests import advice, tuning
from loadtests.tuning_best import TuningCase
from loadtests.tuning_runs import TunedPool, retune
from policies.settings import Setting


def test_two_lengths_of_each_published_sweep_are_enough_to_choose_well(tmp_path):
    choices = [advice.choose(rows, tmp_path) for rows in advice.published_sweeps()]
    assert len(choices) == 84
    assert fmean(choice.loss for choice in choices) <= advice.TARGET


def test_the_tuner_reaches_the_best_pool_that_simulation_finds_and_then_stays_still():
    conditions = TuningCase("Qwen/Qwen3-8B", 128)
    allowed = Setting(), Setting("dspark", 3), Setting("dspark", 7)
    run = TunedPool(conditions.simulate((Setting(),) * 4, 0), allowed)
    result = tuning.follow(run, "from plain", conditions)
    assert result.met and result.over_start > 1.08 and result.over_best_uniform > 1.02
    assert result.later_restarts == 0


def test_the_tuner_can_be_hooked_into_any_run_of_the_simulator():
    run = Simulation("google/gemma-4-26B-A4B-it", [Setting()] * 2, users=32)
    decisions = retune(run, [Setting("mtp", 4)], time_scale=100)
    before, _, after = (run.run(requests) for requests in (150, 1300, 150))
    assert [each.action for each in decisions][:3] == ["try", "keep", "try"] and not after.failed
    assert after.tokens_per_second > 1.3 * before.tokens_per_second
