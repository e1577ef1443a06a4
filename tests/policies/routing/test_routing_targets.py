"""The router on the simulator: a small seeded version of `loadtests.routing`, and harder pools."""

import json
from dataclasses import replace

import pytest

from engines.simulator import pools
from engines.simulator.assumptions import DEFAULT
from engines.simulator.reports import combine
from engines.simulator.simulation import Simulation
from engines.simulator.traffic import LabelledPrompt, Traffic
from loadtests.routing import GOALS
from loadtests.routing_cases import Case
from policies.requests import CHAT, CODE, WORKLOADS, Label, Source, Traits
from policies.settings import Setting

GEMMA, QWEN = "google/gemma-4-26B-A4B-it", "Qwen/Qwen3-8B"
MIXED = pools.mixed(GEMMA, 4)


def speed(policy, pool, **options):
    run = Simulation(GEMMA, pool, policy=policy, learning=policy == "adaptive", **options)
    run.run(800)
    return run.run(1200).tokens_per_second, run


def describe(run, name):
    return run.router.describe(run.slots[name].engine, WORKLOADS)


@pytest.mark.parametrize(
    "case",
    [Case("mixed", GEMMA, 32), Case("drafters", QWEN, 256), Case("uniform", QWEN, 8)],
    ids=lambda case: case.name,
)
def test_the_benchmarks_goals_are_met(case):
    adaptive = case.speed(case.run("adaptive"))
    for rival, least in GOALS.items():
        assert adaptive >= least * case.speed(case.run(rival))


@pytest.mark.parametrize(
    ("source", "declared", "shown"),
    [(Source.CHUNKS, True, "stream_chunks"), (Source.TIMINGS, False, "engine_metrics")],
)
def test_it_routes_and_measures_well_without_per_request_metrics(source, declared, shown):
    adaptive, run = speed("adaptive", MIXED, users=64, source=source, declared=declared)
    assert adaptive > 0.97 * speed("ideal", MIXED, users=64)[0]
    state, truth = describe(run, "engine-1"), run.slots["engine-1"].model.profile
    assert state["source"] == shown
    for workload, figures in state["workloads"].items():
        expected = truth.tokens_per_step(Label(workload))
        assert figures["tokens_per_step"] == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize("source", [Source.REPLY, Source.TIMINGS])
@pytest.mark.parametrize(
    ("figure", "value", "warning"), [("health", 0.1, "collapsed"), ("slowdown", 2.0, "as long")]
)
def test_one_of_four_equal_engines_is_warned_of_shunned_and_taken_back(
    figure, value, warning, source
):
    _, run = speed("adaptive", pools.uniform(GEMMA, 4), users=32, source=source)
    assert not any(describe(run, name)["warnings"] for name in run.slots)
    setattr(run.slots["engine-2"].model, figure, value)
    run.run(400)
    assert run.run(400).weights().get("engine-2", 0) < 0.05
    warned = {name: " ".join(describe(run, name)["warnings"]) for name in run.slots}
    assert warning in warned.pop("engine-2")
    assert not any(warned.values())
    setattr(run.slots["engine-2"].model, figure, 1.0)
    run.run(1200)
    assert run.run(400).weights()["engine-2"] > 0.15
    assert not describe(run, "engine-2")["warnings"]


SCHEDULE = json.dumps({"num_speculative_tokens_per_batch_size": [[1, 16, 7], [17, 512, 1]]})


@pytest.mark.parametrize(
    ("setting", "declared"),
    [
        (Setting("dflash", 7, options=SCHEDULE), True),
        (Setting("dflash", 7, options=SCHEDULE), False),
        (Setting("eagle3", 5, live=True), False),
    ],
)
def test_a_length_that_follows_the_load_is_tracked_and_is_no_ailment(setting, declared):
    run, warnings, found = Simulation(QWEN, [setting], declared=declared), [], []
    run.every(1, lambda: warnings.extend(run.router.engines["engine-0"].warnings))
    for users in (12, 200, 12):
        run.set_users(users)
        run.run(500)
        model = run.slots["engine-0"].model
        length = round(model.control.mean) if setting.live else model.length
        truth = model.profile.drafting(Label(CODE), length).tokens_per_step
        found.append(describe(run, "engine-0")["workloads"][CODE]["tokens_per_step"] / truth)
    assert found == pytest.approx([1, 1, 1], rel=0.25)
    assert not warnings


def test_equal_settings_on_other_hardware_have_step_times_of_their_own():
    run = Simulation(QWEN, pools.uniform(QWEN, 2), policy="least_load", users=8)
    run.slots["engine-1"].model.slowdown = 3.0
    run.run(400)
    fast, slow = (describe(run, name) for name in run.slots)
    assert slow["step_time"] == pytest.approx(3 * fast["step_time"], rel=0.1)
    assert slow["warnings"] == fast["warnings"] == []


@pytest.mark.parametrize("limit", [{"batch_limit": 24}, {"kv_capacity": 15_000}])
def test_a_full_engine_is_recognised_and_its_queue_is_priced(limit):
    options = {"users": 110, "assumptions": replace(DEFAULT, **limit)}
    adaptive, run = speed("adaptive", MIXED, **options)
    assert adaptive > speed("least_load", MIXED, **options)[0]
    assert any(cost["queue"] for _, one in run.router.recent(200) for cost in one["costs"])


def test_no_long_queue_forms_on_a_fast_engine_while_a_slow_one_has_room():
    run = Simulation(GEMMA, MIXED, users=480, assumptions=replace(DEFAULT, batch_limit=128))
    run.run(1000)
    run.run(500)
    assert max(len(slot.model.waiting) for slot in run.slots.values()) < 12


def test_a_rise_to_every_slot_in_the_pool_makes_no_long_wait():
    def worst_wait(policy):
        run = Simulation(GEMMA, MIXED, policy=policy, learning=policy == "adaptive")
        hours = []
        for users in (128, 256, 512, 768, 1024, 1024):
            run.set_users(users)
            hours.append(run.run(seconds=6))
        return combine(hours).time_to_first_token(99)

    assert worst_wait("adaptive") < 5 * worst_wait("least_load")


def test_an_engine_in_a_large_batch_is_priced_truly_through_a_slowdown():
    run = Case("slowdown", QWEN, 256, seed=1).start("adaptive")
    run.set_users(256)
    steps = []
    for slowdown in (1.0, 2.0, 1.0):
        run.slots["engine-1"].model.slowdown = slowdown
        run.run(800)
        steps.append(run.slots["engine-1"].engine.fitter.times.at(55, 25_000))
    assert [step / steps[0] for step in steps] == pytest.approx([1, 2, 1], rel=0.25)


def test_equal_live_engines_each_get_like_requests():
    pool = [Setting("mtp", 5, live=True)] * 2
    _, run = speed("adaptive", pool, users=128, traffic=Traffic(mix={CHAT: 1, CODE: 1}))
    stats = run.run(300)
    assert (
        abs(stats.weights(CHAT).get("engine-0", 0) - stats.weights(CODE).get("engine-0", 0)) > 0.6
    )


def test_a_shortlist_routes_64_engines_nearly_as_well_as_pricing_them_all():
    adaptive, run = speed("adaptive", MIXED * 16, users=256)
    assert adaptive > 0.96 * speed("ideal", MIXED * 16, users=256)[0]
    assert max(len(one["costs"]) for _, one in run.router.recent(200)) <= 9


def test_the_copies_trait_sends_edits_and_only_edits_to_ngram():
    labels = [Label(CODE), Label(CODE, Traits.COPIES), Label(CHAT)]
    traffic = Traffic([LabelledPrompt(label, label, 200) for label in labels])
    pool = [Setting("ngram", 8), Setting("eagle3", 3)]
    _, run = speed("adaptive", pool, users=16, traffic=traffic)
    code = [one for _, one in run.router.recent(500) if one["workload"] == CODE]
    code = [one for one in code if not one["reason"].startswith("exploring")]
    on_ngram = [one["traits"] == ["copies"] for one in code if one["engine"] == "engine-0"]
    assert len(on_ngram) > 0.4 * len(code)
    assert sum(on_ngram) > 0.95 * len(on_ngram)
