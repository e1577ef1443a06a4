"""The headline of a running gateway. tests/policies/accounting checks its accuracy."""

import asyncio
import time
from types import SimpleNamespace

import httpx
import pytest

from gateway.config import load_config
from gateway.monitoring import verdicts
from gateway.monitoring.savings import holdouts, service
from policies.settings import Setting
from tests.support.gateways import CHAT, chat, policy, write_policy
from tests.support.monitoring import DRAFTING, PLAIN, emulated, scrape, send_each_workload, send_mix
from tests.support.waiting import until

LIVE = Setting("dflash", 7, live=True)


async def overview(gateway):
    return (await gateway.http.get("/admin/overview")).json()


async def seen(gateway, holds, traffic=None):
    """The first overview that `holds`, with traffic between the looks."""

    async def look():
        if holds(state := await overview(gateway)):
            return state
        await (traffic() if traffic else send_each_workload(gateway, 2))
        return None

    return await until(look, 60)


async def test_a_plain_engine_that_has_left_still_gives_an_estimate(judged, tmp_path):
    gateway = await judged()
    before = await seen(
        gateway, lambda state: {w["best_engine"] for w in state["by_workload"].values()} == {"b"}
    )
    assert before["overall"]["low"] < before["overall"]["speedup"] < before["overall"]["high"]
    assert sum(each["share"] for each in before["by_workload"].values()) == pytest.approx(1)

    kept = {"name": "b", "url": before["engines"][1]["url"], "speculative": DRAFTING.to_config()}
    gateway.gateway.reconfigure(load_config(write_policy(tmp_path, policy([kept]))))
    after = await seen(gateway, lambda state: state["overall"]["basis"] == "estimated")
    assert "ran earlier" in after["verdict"]["source"]
    assert after["overall"]["speedup"] > before["overall"]["speedup"]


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
    state = await seen(gateway, lambda state: state["overall"]["age"] is not None)
    assert (state["verdict"]["headline"], state["overall"]["speedup"]) == (headline, speedup)


async def test_a_slow_plain_engine_is_warned_of_and_an_old_figure_has_its_age(judged, monkeypatch):
    gateway = await judged()
    async with httpx.AsyncClient(verify=False, trust_env=False) as http:
        url = (await gateway.engines())["a"]["url"]
        (await http.post(f"{url}/emulator", json={"slowdown": 1.45})).raise_for_status()
    before = (await overview(gateway))["engines"][1]["speedup"]
    state = await seen(
        gateway, lambda state: "as long as a plain" in str(state["engines"][0]["warnings"])
    )
    assert state["engines"][1]["speedup"] < 1.2 * before
    assert (state["advice"]["confident"], "a" in state["advice"]["engines"]) != (True, True)

    monkeypatch.setattr(verdicts, "STALE", 0.0)
    state = await overview(gateway)
    assert state["verdict"]["headline"].startswith("No traffic for")
    assert (state["verdict"]["payoff"], state["overall"]["stale"]) == ("unknown", True)
    assert not (await scrape(gateway)).find("speedup_ratio")


async def test_a_gateway_without_traffic_learns_from_the_engines(stack, serve):
    entries = [await emulated(stack, each, scale=0.02) for each in (PLAIN, DRAFTING)]
    gateway = await serve(*entries, tuning={"candidates": [DRAFTING.to_config()]})
    http = await stack.enter_async_context(httpx.AsyncClient(verify=False, trust_env=False))

    async def around():
        body = chat(simulated={"workload": "math", "output_tokens": 100})
        await asyncio.gather(*(http.post(each["url"] + CHAT, json=body) for each in entries * 8))

    state = await seen(gateway, lambda state: state["verdict"]["payoff"] == "pays", around)
    assert (state["bypassed"], state["workloads"][-1]) == (True, "unclassified")
    assert state["by_workload"]["unclassified"]["share"] == pytest.approx(1)
    learned = state["engines"][1]["workloads"]["unclassified"]
    assert 2.5 < learned["tokens_per_step"] < 4 and len(learned["per_position"]) == 3

    async def advised():
        await around()
        return (await gateway.http.get("/admin/advice")).json()["pool"] == [
            DRAFTING.to_config()
        ] * 2

    await until(advised, 60)
    (workload,) = (await gateway.http.get("/admin/report")).json()["models"][0]["workloads"]
    assert (workload["workload"], workload["speedup"]["low"] > 1) == ("unclassified", True)
    assert 0 < workload["tpot"]["p50"] < workload["ttft"]["p99"]
    assert (await scrape(gateway)).sum("requests_total") == 0


@pytest.fixture
def first_spell(monkeypatch):
    """Spells follow the wall clock, and none begins near its end."""
    monkeypatch.setattr(holdouts, "time", SimpleNamespace(time=lambda: 0, monotonic=time.monotonic))


@pytest.mark.usefixtures("first_spell")
async def test_an_engine_that_joins_during_a_spell_is_not_pinned_too(stack, serve, tmp_path):
    a, b = [await emulated(stack, LIVE, scale=0.05) | {"name": name} for name in "ab"]
    holdout = {"share": 0.5, "spell": 3600}
    gateway = await serve(b, holdout=holdout)

    def modes(state):
        return {each["name"]: each["length"]["mode"] for each in state["engines"]}

    await seen(gateway, lambda state: modes(state) == {"b": "pinned"})
    both = policy([a, b], holdout=holdout, limits={"probe_interval": 0.05})
    gateway.gateway.reconfigure(load_config(write_policy(tmp_path, both)))
    await seen(gateway, lambda state: modes(state)["a"] != "fixed")
    await asyncio.sleep(3 * service.LOOK)
    assert modes(await overview(gateway)) == {"a": "live", "b": "pinned"}


@pytest.mark.usefixtures("first_spell")
@pytest.mark.parametrize("bypassed", [False, True])
async def test_a_holdout_pins_a_live_engine_for_its_spell_and_is_named(stack, serve, bypassed):
    entries = [await emulated(stack, LIVE, scale=0.05) for _ in range(2)]
    gateway = await serve(*entries, holdout={"share": 0.5, "spell": 3600})

    async def traffic():
        urls = [each["url"] if bypassed else gateway.url for each in entries * 3]
        body = chat(simulated={"output_tokens": 100})
        await asyncio.gather(*(gateway.http.post(url + CHAT, json=body) for url in urls))

    state = await seen(gateway, lambda state: state["overall"]["baseline"] == "length_0", traffic)
    assert "at length 0, less" in state["verdict"]["source"]
    assert sorted(each["length"]["mode"] for each in state["engines"]) == ["live", "pinned"]
    listed = (await gateway.http.get("/admin/requests")).json()["requests"]
    assert any("holdout" in each["reason"] for each in listed) != state["bypassed"] == bypassed
    assert (await gateway.http.get("/admin/report")).json()["models"][0]["holdout"]["gpu_hours"]


async def test_a_holdout_with_nothing_to_hold_out_says_so(stack, serve):
    gateway = await serve(await emulated(stack, DRAFTING), holdout={"share": 0.05})
    await until(lambda: "needs a plain engine" in gateway.gateway.warnings.get("holdout", ""))


async def test_advice_heeds_faulty_and_dead_engines_at_once(engine, serve):
    first, second = await engine(), await engine()
    gateway = await serve(first, second)
    await gateway.http.get("/admin/advice")
    for name, each, words in (("a", first, "Look at a first."), ("b", second, "No engine is up")):
        await each.stop()
        await gateway.status_of(name, "down")
        for advice in (
            (await overview(gateway))["advice"],
            (await gateway.http.get("/admin/advice")).json(),
        ):
            assert (advice["summary"].startswith(words), advice["confident"]) == (True, False)


async def test_requests_are_filtered_and_show_what_happened_beside_the_prediction(stack, serve):
    keys = [{"name": name, "key": f"key-{name}"} for name in ("one", "two")]
    rules = [{"keys": "two", "pin": "b"}]
    entries = [await emulated(stack, each) for each in (PLAIN, DRAFTING)]
    gateway = await serve(
        *entries, auth={"api_keys": keys, "admin_key": "admin"}, routing={"rules": rules}
    )
    for name, key, model in (("r1", "one", {}), ("r2", "two", {}), ("r3", "one", {"model": "no"})):
        headers = {"authorization": f"Bearer key-{key}", "x-request-id": name}
        await gateway.chat(headers=headers, max_tokens=20, ignore_eos=True, **model)
    await until(lambda: len(gateway.ended) == 3)

    async def get(path="", **params):
        headers = {"authorization": "Bearer admin"}
        return (
            await gateway.http.get(f"/admin/requests{path}", params=params, headers=headers)
        ).json()

    for params, ids in (
        ({}, ["r3", "r2", "r1"]),
        ({"key": "one"}, ["r3", "r1"]),
        ({"key": "one", "result": "ok"}, ["r1"]),
        ({"model": chat()["model"], "limit": 1}, ["r2"]),
        ({"key": "nobody"}, []),
        ({"result": "ended", "limit": 2}, ["r3", "r2"]),
        ({"result": "running"}, []),
    ):
        assert [each["id"] for each in (await get(**params))["requests"]] == ids
    pinned, refused = await get("/r2"), await get("/r3")
    assert (pinned["reason"], pinned["outcome"]["output_tokens"]) == (
        "a rule pins it to this engine",
        20,
    )
    assert (refused["result"], refused["engine"], refused["outcome"]["status"]) == (
        "refused",
        None,
        404,
    )
    assert (await get(result="fine"))["error"]["param"] == "result"
