from statistics import fmean
from types import SimpleNamespace

import pytest
from gateway.monitoring.speedups import combine, compare_all

from engines.plugin import protocol
from engines.simulator.profiles import profile
from engines.simulator.simulation import Simulation
from engines.wire.lengths import LengthStatus, parse_length
from gateway.config import load_config
from policies.requests import MATH, Label, Source
from policies.settings import Setting
from tests.support.gateways import policy, write_policy
from tests.support.monitoring import DRAFTING, PLAIN, emulated, send_mix

TARGET = "google/gemma-4-31B-it"
BEST, LIVE = Setting("dflash", 7), Setting("dflash", 15, live=True)


def simulated(pool, model="unpublished", users=32, **options):
    simulation = Simulation(TARGET, pool, users=users, **options)
    simulation.run(requests=1500)
    return upstreams_of(simulation, model), simulation.router


def upstreams_of(simulation, model="unpublished"):
    return [
        SimpleNamespace(
            name=name,
            model=model,
            plain=not slot.engine.setting.speculates,
            in_service=True,
            engine=slot.engine,
            endpoint=SimpleNamespace(gpus=(), setting=slot.engine.setting),
            length=length_of(slot),
        )
        for name, slot in simulation.slots.items()
    ]


def length_of(slot):
    if not slot.engine.setting.live:
        return LengthStatus(mean=slot.engine.setting.length)
    return parse_length(b"\n" + protocol.metrics(slot.model.control.status()).encode())


def true_speedup(router, name, setting):
    times = router.engines[name].fitter.times
    own, plain = (profile(TARGET, each) for each in (setting, PLAIN))
    cost = own.step_time(times.batch, times.context) / plain.step_time(times.batch, times.context)
    return own.tokens_per_step(Label(MATH)) / cost


@pytest.mark.parametrize(
    ("routing", "basis"), [("least_load", "measured"), ("adaptive", "estimated")]
)
def test_a_speedup_is_measured_only_against_a_plain_engine_at_like_load(routing, basis):
    upstreams, router = simulated([PLAIN, BEST], policy=routing, users=16)
    found = compare_all(upstreams, router)["engine-1"]
    assert found.basis == basis
    assert "engine-0" in found.note
    assert found.speedups[MATH] == pytest.approx(true_speedup(router, "engine-1", BEST), rel=0.15)


def test_with_no_plain_engine_a_published_setting_is_estimated_and_any_other_is_unknown():
    upstreams, router = simulated([BEST, Setting("ngram", 3)], model=TARGET, policy="least_load")
    published, other = compare_all(upstreams, router).values()
    assert (published.basis, other.basis) == ("estimated", "unknown")
    assert "published for MI300X" in published.note
    assert published.speedups[MATH] > 1.5
    assert (other.speedups, other.draft_cost) == ({}, None)


@pytest.mark.parametrize(
    "differ",
    [{"model": "another"}, {"endpoint": SimpleNamespace(gpus=(0, 1))}, {"in_service": False}],
)
def test_a_plain_engine_of_another_kind_is_no_yardstick(differ):
    upstreams, router = simulated([PLAIN, BEST], policy="least_load", users=4)
    vars(upstreams[0]).update(differ)
    assert compare_all(upstreams, router)["engine-1"].basis == "unknown"


def test_timings_alone_give_a_speedup():
    upstreams, router = simulated([PLAIN, BEST], policy="least_load", source=Source.TIMINGS)
    found = compare_all(upstreams, router)["engine-1"]
    assert found.speedups[MATH] == pytest.approx(true_speedup(router, "engine-1", BEST), rel=0.2)


def speedup_and_truth(simulation, users, model="unpublished"):
    """On the last engine, against a plain engine that has as many users to itself."""
    simulation.run(requests=500)
    name = list(simulation.slots)[-1]
    found = compare_all(upstreams_of(simulation, model), simulation.router)[name]
    plain = Simulation(TARGET, [PLAIN], users=users, learning=False, policy="least_load")
    plain.run(requests=users)
    theirs = plain.run(requests=200).answers
    ours = [each for each in simulation.run(requests=300).answers if each.engine == name]

    def tpot(answers):
        answers = [each for each in answers if each.workload == MATH]
        return fmean([each.per_token for each in answers], [each.tokens for each in answers])

    return found, tpot(theirs) / tpot(ours)


def test_the_speedup_follows_a_length_that_moves():
    simulation = Simulation(TARGET, [PLAIN, LIVE], policy="least_load", users=32)
    truths = []
    for pin in (None, 1, 0, None):
        simulation.slots["engine-1"].model.control.configure({"length": pin})
        simulation.run(requests=800)
        found, truth = speedup_and_truth(simulation, 16)
        assert found.speedups[MATH] == pytest.approx(truth, rel=0.1), pin
        truths.append(truth)
    assert max(truths) > 2 * min(truths)


@pytest.mark.parametrize(("pin", "source"), [(None, "at length 0"), (3, "published")])
def test_a_live_engine_with_no_plain_one_is_judged_at_the_length_that_it_uses(pin, source):
    simulation = Simulation(TARGET, [LIVE], users=16)
    simulation.slots["engine-0"].model.control.configure({"length": pin})
    found, truth = speedup_and_truth(simulation, 16, TARGET)
    assert source in found.note
    assert found.speedups[MATH] == pytest.approx(truth, rel=0.2)


def test_speedups_combine_by_time_and_are_only_as_good_as_their_parts():
    assert combine([(100, 1, "measured"), (100, 3, "measured")]) == (1.5, "measured")
    assert combine([(100, 2, "measured"), (100, 2, "estimated")]) == (2, "estimated")
    assert combine([(100, 1, "measured"), (100, None, "unknown")]) == (None, "unknown")
    assert combine([]) == (None, "unknown")


async def overview(gateway):
    return (await gateway.http.get("/admin/overview")).json()


async def test_a_plain_engine_that_has_left_still_gives_an_estimate(judged, tmp_path):
    gateway = await judged()
    before = await overview(gateway)
    assert (before["overall"]["basis"], before["verdict"]["payoff"]) == ("measured", "pays")
    assert sum(each["share"] for each in before["by_workload"].values()) == pytest.approx(1)

    kept = {"name": "b", "url": before["engines"][1]["url"], "speculative": DRAFTING.to_config()}
    gateway.gateway.reconfigure(load_config(write_policy(tmp_path, policy([kept]))))
    after = await overview(gateway)
    assert after["overall"]["basis"] == "estimated"
    assert "ran earlier" in after["verdict"]["source"]


@pytest.mark.parametrize(
    ("setting", "headline", "speedup"),
    [(PLAIN, "No engine speculates", 1), (DRAFTING, "The speedup is not known yet", None)],
)
async def test_the_verdict_claims_no_gain_without_a_comparison(
    stack, serve, setting, headline, speedup
):
    gateway = await serve(await emulated(stack, setting))
    assert (await overview(gateway))["verdict"]["headline"] == "Waiting for traffic"
    await send_mix(gateway, rounds=4)
    state = await overview(gateway)
    assert (state["verdict"]["headline"], state["overall"]["speedup"]) == (headline, speedup)
