"""`draftgate report`, and the history behind it."""

import asyncio
import contextlib
import json
import sqlite3
import time

import pytest
from typer.testing import CliRunner

from gateway.cli import build_app
from gateway.config import load_config
from gateway.errors import UsageError
from gateway.monitoring.counts import WAITED
from gateway.monitoring.savings import archive
from gateway.monitoring.savings import service as savings
from gateway.monitoring.savings.archive import ANSWERS, LEDGER, Archive, Past, SettingChange
from gateway.monitoring.savings.redis_history import RedisHistory
from gateway.monitoring.savings.reports import report
from gateway.monitoring.savings.stores import DAY, Additions, FileStore
from policies.planning.tuner import Action, Decision
from tests.support.gateways import policy, served, write_policy
from tests.support.monitoring import (
    DRAFTING,
    PLAIN,
    caught_up,
    emulated,
    scrape,
    send_each_workload,
)
from tests.support.redis import redis_server

ROUND_ROBIN = {"routing": {"policy": "round_robin"}, "limits": {"probe_interval": 0.05}}


async def reported(gateway, **params):
    return (await gateway.http.get("/admin/report", params=params)).raise_for_status().json()


async def run_report(gateway, *flags):
    words = ["report", "--gateway", gateway.url, *map(str, flags)]
    app = build_app(["report"])
    return (await asyncio.to_thread(CliRunner().invoke, app, words, catch_exceptions=False)).stdout


async def test_the_report_gives_the_saving_for_each_workload_with_its_changes(judged, tmp_path):
    gateway = await judged()
    evidence = {"gain": 1.12, "gain_range": [1.08, 1.16]}
    gateway.gateway.tuner._journal.record(Decision("b", Action.KEEP, PLAIN, DRAFTING, "", evidence))
    await caught_up(gateway)
    found = json.loads(await run_report(gateway, "--gpu-hour-price", 2, "--days", 1, "--json"))
    speedup, (model,) = found["speedup"], found["models"]
    assert 1 < speedup["low"] < speedup["value"] < speedup["high"] < 2
    saved = found["gpu_hours_saved"]["value"]
    priced = found["gpu_hours_used"] - found["gpu_hours_unpriced"]
    assert saved == pytest.approx(priced * (speedup["value"] - 1))
    assert found["money_saved"]["value"] == pytest.approx(2 * saved)
    assert (await scrape(gateway)).sum("saved_gpu_seconds_total") == pytest.approx(saved * 3600)
    workloads = model["workloads"]
    assert [each["workload"] for each in workloads] == ["chat", "code", "math", "tool_use"]
    assert sum(each["gpu_hours_saved"]["value"] for each in workloads) == pytest.approx(saved)
    assert sum(each["requests"] for each in workloads) == len(gateway.ended)
    made = [
        sum(call.outcome.output_tokens for call in gateway.ended if call.request.workload == name)
        for name in ("chat", "code", "math", "tool_use")
    ]
    assert [each["output_tokens"] for each in workloads] == made
    assert all(0 < each["ttft"]["p50"] <= each["ttft"]["p99"] for each in workloads)

    text = await run_report(gateway, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    for part in (f"Speedup {speedup['value']:.2f}×", "SIMULATED", "tool_use", "+12.0% (+8.0% to"):
        assert part in text and part in page
    assert "<script" not in page and "money saved" not in page
    with pytest.raises(UsageError, match="--gpu-hour-price"):
        await run_report(gateway, "--gpu-hour-price", "nan")


def test_time_in_queues_does_not_count_against_a_workloads_speedup():
    quick = {"output_tokens": 100, "duration sum": 2.0, "first_token_time sum": 0.2}
    queued = quick | {"duration sum": 12.0, "first_token_time sum": 10.2, WAITED: 10.0}
    rows = {(1, "m", ANSWERS, "code"): quick, (1, "m", ANSWERS, "chat"): queued}
    rows[1, "m", LEDGER, "mtp-2"] = {"used": 4.0, "plain": 8.0, "tokens": 200}
    (model,) = report(Past(rows, []), 1, None, DAY)["models"]
    assert [each["speedup"]["value"] for each in model["workloads"]] == pytest.approx([2, 2])


async def test_history_and_the_baseline_outlast_a_restart_and_a_change_is_noted(
    stack, tmp_path, monkeypatch
):
    monkeypatch.setattr(savings, "SETTLED", 0.0)
    plain, drafting = [await emulated(stack, each) for each in (PLAIN, DRAFTING)]
    async with served(write_policy(tmp_path, policy([plain, drafting], **ROUND_ROBIN))) as gateway:
        assert "No engine has served" in await run_report(gateway)
        await send_each_workload(gateway, 8)
        first = await caught_up(gateway)
    async with served(write_policy(tmp_path, policy([drafting], **ROUND_ROBIN))) as gateway:
        assert (await reported(gateway))["gpu_hours_saved"] == first["gpu_hours_saved"]
        await send_each_workload(gateway, 4)
        second = await caught_up(gateway)
    assert second["requests"] == 48
    assert second["gpu_hours_saved"]["value"] > first["gpu_hours_saved"]["value"]
    (change,) = second["models"][0]["changes"]
    assert (change["by"], change["from"], change["to"]) == (
        "operator",
        "dflash-3 + plain",
        "dflash-3",
    )
    assert change["gain"]["value"] > 1


async def test_replicas_count_the_engines_work_once_and_all_their_requests(stack, serve, tmp_path):
    redis = await stack.enter_async_context(redis_server(tmp_path))
    state = {"redis_url": f"redis://127.0.0.1:{redis.port}"}
    entries = [await emulated(stack, each) for each in (PLAIN, DRAFTING)]
    replicas = [await serve(*entries, state=state, **ROUND_ROBIN) for _ in range(2)]
    for each in replicas:
        await caught_up(each)
    for each in replicas:
        await send_each_workload(each, 4)
    for each in replicas:
        await caught_up(each)
    one, other = [await reported(each) for each in replicas]
    made = sum(call.outcome.output_tokens for each in replicas for call in each.ended)
    assert one["requests"] == other["requests"] == 32
    assert 0.8 * made <= one["output_tokens"] == other["output_tokens"] <= made
    keys = await redis.client.keys("*history:v1:[st]*s:*")
    assert keys and all([0 < await redis.client.ttl(key) <= 90 * DAY for key in keys])


async def test_a_write_to_redis_counts_once_and_another_replica_takes_over(stack, tmp_path):
    redis = await stack.enter_async_context(redis_server(tmp_path))
    one, other = (RedisHistory(f"redis://127.0.0.1:{redis.port}", "pool", "") for _ in range(2))
    batch = Additions({(5, "own"): 1.0}, {(5, "shared"): 1.0})
    await one.write(batch, 5)
    one._serial -= 1  # as if the answer had been lost
    await one.write(batch, 5)
    await other.write(batch, 5)
    assert (await other.read([5])).sums == {(5, "own"): 2, (5, "shared"): 1}
    await one.close()
    await other.write(batch, 5)
    assert (await other.read([5])).sums[5, "shared"] == 2
    await other.close()


@pytest.fixture
def kept(tmp_path):
    """An archive in a file, with its warnings."""
    entries, warnings = [{"url": "http://127.0.0.1:1"}], {}
    config = load_config(
        write_policy(tmp_path, policy(entries, state={"directory": str(tmp_path)}))
    )
    return Archive(config, warnings.__setitem__), warnings


async def test_history_lasts_90_days(kept, monkeypatch):
    history, today = kept[0], archive.today()
    for ago in (90, 89, 7, 6, 0):
        monkeypatch.setattr(archive, "today", lambda ago=ago: today - ago)
        history.add("m", LEDGER, "x", {"used": 3600, "plain": 5400}, shared=True)
        history.note(str(ago), SettingChange((today - ago) * DAY, "m", "tuner", "a", "b"))
        await history.save()
    for days, hours in ((90, 2.0), (7, 1.0), (1, 0.5)):
        found = report(await history.read(days), days, None, time.time())
        assert (found["gpu_hours_saved"]["value"], found["speedup"]["value"]) == (hours, 1.5)
        assert len(found["models"][0]["changes"]) == len(found["models"][0]["by_day"]) == 2 * hours


async def test_the_file_keeps_90_days_and_a_wrong_clock_deletes_none(tmp_path):
    store = FileStore(tmp_path / "history.sqlite", print)

    async def days_after(*days):
        await store.write(Additions({(day, "used"): 1.0 for day in days}), max(days))
        return sorted(day for day, _ in (await store.read([1, 9000])).sums)

    assert await days_after(1, 2) == [1, 2]
    assert await days_after(9000) == [1, 2, 9000]
    assert await days_after(*range(3, 101)) == [*range(11, 101), 9000]


async def test_a_damaged_history_is_set_aside_and_a_newer_one_is_left_alone(kept, tmp_path):
    (history, warnings), path = kept, tmp_path / "history.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as file:
        file.execute("PRAGMA user_version = 2")
    newer = path.read_bytes()
    history.add("m", LEDGER, "x", {"used": 1}, shared=True)
    await history.save()
    assert ("version 2" in warnings["history"], path.read_bytes()) == (True, newer)

    path.write_bytes(b"not a database" * 100)
    await history.save()
    assert next(tmp_path.glob("history.sqlite.set-aside-*")).read_bytes().startswith(b"not a")
    assert list((await history.read(1)).rows.values()) == [{"used": 1}]
    assert warnings["history"] is None
