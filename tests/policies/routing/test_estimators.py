import json
from math import exp, inf, log
from pathlib import Path
from random import Random

import pytest

from policies.estimation.acceptance import HORIZON, Mean, Means
from policies.estimation.anomalies import CollapseWatch, Creep, Slowdown, Surprises
from policies.estimation.engines import Engine
from policies.estimation.load import Load
from policies.estimation.step_times import StepTimes
from policies.requests import Acceptance, Request, Scrape
from policies.routing.router import Router
from policies.settings import Setting

RELEASED = Path(__file__).parents[2] / "released" / "router-estimates.json"


def test_a_mean_is_exact_at_first_and_then_fades():
    mean = Mean()
    mean.add(1.0), mean.add(4.0, weight=2)
    assert mean.value == pytest.approx(3)
    for _ in range(6 * HORIZON):
        mean.add(10.0)
    assert (mean.value, mean.weight) == (pytest.approx(10, rel=1e-3), HORIZON)


def test_what_is_unmeasured_falls_back_a_level_and_is_less_certain():
    means = Means()
    assert means.expect("code", 0, 1.0)[0] == 1
    means.add("code", 0, 0.2, 35), means.add("code", 1, 0.4, 35), means.add("math", 0, 0.6, 70)
    kinds = [("code", 0), ("code", 2), ("chat", 0)]
    values, variances = zip(*(means.expect(*kind, 1.0) for kind in kinds), strict=True)
    assert values == pytest.approx((0.2, 0.3, 0.45), rel=0.03)
    assert variances[0] < variances[1] < variances[2]


def fitted(curve, batches, times=None, requests=600):
    rng = Random(0)
    for _ in range(requests):
        batch = rng.uniform(*batches)
        point = (batch, batch * rng.uniform(500, 4000), rng.uniform(0, 100))
        seconds = curve(*point) * rng.lognormvariate(0, 0.03)
        times = times or StepTimes.first(seconds, point)
        times.add(seconds, point, log(seconds / times.predict(*point)))
    return times


@pytest.mark.parametrize("scale", [1e-3, 1.0, 100.0])
def test_every_term_of_a_straight_step_time_is_found_at_any_time_scale(scale):
    terms = [scale * each for each in (0.008, 2e-4, 5e-8, 4e-5)]
    times = fitted(lambda b, c, p: terms[0] + terms[1] * b + terms[2] * c + terms[3] * p, (10, 40))
    found = [times.fixed, times.slope, times.context_slope, times.prefill_time_per_token]
    assert found == pytest.approx(terms, rel=0.15)


@pytest.mark.parametrize(
    "curve",
    [lambda b, *_: max(0.006, 2e-4 * b + 0.002), lambda b, *_: 0.025 - 0.02 * exp(-b / 16)],
    ids=["dense", "experts"],
)
def test_the_line_is_the_tangent_of_a_bent_curve_wherever_the_load_goes(curve):
    times = None
    for batch in (6, 64, 6):
        times = fitted(curve, (0.7 * batch, 1.3 * batch), times, requests=2500)
        low, high = (times.predict(b, 2250 * b, 50) for b in (batch, 1.2 * batch))
        assert (low, high) == pytest.approx((curve(batch), curve(1.2 * batch)), rel=0.03)


def test_no_term_is_free_even_where_the_data_says_so():
    times = fitted(lambda b, c, p: 0.02 - 1e-4 * b, (10, 40))
    assert min(times.fixed, times.slope, times.context_slope, times.prefill_time_per_token) > 0


def test_a_shift_takes_three_surprises_on_one_side():
    surprises, noise = Surprises(), 0.03**2
    errors = [3.0, 0.0, 0.7, -0.7, 0.7, 9.0, 0.6]
    assert [surprises.shift(error, noise) for error in errors] == [0, 0, 0, 0, 0, 0, 0.7]


def test_a_slowdown_is_judged_at_the_load_where_the_usual_step_is_known():
    slowdown, usual = Slowdown(), fitted(lambda *_: 0.02, (12, 20))
    slowdown.suspect(usual, 1.2)
    for batch, seconds, slow in [
        (16, 0.04, True),
        (1, 0.01, True),
        (16, 0.02, False),
        (200, 0.2, False),
    ]:
        for _ in range(10):
            slowdown.add(seconds, (batch, 2000 * batch, 50))
        assert slowdown.is_slow == slow


def test_a_collapse_shows_in_the_counters_and_one_bad_sample_is_none():
    watch, states = CollapseWatch(lambda: None), []
    for accepted in [160] * 6 + [0, 160, 160, 160] + [16] * 4 + [160] * 4:
        watch.judge_counters(Acceptance(200, 600, accepted, (accepted,)))
        states.append(watch.collapsed)
    assert not any(states[:11]) and states[13] and not states[-1]


@pytest.mark.parametrize(
    "wrong",
    [
        Scrape(2**64 - 1, 0, 0.5, 500_000, 100),
        Scrape(50_000, 0, 0.5, 500_000, 100),
        Scrape(1, 900, 0.1, 500_000, 100),
        Scrape(1, 0, 1.0, 1, 100),
        Scrape(None, None, float("nan"), 2**64, 100),
    ],
)
def test_wrong_gauges_leave_nothing_behind(wrong):
    load = Load()
    load.enter(Request("r", "m", "chat", prompt_tokens=100), 100, 0.0)
    for second in range(66):
        load.read(wrong if second < 6 else Scrape(1, 0, 0.001, 500_000, 100), second)
    assert (load.total, load.cache_size) == (1, 500_000)
    assert load.kv_tokens == pytest.approx(500_000)
    assert load.limit > 128


def limit_after(*scrapes):
    """Each is the sequences running and waiting, all sent by the gateway; answers take 90 steps."""
    load = Load()
    for second, (running, waiting) in enumerate(scrapes):
        load.sequences = running + waiting
        load.read(Scrape(running, waiting, 0.2, 500_000, 100), second, steps=90)
    return load.limit


def test_requests_that_wait_for_the_next_step_show_no_limit():
    assert limit_after(*[(160, 3)] * 20) == inf


def test_a_queue_shows_the_limit_at_once_but_only_behind_the_largest_batch():
    assert limit_after((200, 0), (256, 40)) == 256
    assert limit_after((256, 0), (200, 40)) == inf


def test_a_limit_outlasts_a_lull_and_ends_when_the_engine_runs_more():
    learned = [(256, 40), *[(10, 0)] * 500]
    assert 256 < limit_after(*learned) < 265
    assert limit_after(*learned, (261, 0)) == inf


def test_a_retest_of_a_limit_leaves_no_standing_queue():
    load, queued = Load(), 0
    for second in range(600):
        load.sequences = round(min(load.limit, 300))
        queued += load.sequences > 256
        load.read(Scrape(256, load.sequences - 256, 0.2, 500_000, 100), second, steps=90)
    assert 3 < queued < 15


def test_a_shift_by_degrees_is_found_and_noise_is_none():
    creep, rng = Creep(), Random(0)
    assert not any(creep.shift(rng.gauss(0, 0.05), 1.0) for _ in range(500))
    followed = 0.0
    for request in range(80):
        followed += creep.shift(log(2) * min(request / 60, 1) - followed + rng.gauss(0, 0.05), 1.0)
    assert followed == pytest.approx(log(2), abs=0.07)


def test_one_unlucky_answer_does_not_outweigh_its_workload():
    means = Means()
    means.add("math", 0, 0.2, 100), means.add("math", 2, 0.4, 1)
    assert means.expect("math", 2, 1.0)[0] < 0.3


def test_a_return_to_the_usual_step_is_no_slowdown():
    slowdown, usual = Slowdown(), fitted(lambda *_: 0.02, (12, 20), requests=30)
    slowdown.suspect(usual, 1e-3), slowdown.suspect(usual, 1e3)
    assert not slowdown.is_slow
    slowdown.suspect(usual, 2)
    assert slowdown.is_slow


def test_each_load_band_of_the_last_release_prices_its_own_load():
    stored = json.loads(RELEASED.read_text())
    identity, old = next(each for each in stored["estimates"].items() if each[1]["edges"])
    first, router, engine = Router(Random(0)), Router(Random(0)), Engine("a", identity, None)
    first.load(stored)
    router.load(json.loads(json.dumps(first.dump())))
    router.add(engine)
    requests = 0
    for band in old["bands"].values():
        times, code = band["step_times"], band["acceptance"]["workloads"]["code"]["by_traits"]["0"]
        curve, batch = times["curve"], round(times["batch"])
        step = curve["fixed"] + curve["slope"] * batch + curve["context_slope"] * times["context"]
        step += curve["prefill_time_per_token"] * times["prefill"]
        engine.load.elsewhere, requests = batch, requests + code["count"]
        shown = router.describe(engine, ["code"])
        assert shown["step_time"] == pytest.approx(step, rel=0.02)
        assert shown["workloads"]["code"]["tokens_per_step"] == pytest.approx(
            1 / code["mean"], rel=0.06
        )
    assert engine.estimates.workloads["code"].requests == requests


def test_the_last_releases_estimates_are_migrated_and_stored_again():
    first, second = Router(Random(0)), Router(Random(0))
    first.load(json.loads(RELEASED.read_text()))
    engine = Engine("a", "Qwen/Qwen3-8B dflash-7 None {}", Setting("dflash", 7))
    second.load(json.loads(json.dumps(first.dump())))
    assert (len(second.estimates), len(second.traffic["Qwen/Qwen3-8B"].mix)) == (3, 4)
    second.add(engine)
    second.add(Engine("b", engine.identity, engine.setting))
    engine.load.elsewhere = 16
    shown = second.describe(engine, ["code"])
    # What that release showed for them:
    assert shown["step_time"] == pytest.approx(0.03784, rel=0.01)
    assert shown["prefill_time_per_token"] == pytest.approx(3.469e-5, rel=0.01)
    assert shown["workloads"]["code"]["tokens_per_step"] == pytest.approx(4.893, rel=0.02)
    assert shown["workloads"]["code"]["per_position"][0] == pytest.approx(0.8648, rel=0.001)
    assert second.engines["a"].fitter.times is not second.engines["b"].fitter.times
