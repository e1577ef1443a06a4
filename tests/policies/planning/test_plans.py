"""Forecasts, the search, and the advice that they give on a running pool."""

from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np
import pytest

from engines.simulator.profiles import profile
from engines.simulator.simulation import Simulation
from engines.simulator.traffic import Conversations, Traffic
from loadtests.tuning_best import TuningCase
from loadtests.tuning_runs import SimulatedTuner, candidates
from policies.planning.evidence import Loads
from policies.planning.forecasts import BATCHES, SLO
from policies.planning.lengths import ADAPTIVE, SCHEDULE
from policies.planning.plans import Plan
from policies.planning.running import advise
from policies.planning.search import best_pool
from policies.requests import Label
from policies.settings import Setting
from tests.support.situations import CONTEXT, DENSE, GEMMA, PLAIN, evidence, mtp, situation

QWEN = "Qwen/Qwen3-8B"
LENGTHS = [mtp(length) for length in range(1, 6)]


def forecast_and_result(run, requests):
    """Tokens a second: as forecast from the evidence, and as they then are."""
    driver = SimulatedTuner(run)
    run.run(requests)
    driver.look(0)
    return Plan(driver.situation()).present.tokens_per_second, run.run(requests).tokens_per_second


def step_time(plan, setting, batch):
    each = plan.performances[setting]
    return np.interp(batch, BATCHES, each.steps) + each.context * batch * CONTEXT


def at_loads(seen, settings, batches, target):
    more = [evidence(each, batch, target) for each in settings for batch in batches]
    return replace(seen, evidence=(*more, *seen.evidence))


@pytest.mark.parametrize("objective", ["throughput", "latency"])
def test_a_forecast_matches_what_the_router_makes_of_a_mixed_pool(objective):
    run = TuningCase(QWEN, 128).simulate(
        (PLAIN, PLAIN, Setting("dspark", 7), Setting("dflash", 3)), 0
    )
    run.router.configure(objective=objective)
    forecast, result = forecast_and_result(run, 900)
    assert forecast == pytest.approx(result, rel=0.04)


def test_with_the_latency_objective_requests_crowd_onto_the_faster_engine():
    pool = [PLAIN, mtp(4)]
    seen = at_loads(situation(pool, load=32, target=DENSE), pool, (1, 8, 32), DENSE)
    selfish = replace(seen, usage=replace(seen.usage, objective="latency"))
    assert Plan(selfish).present.tpot < 0.9 * Plan(seen).present.tpot


def test_no_request_is_forecast_to_wait_while_a_slower_engine_has_room():
    full = [evidence(setting, 32, batch_limit=32) for setting in (PLAIN, mtp(4))]
    pool = Plan(situation([PLAIN, mtp(4)], load=64, seen=full)).present
    alone = [Plan(situation([each.setting], load=32, seen=[each])).present for each in full]
    assert pool.tokens_per_second >= 0.99 * sum(each.tokens_per_second for each in alone)
    assert pool.ttft < 1.1 * max(each.ttft for each in alone)


@pytest.mark.parametrize(("target", "users"), [(GEMMA, 8), (GEMMA, 512), (QWEN, 128)])
def test_the_search_comes_within_a_percent_of_trying_every_pool(target, users):
    known = candidates(target)
    forecaster = Plan(situation([PLAIN] * 4, known, users, known, target)).forecaster
    every = combinations_with_replacement(forecaster.settings, 4)
    forecasts = forecaster.each([forecaster.counts(pool) for pool in every])
    found = forecaster.one(best_pool(forecaster, [PLAIN] * 4, forecaster.settings))
    assert found.tokens_per_second > 0.99 * max(each.tokens_per_second for each in forecasts)


def test_the_evidence_predicts_conversations_whose_prompts_are_mostly_cached():
    traffic = Traffic(conversations=Conversations(turn_tokens=200))
    forecast, result = forecast_and_result(Simulation(GEMMA, [mtp(3)] * 2, traffic, users=48), 700)
    assert forecast == pytest.approx(result, rel=0.15)


@pytest.mark.parametrize("target", [GEMMA, DENSE])
def test_one_setting_at_several_loads_teaches_the_bend_to_the_others(target):
    seen = situation([PLAIN, mtp(1)], load=8, target=target)
    plan = Plan(at_loads(seen, [PLAIN], [1, 2, 8, 16, 32, 64, 128, 256], target))
    for setting, batch, error in (PLAIN, 12, 0.05), (PLAIN, 180, 0.05), (mtp(1), 32, 0.1):
        truth = profile(target, setting).step_time(batch, batch * CONTEXT, stairs=False)
        assert step_time(plan, setting, batch) == pytest.approx(truth, rel=error)


def test_a_length_that_never_ran_is_predicted_from_the_two_ends():
    plan = Plan(situation([mtp(1), mtp(5)], LENGTHS))
    truth = profile(GEMMA, mtp(3))
    assert plan.performances[mtp(3)].tokens_per_step["code"] == pytest.approx(
        truth.tokens_per_step(Label("code")), rel=0.02
    )
    assert step_time(plan, mtp(3), 16) == pytest.approx(truth.step_time(16, 16 * CONTEXT), rel=0.04)


def test_a_far_length_is_less_certain_than_a_near_one():
    errors = [Plan(situation([mtp(1)] * 2, LENGTHS)).performances[each].error for each in LENGTHS]
    assert errors == sorted(errors) and errors[0] < 0.02 < 0.1 < errors[-1]


def test_an_old_figure_that_cannot_be_true_is_ignored():
    sound = situation([mtp(3)] * 4, load=512)
    absurd = replace(sound, evidence=(evidence(mtp(3), 2, slower=90), *sound.evidence))
    steps = [step_time(Plan(each), mtp(3), 64) for each in (absurd, sound)]
    assert steps[0] == pytest.approx(steps[1], rel=0.1)


@pytest.mark.parametrize(("target", "loads"), [(DENSE, (8, 900)), (GEMMA, (128, 4))])
def test_load_shortens_a_dense_models_best_length_and_lengthens_a_mixtures(target, loads):
    long, short = (
        advise(situation([mtp(3)] * 4, LENGTHS, n, LENGTHS, target, mixed=False), 0.001, None)
        for n in loads
    )
    assert long.pool[0].length > short.pool[0].length and long.confident


def test_it_says_to_make_them_all_the_same():
    advice = advise(situation([PLAIN, mtp(1), mtp(4), mtp(4)], load=128), 0.02, None)
    assert advice.pool == [mtp(4)] * 4
    assert advice.summary.startswith("Make them all the same, mtp-4")


def test_it_says_to_turn_speculation_off():
    pool = [PLAIN, Setting("eagle3", 1), Setting("eagle3", 2)]
    advice = advise(situation(pool, load=96, target=QWEN), 0.02, None)
    assert advice.pool == [PLAIN] * 3 and advice.summary.startswith("Turn speculation off")


def test_it_mixes_a_pool_where_workloads_want_different_engines():
    dspark = Setting("dspark", 7)
    advice = advise(situation([dspark] * 4, [PLAIN], 512, [PLAIN], QWEN), 0.02, None)
    assert set(advice.pool) == {PLAIN, dspark}
    blind = situation([dspark] * 4, [PLAIN], 512, [PLAIN], QWEN, mixed=False)
    assert len(set(advise(blind, 0.02, None).pool)) == 1


def test_it_keeps_a_good_pool_but_is_unsure_while_a_candidate_has_never_run():
    good = situation([mtp(4)] * 4, LENGTHS, 128, LENGTHS)
    assert advise(good, 0.02, None).confident
    advice = advise(replace(good, candidates=(Setting("dflash", 7), *LENGTHS)), 0.02, None)
    assert (advice.pool, advice.confident) == (good.pool, False)
    assert "Not enough evidence" in advice.summary
    assert any("dflash" in reason for reason in advice.reasons)


def test_an_slo_on_time_to_first_token_rules_out_long_steps():
    free = situation([mtp(4)] * 4, LENGTHS, 128, LENGTHS)
    limit = Plan(free).forecaster.one([mtp(2)] * 4).ttft * 1.001
    bound = replace(free, slo=SLO(ttft=limit), mixed=False)
    advice = advise(bound, 0.02, None)
    assert advice.pool == [mtp(2)] * 4 and advice.gain < 1
    assert any("misses the SLO" in reason for reason in advice.reasons)


def test_an_slo_that_no_pool_meets_is_reported():
    bound = situation([PLAIN] * 4, LENGTHS, 128, LENGTHS, slo=SLO(tpot=1e-4))
    advice = advise(bound, 0.02, None)
    assert PLAIN not in advice.pool
    assert any("No pool stays under" in reason for reason in advice.reasons)


def test_a_drafter_that_leaves_too_little_kv_memory_is_passed_over():
    cramped = evidence(mtp(4), 8, kv_tokens=8 * CONTEXT)
    advice = advise(situation([PLAIN] * 4, [mtp(4)], 512, [cramped]), 0.02, None)
    assert advice.pool == [PLAIN] * 4
    assert any("KV memory for only 8" in reason for reason in advice.reasons)


def test_varying_load_gets_live_length_or_a_schedule_that_covers_every_batch_size():
    seen = at_loads(situation([mtp(4)] * 4, LENGTHS, 128, LENGTHS, DENSE), LENGTHS, (2, 250), DENSE)
    advice = advise(seen, 0.02, (8, 1000))
    starts, ends, lengths = zip(*advice.flexible[SCHEDULE], strict=True)
    assert starts == (1, *(end + 1 for end in ends[:-1]))
    assert advice.flexible["num_speculative_tokens"] == lengths[0] > lengths[-1]
    assert (
        advice.live_length.gain > 1.05 and advice.live_length.num_speculative_tokens >= lengths[0]
    )
    assert any("`live_length: true`" in reason for reason in advice.reasons)
    steady = advise(situation([mtp(4)] * 4, [], 128), 0.02, (120, 140))
    assert steady.flexible is None and steady.live_length is None


def test_dspark_under_varying_load_gets_adaptive_verification():
    lengths = [Setting("dspark", length) for length in (3, 7)]
    varying = at_loads(
        situation(lengths[1:] * 4, lengths, 8, lengths, DENSE), lengths, [250], DENSE
    )
    assert advise(varying, 0.02, (8, 1000)).flexible[ADAPTIVE] is True


def test_a_change_of_length_alone_is_said_to_need_no_restart_with_live_length():
    advice = advise(situation([mtp(1)] * 4, LENGTHS, 128, LENGTHS), 0.02, None)
    assert advice.live_length.gain == pytest.approx(advice.gain, abs=1e-3) and advice.gain > 1.1


def test_the_workload_to_train_for_is_the_one_that_costs_most_not_the_weakest():
    even = situation([mtp(4)] * 4)
    assert advise(even, 0.02, None).weakness.workload == "chat"
    streams = dict(even.usage.streams)
    streams["chat"] = replace(streams["chat"], share=0.02)
    little_chat = replace(even, usage=replace(even.usage, streams=streams))
    assert advise(little_chat, 0.02, None).weakness.workload == "tool_use"


def test_a_passing_peak_and_idle_spells_do_not_move_the_usual_load():
    loads = Loads()
    for second, load in enumerate([10] * 500 + [400] * 60 + [0] * 900):
        loads.add(load, second)
    assert (loads.usual(600), loads.peak(570), loads.peak(1400)) == (10, 400, 0)


def test_a_length_far_faster_than_its_drafters_trend_gets_the_others_tried():
    known = [evidence(each, n) for each in (PLAIN, mtp(2), mtp(3), mtp(5)) for n in (2, 16)]
    known += [evidence(PLAIN, 128), evidence(mtp(1), 128, slower=0.7)]
    pool = [mtp(1)] * 4
    plan = Plan(replace(situation(pool, LENGTHS, load=512), evidence=tuple(known)))
    assert plan.performances[mtp(3)].error > 0.2 > 0.03 > plan.performances[mtp(1)].error
    setting, hoped = plan.most_promising(pool)
    assert setting.method == "mtp" and hoped > 1.1
