import json
from dataclasses import replace
from random import Random

import pytest

from engines import published
from engines.plugin.graphs import SCHEDULE_KEY
from engines.simulator import pools
from engines.simulator.assumptions import DEFAULT
from engines.simulator.engine import SimulatedEngine
from engines.simulator.profiles import profile
from engines.simulator.sequences import Job
from engines.simulator.simulation import Simulation
from engines.simulator.traces import Arrival, Trace
from engines.simulator.traffic import LabelledPrompt, Traffic
from policies.requests import CHAT, CODE, MATH, Label, Traits
from policies.settings import Setting

GEMMA, DENSE = "google/gemma-4-26B-A4B-it", "Qwen/Qwen3-8B"
DFLASH = Setting("dflash", 7)
SCHEDULED = replace(DFLASH, options=json.dumps({SCHEDULE_KEY: [[1, 4, 7], [5, 8, 2], [9, 99, 0]]}))


def engine(setting=DFLASH, **assumed):
    return SimulatedEngine(profile(GEMMA, setting, replace(DEFAULT, **assumed)))


def jobs(count, workload=MATH):
    rng = Random(0)
    return [Job(Label(workload), 100, rng.randint(1, 400), seed=seed * 97) for seed in range(count)]


def step_through(model, work, now=0.0):
    sequences = [model.submit(job, now) for job in work]
    emitted = dict.fromkeys(sequences, 0)
    while model.busy:
        step = model.step(now)
        now += step.duration
        for sequence, tokens in step.emitted:
            emitted[sequence] += tokens
    assert [emitted[sequence] for sequence in sequences] == [job.output_tokens for job in work]
    return sequences, now


def test_a_dense_step_is_flat_and_then_rises_and_a_mixtures_rises_and_then_levels():
    def growth(target, few, many):
        plain = profile(target, Setting())
        return plain.step_time(many, 0) / plain.step_time(few, 0)

    assert growth(DENSE, 1, 32) < 1.05 < 1.6 < growth(DENSE, 256, 512)
    assert growth(GEMMA, 128, 256) < 1.1 < 2.5 < growth(GEMMA, 1, 32)


def test_a_step_is_padded_to_the_next_captured_graph():
    drafting = profile(DENSE, Setting("eagle3", 7))
    times = [drafting.step_time(batch, 0) for batch in (48, 49, 56)]
    assert times[1] - times[0] > times[2] - times[1] > 0
    assert drafting.step_time(49, 0, stairs=False) < times[1]


def test_a_shorter_length_saves_draft_passes_but_not_a_block_drafters_pass():
    def step(method, launched, length):
        return profile(DENSE, Setting(method, launched)).curve.passes(128, length, 128 * length)

    assert step("eagle3", 7, 3) == pytest.approx(step("eagle3", 3, 3))
    assert step("dflash", 15, 3) > 1.1 * step("dflash", 3, 3)
    assert step("dflash", 15, 0) == pytest.approx(step("dflash", 3, 0))
    assert min(step("eagle3", 7, 0), step("dflash", 15, 0)) > 1.07 * step("plain", 0, 0)


def test_a_trimmed_block_keeps_the_acceptance_of_its_launch_width():
    launched = profile(DENSE, Setting("dspark", 15, live=True))
    whole, trimmed = (launched.drafting(Label(MATH), length).per_position for length in (15, 11))
    assert trimmed == whole[:11]


def test_a_long_prompt_is_prefilled_in_chunks_while_the_others_decode():
    model = engine(Setting(), step_tokens=1001)
    short = model.submit(Job(Label(MATH), 10, 500), 0.0)
    model.step(0.0)
    long = model.submit(Job(Label(MATH), 3500, 5), 0.0)
    steps = [dict(model.step(0.0).emitted) for _ in range(4)]
    assert [(step[short], step[long]) for step in steps] == [(1, 0), (1, 0), (1, 0), (1, 1)]


def test_a_prefill_that_is_cut_short_leaves_only_what_it_computed_in_the_cache():
    model, prefixes = engine(step_tokens=1000), ((1, 800), (2, 3000))
    sequence = model.submit(Job(Label(MATH), 3500, 5, prefixes), 0.0)
    model.step(0.0)
    model.abort(sequence)
    assert not model.busy
    assert model.cache.find(prefixes) == 800


def test_a_running_engine_delivers_about_the_published_throughput():
    row = next(row for row in published.measurements(GEMMA) if row.length == 7)
    for setting, expected in ((DFLASH, row.tok_s), (Setting(), row.baseline_tok_s)):
        traffic = Traffic([LabelledPrompt(Label(MATH), Label(MATH), 100)])
        run = Simulation(GEMMA, [setting], traffic, policy="least_load", users=32, learning=False)
        assert run.run(1000).tokens_per_second == pytest.approx(expected, rel=0.15)


def test_acceptance_is_drawn_by_position_for_the_true_workload():
    for workload in (MATH, CHAT):
        model = engine()
        sequences, _ = step_through(model, jobs(150, workload))
        counts = model.counters().acceptance
        expected = model.profile.drafting(Label(workload), 7).per_position
        assert [n / counts.drafts for n in counts.per_position] == pytest.approx(expected, abs=0.03)
        assert counts.accepted == sum(sequence.acceptance.accepted for sequence in sequences)


def test_speculation_gains_less_under_load_and_ngram_gains_on_copying():
    drafted, plain, ngram = (profile(DENSE, s) for s in (DFLASH, Setting(), Setting("ngram", 8)))
    costs = [drafted.step_time(b, b * 400) / plain.step_time(b, b * 400) for b in (1, 32, 128)]
    assert costs == sorted(costs)
    assert plain.step_time(8, 100_000) > 1.3 * plain.step_time(8, 1000)
    assert ngram.tokens_per_step(Label(CODE, Traits.COPIES)) > 4
    assert ngram.tokens_per_step(Label(CODE)) < 1.4


def test_unpublished_lengths_lie_on_the_trend_of_published_ones():
    profiles = [profile(GEMMA, Setting("dflash", length)) for length in (1, 3, 5, 7, 15, 20)]
    for figure in (lambda p: p.step_time(32, 0), lambda p: p.tokens_per_step(Label(MATH))):
        assert [figure(p) for p in profiles] == sorted({figure(p) for p in profiles})


@pytest.mark.parametrize(("target", "method"), [("nobody/model", "mtp"), (GEMMA, "dspark")])
def test_what_was_not_published_is_refused(target, method):
    with pytest.raises(ValueError, match=target):
        profile(target, Setting(method, 3))


@pytest.mark.parametrize("setting", [Setting(), DFLASH, Setting("ngram", 4), SCHEDULED])
def test_runs_in_virtual_time_agree_with_single_steps(setting):
    stepped, _ = step_through(engine(setting, batch_limit=12), jobs(40))
    model, now = engine(setting, batch_limit=12), 0.0
    sequences = [model.submit(job, now) for job in jobs(40)]
    while model.busy:
        now = model.begin(now)
        model.complete()
    assert [s.steps for s in sequences] == [s.steps for s in stepped]
    assert [s.finished for s in sequences] == pytest.approx([s.finished for s in stepped], rel=1e-3)


def test_requests_beyond_the_batch_limit_wait_and_an_abort_frees_a_place():
    model = engine(batch_limit=2)
    first, _, third = (model.submit(Job(Label(MATH), 10, 500), 0.0) for _ in range(3))
    model.step(0.0)
    assert (model.counters().running, model.counters().waiting) == (2, 1)
    model.abort(first)
    assert dict(model.step(1.0).emitted).keys() >= {third}
    assert (third.scheduled, first.finished) == (1.0, None)


def test_a_full_kv_cache_preempts_and_every_answer_still_completes():
    roomy, tight = engine(), engine(kv_capacity=2000)
    assert step_through(tight, jobs(30))[1] > step_through(roomy, jobs(30))[1]
    assert (roomy.counters().preemptions, tight.counters().kv_usage) == (0, 0)
    assert tight.counters().preemptions > 0
    assert tight.profile.kv_capacity < engine(Setting(), kv_capacity=2000).profile.kv_capacity


def test_a_cached_prefix_skips_prefill_until_it_is_evicted():
    model = engine(kv_capacity=10_000)

    def send(digest):
        job = Job(Label(MATH), 5100, 5, ((digest, 5000),))
        (sequence,), seconds = step_through(model, [job])
        return sequence.cached_tokens, seconds

    cold, warm = send(1), send(1)
    assert (cold[0], warm[0]) == (0, 5000)
    assert warm[1] < cold[1] / 2
    send(2)
    assert send(1)[0] == 0


def test_a_schedule_shortens_drafts_as_the_batch_grows():
    for batch, length in ((2, 7), (6, 2), (20, 0)):
        model = engine(SCHEDULED)
        for _ in range(batch):
            model.submit(Job(Label(MATH), 10, 500), 0.0)
        model.step(0.0), model.step(0.0)
        assert model.counters().acceptance.drafted == batch * length


def test_a_seed_repeats_a_simulation_exactly():
    one, again, other = (
        Simulation(GEMMA, pools.mixed(GEMMA, 4), users=16, seed=seed).run(200) for seed in (1, 1, 2)
    )
    assert one == again != other


def test_a_restart_drains_waits_and_returns_with_the_new_setting():
    run, ready = Simulation(GEMMA, [Setting(), Setting()], users=16), []
    before = run.run(200)
    run.restart("engine-0", DFLASH, 180, lambda: ready.append(run.now))
    run.run(seconds=60)
    assert run.run(seconds=100).weights() == {"engine-1": 1}
    run.run(seconds=90)
    after = run.run(200)
    assert ready[0] > before.seconds + 180
    assert after.tokens_per_second > 1.5 * before.tokens_per_second
    assert not after.failed


def test_users_rate_and_mix_can_change_during_a_run():
    run = Simulation(GEMMA, [DFLASH], users=32)
    run.run(100)
    run.set_users(0), run.set_rate(5)
    run.traffic.mix = {CHAT: 1}
    run.run(seconds=60)
    report = run.run(400)
    assert report.requests_per_second == pytest.approx(5, rel=0.15)
    assert {answer.workload for answer in report.answers} == {CHAT}


def trace_of(*arrivals):
    trace = Trace()
    for arrival in arrivals:
        trace.add(arrival)
    return trace


def test_a_replay_keeps_arrivals_and_sizes_and_can_scale_the_rate():
    trace = trace_of(Arrival(160, 50, 7, CODE), Arrival(100, 900, 30), Arrival(130, 10, 0))
    for scale in (1, 4):
        report = Simulation(GEMMA, [DFLASH]).replay(trace, scale)
        assert [answer.tokens for answer in report.answers] == [30, 1, 7]
        assert report.answers[-1].workload == CODE
        assert report.seconds == pytest.approx(60 / scale, abs=0.2)


def test_a_gap_of_years_in_a_trace_costs_nothing():
    trace = trace_of(Arrival(0, 50, 7), Arrival(1e9, 50, 7))
    assert Simulation(GEMMA, [DFLASH]).replay(trace).tokens == 14


def test_adaptive_sends_a_replayed_turn_to_the_engine_that_has_its_blocks():
    first, second = range(1, 20), [*range(1, 19), *range(30, 40)]
    trace = trace_of(Arrival(0, 9500, 5, blocks=first), Arrival(9, 14_000, 5, blocks=second))
    for seed in range(3):
        run = Simulation(DENSE, [Setting()] * 4, users=8, seed=seed)
        run.run(100), run.set_users(0), run.run(seconds=60)
        cold, warm = run.replay(trace).answers
        assert run.slots[cold.engine].model.counters().cached_tokens == 18 * 512
        assert warm.first_token < cold.first_token


def test_a_day_runs_from_1_to_256_requests_an_engine_while_the_mix_shifts():
    run, loads = Simulation(GEMMA, [DFLASH], policy="least_load", learning=False), set()
    run.every(0.5, lambda: loads.add(len(run.slots["engine-0"].model.running)))
    hours = run.run_day(hour=3)
    chat = [sum(a.workload == CHAT for a in hour.answers) / len(hour.answers) for hour in hours]
    assert len(hours) == 24
    assert 1 in loads
    assert max(loads) > 250
    assert chat[11] < 0.2 < 0.5 < chat[20]
