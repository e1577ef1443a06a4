"""The operator's controls, on emulated engines that the gateway launches."""

import asyncio
import json
import logging
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from engines.emulator.options import Options
from engines.emulator.server import emulate
from gateway.config import load_config
from gateway.tuning.journal import Step, TuningJournal
from gateway.tuning.status import difference
from gateway.tuning.targets import TuningTarget
from policies.planning.lengths import with_adaptive_switched
from tests.gateway.tuning.test_auto import SCALE, decisions, doing, reload, traffic
from tests.support.gateways import DRAFTGATE, policy, served, write_policy
from tests.support.redis import redis_server
from tests.support.situations import GEMMA, mtp
from tests.support.tuning import order, report, waits_for
from tests.support.waiting import until

QUICK = {"cooldown": 0.05, "trial_requests": 24, "trial_uptime": 0.01}


@pytest.fixture
async def policy_file(stack, tmp_path):
    peer = await stack.enter_async_context(emulate(Options(GEMMA, time_scale=SCALE)))

    def write(mode="auto", entry=None, alone=False, lengths=(4,), **tuning):
        engines = [{"url": peer.url, "speculative": None}] * (not alone)
        contents = policy(
            [*engines, {"name": "b", "model": GEMMA, **(entry or {})}],
            launch={
                "command": [sys.executable, "-m", "engines.emulator"],
                "args": f"--time-scale {SCALE}",
            },
            limits={"probe_interval": 0.05},
            tuning=QUICK
            | {"mode": mode, "candidates": [{"method": "mtp", "lengths": lengths}]}
            | tuning,
        )
        return write_policy(tmp_path, contents)

    return write


def kept(path, *lengths):
    config = load_config(path)
    journal = TuningJournal(config.state_directory, print)
    steps = (Step(float(at), mtp(length)) for at, length in enumerate(lengths, 1))
    journal.set_history(config.launches[0], tuple(steps))
    journal.save(journal.snapshot())
    return path


async def runs(gateway, label):
    async def reached():
        engine = (await gateway.engines()).get("b", {})
        return (engine.get("setting"), engine.get("status")) == (label, "up") and engine

    return await until(reached, 60)


async def command(*args, status=0):
    done = await asyncio.to_thread(
        subprocess.run, [DRAFTGATE, *args], capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


async def test_a_kept_setting_outlasts_advise_mode_is_told_and_is_rolled_back_step_by_step(
    policy_file, caplog
):
    caplog.set_level(logging.INFO, "draftgate")
    differs = "b runs mtp-4, which the tuner kept, though the policy file says plain"
    path = kept(policy_file("advise"), 2, 4)
    async with served(path) as gateway:
        assert (await runs(gateway, "mtp-4"))["declared"] == "plain"
        await until(lambda: caplog.text.count(differs) == 1)
        reload(gateway, path)
        await until(lambda: caplog.text.count(differs) == 2)
        to_paste = f"{differs}\n    speculative: {json.dumps(mtp(4).to_config())}"
        assert to_paste in await command("tuning", "status", "--gateway", gateway.url)
        said = await command("tuning", "rollback", "--gateway", gateway.url)
        assert said.startswith("b returns to mtp-2. The tuner is paused")
        await runs(gateway, "mtp-2")
        await order(gateway, "rollback", all=True)
        await runs(gateway, "plain")
        assert decisions(gateway) == [
            ("roll_back", "mtp-4", "mtp-2"),
            ("roll_back", "mtp-2", "plain"),
        ]
        assert "order to rollback b" in caplog.text
        assert (await gateway.http.post("/admin/tuning/rollback")).status_code == 409


def test_a_difference_shows_even_between_settings_that_share_a_label():
    adaptive = with_adaptive_switched(mtp(4))
    target = TuningTarget("b", (GEMMA,), adaptive, mtp(4), (Step(1.0, adaptive),))
    assert difference(target).startswith("b runs mtp-4 with adaptive verification, which")
    assert difference(target).endswith("says mtp-4")


async def test_check_says_what_would_run_in_place_of_the_files_setting(policy_file):
    said = await command("check", kept(policy_file(), 4))
    assert "The tuner has kept mtp-4 for it, in place of plain" in said


@pytest.mark.parametrize("edit", [{"mode": "off"}, {"entry": {"speculative": None}}])
async def test_the_policy_file_takes_a_kept_setting_back(policy_file, edit):
    async with served(kept(policy_file(), 4)) as gateway:
        await runs(gateway, "mtp-4")
        reload(gateway, policy_file(**edit))
        await runs(gateway, "plain")
        assert decisions(gateway) == [("roll_back", "mtp-4", "plain")]
        assert report(gateway)["targets"][0]["pinned"] == ("entry" in edit)


async def test_a_setting_written_by_hand_stands_until_it_is_unpinned(policy_file):
    async with served(policy_file()) as gateway:
        await runs(gateway, "plain")
    by_hand = policy_file(entry={"speculative": mtp(1).to_config()})
    async with served(by_hand) as gateway, traffic(gateway) as replies:
        await until(lambda: len(replies) > 100)
        assert "written by hand" in report(gateway)["waiting"] and decisions(gateway) == []
        await order(gateway, "unpin", engine="b")
        await until(lambda: decisions(gateway), 60)


async def test_a_pause_holds_a_trial_where_it_is_and_a_rollback_ends_it(policy_file):
    path = policy_file(trial_uptime=600)
    async with served(path) as gateway, traffic(gateway) as replies:
        await doing(gateway, "comparing")
        pid = (await runs(gateway, "mtp-4"))["pid"]
        await order(gateway, "pause")
        gateway.gateway.reconfigure(load_config(policy_file(), flags={"server": {"port": 0}}))
        enough = len(replies) + 150
        await until(lambda: len(replies) > enough, 60)
        assert (await runs(gateway, "mtp-4"))["pid"] == pid and len(decisions(gateway)) == 1
        assert report(gateway)["trial"]["requests"] > QUICK["trial_requests"]
        await order(gateway, "rollback")
        await runs(gateway, "plain")
    async with served(path) as gateway, traffic(gateway):
        assert report(gateway)["waiting"].startswith("paused since 20")
        await order(gateway, "resume")
        await waits_for(gateway, "no change is worth")
        assert [action for action, *_ in decisions(gateway)] == ["try", "roll_back"]


async def test_each_trial_waits_for_a_person_and_then_for_a_window(policy_file):
    def window(hours):
        start, end = (datetime.now(UTC) + timedelta(hours=hours + n) for n in (0, 2))
        return [{"start": f"{start:%H:%M}", "end": f"{end:%H:%M}", "timezone": "UTC"}]

    def write(hours):
        candidates = [{"method": name, "lengths": [3, 4]} for name in ("eagle3", "mtp")]
        return policy_file("approve", candidates=candidates, windows=window(hours))

    async with served(write(3)) as gateway, traffic(gateway):
        await waits_for(gateway, "approval to try eagle3-3 on b")
        await order(gateway, "reject")
        await waits_for(gateway, "approval to try mtp-3 on b")
    async with served(write(3)) as gateway, traffic(gateway) as replies:
        (proposal,) = report(gateway)["proposals"]
        await order(gateway, "approve", engine=proposal["id"])
        await until(lambda: len(replies) > 100)
        assert "the next window, which opens on" in report(gateway)["waiting"]
        assert decisions(gateway) == []
        reload(gateway, write(-1))
        await until(lambda: len(decisions(gateway)) == 2, 60)
        assert decisions(gateway) == [("try", "plain", "mtp-3"), ("keep", "plain", "mtp-3")]


async def test_a_single_engine_is_tuned_and_rolled_back_by_a_canary_on_a_spare_gpu(policy_file):
    path = policy_file(entry={"gpus": [0]}, alone=True, spare_gpus=[5])
    async with served(path) as gateway, traffic(gateway):
        await doing(gateway, "canary")
        assert (
            await until(lambda: gateway.gateway.fleet.upstreams.get("b.canary"))
        ).endpoint.gpus == (5,)
        await runs(gateway, "mtp-4")
        await until(lambda: not report(gateway)["trial"])
        assert decisions(gateway) == [("try", "plain", "mtp-4"), ("keep", "plain", "mtp-4")]
        assert list(await gateway.engines()) == ["b"]
        await order(gateway, "rollback")
        await runs(gateway, "plain")
        await until(lambda: list(gateway.gateway.fleet.upstreams) == ["b"])


async def test_orders_reach_every_replica_and_outlast_the_loss_of_redis(engine, serve, tmp_path):
    attached = await engine()
    async with redis_server(tmp_path) as redis:
        sections = {"state": {"redis_url": f"redis://127.0.0.1:{redis.port}"}, "tuning": QUICK}
        one, other = await serve(attached, **sections), await serve(attached, **sections)
        await order(one, "pause")
        await until(lambda: report(other)["paused"])
        await redis.client.flushall()
        late = await serve(attached, **sections)
        await until(lambda: report(late)["paused"])
        await order(late, "resume")
        await until(lambda: not report(one)["paused"])
        assert [each["verb"] for each in report(one)["orders"]] == ["resume", "pause"]
    alone = await order(one, "pause")
    assert not alone["stored"] and "only this replica knows" in alone["message"]


async def test_a_bad_order_is_refused_and_changes_nothing(engine, serve):
    gateway = await serve(await engine(), tuning={"mode": "auto"} | QUICK)
    refusals = [
        ("pin", {}, 400, "Name the engine"),
        ("pin", {"engine": "a"}, 404, "can change are: none"),
        ("pause", {"engine": "a"}, 400, "whole tuner"),
        ("pause", {"all": True}, 400, "Only a rollback"),
        ("rollback", {"al": True}, 400, "unknown field"),
        ("rollback?engine=a", {}, 400, "JSON body"),
        ("approve", {}, 409, "No trial is waiting"),
        ("halt", {}, 400, "'pause'"),
    ]
    for verb, body, status, words in refusals:
        reply = await gateway.http.post(f"/admin/tuning/{verb}", json=body)
        assert reply.status_code == status and words in reply.json()["error"]["message"], verb
    assert report(gateway)["orders"] == []
    assert "nothing can be changed" in await until(lambda: gateway.gateway.warnings.get("tuning"))


@pytest.mark.parametrize("orders", [3, [{"time": 1e300, "verb": "resume"}]])
async def test_the_tuner_starts_paused_if_its_controls_cannot_be_read(
    engine, serve, tmp_path, orders
):
    (tmp_path / "controls.json").write_text(json.dumps({"version": 1, "data": {"orders": orders}}))
    gateway = await serve(await engine(), state={"directory": str(tmp_path)})
    assert "controls.json could not be read" in report(gateway)["hold"]
    assert list(tmp_path.glob("controls.json.set-aside-*"))
