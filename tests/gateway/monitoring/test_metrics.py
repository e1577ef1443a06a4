import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from engines.wire.lengths import LengthStatus
from gateway.config import load_config
from gateway.monitoring import counts, overview
from tests.support.gateways import CHAT, GatewayProcess, chat, policy, write_policy
from tests.support.monitoring import Scrape, scrape
from tests.support.scripted import answer, hang
from tests.support.waiting import until, wait_for

MATH = {"x-draftgate-workload": "math"}


async def test_a_reply_is_counted_as_its_engine_described_it(engine, serve):
    gateway = await serve(await engine())
    for _ in range(3):
        await gateway.chat(headers=MATH)
    page, own = await scrape(gateway), {"engine": "a", "workload": "math"}

    assert page.sum("requests_total", result="ok", **own) == page.sum("requests_total") == 3
    assert page.sum("responses_total", route=CHAT, code="200") == 3
    assert page.sum("prompt_tokens_total", **own) == 3 * 50
    assert page.sum("output_tokens_total", **own) == 3 * 16
    assert page.sum("drafts_total", **own) == 3 * 4
    assert page.sum("drafted_tokens_total", **own) == page.sum("accepted_tokens_total") == 3 * 12
    by_position = page.find("accepted_tokens_by_position_total", **own)
    assert {each.labels["position"]: each.value for each in by_position} == dict.fromkeys("123", 12)
    assert page.sum("position_acceptance_ratio", position="3", **own) == pytest.approx(1)
    assert page.sum("routing_weight_ratio", **own) == page.sum("engine_up") == 1
    assert page.sum("request_duration_seconds_bucket", le="+Inf") == 3


async def test_a_stream_shows_when_its_first_token_came(engine, serve):
    quick = await engine()

    async def late(exchange, script=quick.script):
        await asyncio.sleep(0.11)
        await script(exchange)

    quick.script = late
    gateway = await serve(quick)
    await gateway.chat(stream=True)
    page = await scrape(gateway)
    assert page.sum("time_to_first_token_seconds_bucket", le="0.1") == 0
    assert page.sum("time_to_first_token_seconds_bucket", le="60.0") == 1
    assert page.sum("time_to_first_token_seconds_sum") > 0.1
    assert page.sum("time_per_output_token_seconds_count") == 1


async def test_failures_start_at_zero_and_retries_are_counted(engine, serve):
    gateway = await serve(*[await engine(answer({"error": {}}, 500)) for _ in "ab"])
    assert (await scrape(gateway)).sum("requests_total", result="failed", engine="b") == 0
    await gateway.chat()
    page = await scrape(gateway)
    assert page.sum("requests_total", result="failed") == page.sum("retries_total") == 1
    assert not page.find("request_duration_seconds_count")


async def test_the_queue_shows_while_requests_wait_and_after(engine, serve):
    limits = {"max_in_flight": 1, "queue_size": 1}
    gateway = await serve(await engine(hang), limits=limits)
    calls = [asyncio.create_task(gateway.chat()) for _ in range(2)]
    await until(lambda: gateway.gateway.dispatcher.queued)
    assert (await gateway.chat()).status_code == 429
    await until(lambda: gateway.gateway.monitoring.recent.ended)
    page = await scrape(gateway)
    assert page.sum("queued_requests") == page.sum("errors_total", code="queue_full") == 1
    for call in calls:
        call.cancel()

    async def left():
        return (await scrape(gateway)).sum("requests_total", result="hung_up") == 2

    await until(left)
    assert (await scrape(gateway)).sum("queue_wait_seconds_count") == 1


async def test_metrics_are_open_and_hold_nothing_that_a_client_chose(engine, serve):
    auth = {"api_keys": [{"name": "app", "key": "canary-1"}], "admin_key": "canary-2"}
    gateway = await serve(await engine(), auth=auth)
    key = {"authorization": "Bearer canary-1"}

    async def send(number):
        word = f"canary{number}"
        await gateway.chat(word, key | MATH | {"x-request-id": word})
        await gateway.chat(word, key, model=word)
        await gateway.chat(word, key | {"x-draftgate-workload": word})
        await gateway.chat(word, {"authorization": f"Bearer {word}"})
        await gateway.http.get(f"/v1/responses/{word}", headers=key)
        await gateway.http.get(f"/{word}", headers=key)

    await send(0)
    few = (await scrape(gateway)).find("responses_total")
    for number in range(1, 10):
        await send(number)
    text = (await gateway.http.get("/metrics")).text
    assert "canary" not in text
    assert len(Scrape(text).find("responses_total")) == len(few)
    assert Scrape(text).sum("requests_total") == 50


async def test_an_engine_that_left_is_scraped_a_last_time_and_then_forgotten(
    engine, serve, tmp_path, monkeypatch
):
    only = await engine()
    gateway = await serve(only)
    for number in range(5):
        await gateway.chat()
        renamed = policy([{"name": f"pod-{number}", "url": only.url}])
        gateway.gateway.reconfigure(load_config(write_policy(tmp_path, renamed)))
        await gateway.status_of(f"pod-{number}", "up")
    page = await scrape(gateway)
    assert page.sum("requests_total", engine="a") == 1
    assert not page.find("engine_up", engine="a")

    monkeypatch.setattr(counts, "LINGER", 0)
    monitoring = gateway.gateway.monitoring
    await until(lambda: len(monitoring.tally.rows) == 1 and len(monitoring.history.mix) <= 1)
    assert (await scrape(gateway)).values_of("engine") == {"", "pod-4"}


async def test_gpu_memory_is_shown_for_the_gpus_that_an_engine_has(
    engine, serve, tmp_path, monkeypatch
):
    usage = [{"gpu": n, "mem_usage": {"used_vram": 10**n, "total_vram": 500}} for n in range(3)]
    (tmp_path / "amd-smi").write_text(f"#!/bin/sh\necho '{json.dumps(usage)}'\n")
    (tmp_path / "amd-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    gateway = await serve({"url": (await engine()).url, "gpus": [1, 2]}, await engine())

    async def read():
        return (await scrape(gateway)).find("engine_gpu_memory_used_bytes")

    (used,) = await until(read)
    assert (used.labels, used.value) == ({"engine": "a"}, 110 << 20)


async def test_several_workers_add_up_in_metrics_history_and_log_even_when_one_dies(
    engine, tmp_path
):
    def use(gateway):
        def get(route):  # on a new connection, which any worker may accept
            return httpx.get(gateway.url + route, verify=False, trust_env=False, timeout=30)

        def send(count):
            with (
                httpx.Client(
                    headers={"connection": "close"}, verify=False, trust_env=False
                ) as http,
                ThreadPoolExecutor(4) as pool,
            ):
                replies = pool.map(
                    lambda _: http.post(gateway.url + CHAT, json=chat()), [0] * count
                )
                assert {reply.status_code for reply in replies} == {200}

        def tokens_in_history():
            recent = get("/admin/overview").json()["recent"]
            return round(recent["output_tokens_per_second"] * recent["seconds"])

        def logged():
            return [json.loads(line) for line in gateway.log.splitlines() if line[:1] == "{"]

        gateway.wait_healthy()
        workers = wait_for(lambda: len(pids := gateway.state()["workers"]) == 3 and pids)
        send(60)
        wait_for(lambda: Scrape(get("/metrics").text).sum("requests_total") == 60)
        wait_for(lambda: len(logged()) == 60)
        assert len(list(tmp_path.glob("draftgate-*/counts-*.msgpack"))) == 2

        os.kill(workers[1], signal.SIGKILL)
        wait_for(lambda: not psutil.pid_exists(workers[1]))
        wait_for(lambda: len({*get("/admin/state").json()["workers"], *workers}) == 4)
        assert [Scrape(get("/metrics").text).sum("requests_total") for _ in range(9)] == [60] * 9
        send(30)
        wait_for(lambda: Scrape(get("/metrics").text).sum("output_tokens_total") == 90 * 16)
        wait_for(lambda: tokens_in_history() == 90 * 16)

    flags = ("--engine", (await engine()).url, "--workers", 3)
    with GatewayProcess(tmp_path, *flags, env={"TMPDIR": str(tmp_path)}) as gateway:
        gateway.http.headers["connection"] = "close"
        await asyncio.to_thread(use, gateway)


async def test_lengths_modes_and_draft_latency_are_exported(lengths):
    async def between_probes():
        before, page, after = (
            await lengths.engines(),
            await scrape(lengths),
            await lengths.engines(),
        )
        return before["b"]["length"] == after["b"]["length"] and (page, after["b"]["length"])

    page, measured = await until(between_probes)
    modes = [each.labels["mode"] for each in page.find("engine_length_info")]
    assert modes == ["fixed", "live", "pinned", "fixed"]
    means = [each.value for each in page.find("engine_draft_length")]
    assert means == pytest.approx([0, measured["mean"], 2, 0], abs=0.01)
    assert [each.value for each in page.find("engine_max_draft_length")] == [0, 7, 7, 0]
    assert [each.value for each in page.find("engine_plugin_standing_aside")] == [0, 0, 0, 1]
    latency = page.sum("engine_draft_latency_seconds", engine="b", basis="measured")
    assert latency == measured["draft_latency"]
    assert page.sum("engine_draft_cost_ratio", engine="b") == latency / measured["step_times"]["0"]
    assert not page.find("engine_draft_latency_seconds", engine="c", basis="measured")


def test_where_the_plugin_has_no_figure_draft_latency_is_inferred_from_the_cost():
    engine = {"draft_cost": 0.5, "step_time": 0.03}
    overview._add_draft_latency(engine, LengthStatus("pinned", 2, 7, None))
    assert engine["draft_latency"] == pytest.approx(0.01)
    assert engine["draft_latency_basis"] == "inferred"


async def test_models_and_keys_have_bounded_series_of_their_own(engine, serve, monkeypatch):
    monkeypatch.setattr(counts, "MAX_TENANTS", 3)
    keys = [{"name": name, "key": f"secret-{name}"} for name in "abcd"]
    gateway = await serve(await engine(), auth={"api_keys": keys})
    await gateway.chat(model="invented", headers={"x-api-key": "secret-a"})
    for name in "aabcd":
        await gateway.chat(headers={"x-api-key": f"secret-{name}"})
    page = await scrape(gateway)
    tokens = {
        (each.labels["model"], each.labels["key"]): each.value
        for each in page.find("tenant_output_tokens_total")
    }
    model = chat()["model"]
    assert tokens == {("", "a"): 0, (model, "a"): 32, (model, "b"): 16, counts.OTHERS: 32}
    assert page.sum("tenant_requests_total") == page.sum("requests_total") == 6
    assert page.find("requests_total")[0].labels.keys() == {"engine", "workload", "result"}


async def test_buckets_can_be_set_to_any_bounds(engine, serve):
    buckets = {"time_to_first_token": [2.1, 2, 0.35, 2]}
    gateway = await serve(await engine(), metrics={"buckets": buckets})
    await gateway.chat(stream=True)
    await until(lambda: gateway.ended)
    (call,), tally = gateway.ended, gateway.gateway.monitoring.tally
    before = await scrape(gateway)
    for seconds in (0.34, 1.9, 2.05, 2.2):
        call.started = call.answered - seconds
        tally.add(call)
    page = await scrape(gateway)
    for name in ("time_to_first_token_seconds_bucket", "tenant_time_to_first_token_seconds_bucket"):
        bounds = [each.labels["le"] for each in page.find(name)]
        assert bounds == ["0.35", "2.0", "2.1", "+Inf"]
        assert [page.sum(name, le=le) - before.sum(name, le=le) for le in bounds] == [1, 2, 3, 4]
