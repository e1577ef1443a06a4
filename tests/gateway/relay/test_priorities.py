import asyncio
from math import inf, log

import pytest

from gateway.config import load_config
from gateway.errors import UsageError
from tests.gateway.relay.test_overload import gated
from tests.support.captures import MODEL
from tests.support.gateways import chat, policy, write_policy
from tests.support.monitoring import scrape
from tests.support.scripted import answer
from tests.support.waiting import until

KEYS = {"chat": 0, "other": 0, "batch": 10}
AUTH = {
    "api_keys": [{"name": name, "key": name, "priority": rank} for name, rank in KEYS.items()],
    "admin_key": "admin",
}
HEADER = "x-vllm-priority"


def of(key, **more):
    return {"x-api-key": key, **more}


async def arrive(gateway, *keys, **fields):
    """Start a request of each key, once the one before is on an engine, queued or refused."""
    service, tasks = gateway.gateway, []

    def seen():
        return service.fleet.in_flight("a") + service.dispatcher.queued + len(gateway.ended)

    for key in keys:
        before = seen()
        tasks.append(asyncio.create_task(gateway.chat(headers=of(key), user=key, **fields)))
        await until(lambda before=before: seen() > before)
    return tasks


async def finish(gate, tasks):
    for _ in tasks:
        gate.release()
    return [reply.status_code for reply in await asyncio.gather(*tasks)]


async def test_the_queue_goes_by_priority_and_keys_of_one_take_turns(engine, serve):
    a = await engine(gated(gate := asyncio.Semaphore(0)))
    gateway = await serve(a, auth=AUTH, limits={"max_in_flight": 1})
    tasks = await arrive(gateway, "batch", "batch", "chat", "chat", "chat", "other", "other")
    tasks += await arrive(gateway, "other", priority=20)
    assert set(await finish(gate, tasks)) == {200}
    served = " ".join(request.json["user"] for request in a.requests)
    assert served == "batch chat other chat other chat batch other"


async def test_a_full_queue_sheds_the_lowest_priority_which_misses_its_slo(engine, serve):
    a = await engine(gated(gate := asyncio.Semaphore(0)))
    slos = [{"name": "fast", "ttft": 600, "priorities": 0}, {"name": "rest", "ttft": 600}]
    limits = {"max_in_flight": 1, "queue_size": 2}
    gateway = await serve(a, auth=AUTH, limits=limits, slos=slos)
    tasks = await arrive(gateway, "batch", "batch", "batch", "chat", "batch")
    assert await finish(gate, tasks) == [200, 200, 429, 200, 429]
    await until(lambda: len(gateway.ended) == 5)
    page = await scrape(gateway)
    counted = {
        (each.labels["slo"], each.labels["key"], each.labels["result"]): each.value
        for each in page.find("slo_requests_total", model=MODEL)
    }
    assert counted == {
        **{("fast", "chat", "met"): 1, ("fast", "chat", "missed"): 0},
        **{("rest", "batch", "met"): 2, ("rest", "batch", "missed"): 2},
    }
    assert page.sum("tenant_queue_wait_seconds_count", key="chat") == 1

    async def shown():
        slos = (await gateway.http.get("/admin/state", headers=of("admin"))).json()["slos"]
        return [(each["requests"], each["goodput"]) for each in slos] == [(1, 1), (4, 0.5)]

    await until(shown)


async def test_a_request_that_no_engine_may_take_does_not_wait_to_be_told(engine, serve):
    a = await engine(gated(gate := asyncio.Semaphore(0)))
    routing = {"rules": [{"keys": "other", "bar": "a"}]}
    gateway = await serve(a, auth=AUTH, routing=routing, limits={"max_in_flight": 1})
    tasks = await arrive(gateway, "batch", "batch")
    assert (await gateway.chat(headers=of("other"))).json()["error"]["code"] == "no_engine"
    await finish(gate, tasks)


async def test_a_request_can_lower_its_priority_but_not_raise_it(engine, serve):
    gateway = await serve(a := await engine(), auth=AUTH)
    cases = [
        (of("batch"), {}, "10"),
        (of("batch"), {"priority": -5}, "10"),
        (of("batch", **{HEADER: "-5"}), {"priority": 30}, "10"),
        (of("batch"), {"priority": "30"}, "30"),
        (of("chat"), {"priority": "-5.0"}, "0"),  # which vLLM reads as -5
        (of("chat"), {"priority": 10**30}, str(2**63 - 1)),
        (of("chat"), {}, None),
    ]
    for headers, fields, _ in cases:
        await gateway.chat(headers=headers, **fields)
    assert [request.headers.get(HEADER) for request in a.requests] == [each[2] for each in cases]
    body = {"model": MODEL, "input": "a", "priority": -5}
    await gateway.http.post("/v1/embeddings", json=body, headers=of("batch"))
    assert a.requests[-1].json == body | {"priority": 10}


async def test_without_keys_a_requests_priority_is_passed_on_as_it_is(engine, serve):
    gateway = await serve(a := await engine())
    await gateway.chat(priority=-5)
    await until(lambda: gateway.ended)
    assert (a.requests[0].json, gateway.ended[0].request.priority) == (chat(priority=-5), -5)


async def test_with_an_slo_batch_waits_in_the_gateway_and_leaves_room(engine, serve):
    a = await engine(gated(gate := asyncio.Semaphore(0)))
    slos = [{"name": "fast", "ttft": 600, "priorities": 0}]
    gateway = await serve({"url": a.url, "max_num_seqs": 10}, auth=AUTH, slos=slos)
    tasks = await arrive(gateway, *["batch"] * 11, "chat", "chat")
    await until(lambda: len(a.requests) == 10)
    assert [request.json["user"] for request in a.requests] == ["batch"] * 9 + ["chat"]
    page = await scrape(gateway)
    assert (page.sum("queued_requests"), page.sum("engine_useful_concurrency")) == (3, 10)
    assert set(await finish(gate, tasks)) == {200}


async def test_a_slow_or_failed_request_misses_and_a_wrong_one_does_not_count(engine, serve):
    gateway = await serve(a := await engine(), slos=[{"name": "never", "ttft": 1e-9}])
    await gateway.chat(stream=True)
    for status in (400, 500):
        a.script = answer({"error": {"message": "no", "code": status}}, status)
        await gateway.chat()
    await until(lambda: len(gateway.ended) == 3)
    page = await scrape(gateway)
    assert page.sum("slo_requests_total", result="missed") == page.sum("slo_requests_total") == 2


def loaded(folder, *slos, **sections):
    engines = [{"model": "big"}, {"model": "small"}]
    return load_config(write_policy(folder, policy(engines, slos=slos, **sections)))


def test_live_lengths_and_the_tuner_get_each_models_strictest_limits(tmp_path):
    chat = {"name": "chat", "models": "small", "priorities": 0, "ttft": 1, "tpot": 0.02}
    rest = {"name": "rest", "models": "big", "ttft": 6, "tpot": 0.3}
    config = loaded(tmp_path, chat, rest, tuning={"max_time_per_token": 0.2})
    assert [launch.goal.tpot_limit for launch in config.launches] == [0.2, 0.02]
    big, small = (config.tuning.mean_slo(config.slo_on([m]), spread=2) for m in ("big", "small"))
    assert (big.ttft, big.tpot) == pytest.approx((6 / log(20), 0.15))
    assert (small.ttft, small.tpot) == (inf, 0.01)
    assert config.tuning.mean_slo(config.slo_on(["other"])).tpot == 0.2


@pytest.mark.parametrize(
    ("slos", "says"),
    [
        ([{"name": "a"}], "needs `ttft` or `tpot`"),
        ([{"name": "a", "ttft": 1, "percentile": 0.95}], "in percent"),
        ([{"name": "a", "ttft": 1}, {"name": "b", "ttft": 2, "priorities": 5}], "'a' covers all"),
    ],
)
def test_an_slo_that_cannot_apply_is_refused(tmp_path, slos, says):
    with pytest.raises(UsageError, match=says):
        loaded(tmp_path, *slos)
