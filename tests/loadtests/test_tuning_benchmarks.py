"""The targets of advice in full, and those of the tuner on one seeded case."""

from statistics import fmean

from loadtests import advice, tuning
from loadtests.tuning_runs import Conditions


def test_two_lengths_of_each_published_sweep_are_enough_to_choose_well(tmp_path):
    choices = [advice.choose(rows, tmp_path) for rows in advice.published_sweeps()]
    assert len(choices) == 84
    assert fmean(choice.loss for choice in choices) <= advice.TARGET


def test_the_tuner_reaches_the_best_pool_stays_still_and_follows_a_change_of_mix():
    conditions = Conditions("Qwen/Qwen3-8B", 128)
    run = tuning.TunedPool(conditions, tuple(tuning.STARTS["plain"](conditions.target)))
    first = tuning.follow(run, "from plain", conditions)
    assert first.met and first.over_start > 1.08 and first.over_best_uniform > 1.02
    changed = Conditions(conditions.target, 128, mix=(0.45, 0.45, 0.05, 0.05))
    second = tuning.follow(run, "the mix changes", changed, tuning.NOTICE_MIX)
    assert second.met and second.over_start > 1.03
