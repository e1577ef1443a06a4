"""`tuning.mode: auto` on an emulated engine that the gateway launches, beside an attached one."""

import asyncio
import contextlib
import sys
import time

import httpx
import pytest

from engines.emulator.options import Options
from engines.emulator.server import emulate
from gateway.config import load_config
from gateway.tasks import background
from gateway.tuning.journal import Step, TuningJournal
from policies.settings import Setting
from tests.support.gateways import CHAT, chat, policy, served, write_policy
from tests.support.situations import GEMMA
from tests.support.waiting import until

SCALE = 0.1
MTP = [{"method": "mtp", "lengths": 4}]
# With EAGLE-3 this engine talks nonsense, and with DFlash it never loads. With MTP it crashes
# whenever the file that CRASH names exists.
EMULATOR = """
import os, runpy, sys, threading, time
from engines.emulator import answers
if "eagle3" in str(sys.argv):
    answers._OPENING, answers._WORDS = (), ("garbage",)
if "dflash" in str(sys.argv):
    time.sleep(300)
def crash():
    while not os.path.exists(os.environ["CRASH"]):
        time.sleep(0.05)
    os._exit(1)
if "mtp" in str(sys.argv):
    threading.Thread(target=crash, daemon=True).start()
runpy.run_module("engines.emulator", run_name="__main__")
"""


@pytest.fixture
async def policy_file(stack, tmp_path, monkeypatch):
    monkeypatch.setenv("CRASH", str(tmp_path / "crash"))
    peer = await stack.enter_async_context(emulate(Options(GEMMA, time_scale=SCALE)))

    def write(candidates, uptime=0.01, **entry):
        contents = policy(
            [{"url": peer.url, "speculative": None}, {"model": GEMMA, **entry}],
            launch={"command": [sys.executable, "-c", EMULATOR], "args": f"--time-scale {SCALE}"},
            limits={"probe_interval": 0.05},
            tuning={
                "mode": "auto",
                "candidates": candidates,
                "cooldown": 0.05,
                "trial_requests": 24,
                "trial_uptime": uptime,
            },
        )
        return write_policy(tmp_path, contents)

    return write


@contextlib.asynccontextmanager
async def traffic(gateway):
    """Yields the replies so far, and fails unless every one is whole and sound."""
    replies, done = [], asyncio.Event()

    async def user():
        body = chat(model=GEMMA, simulated={"workload": "math", "output_tokens": 60})
        while not done.is_set():
            replies.append(await gateway.http.post(CHAT, json=body))

    await gateway.status_of("b", "up")
    users = asyncio.gather(*(user() for _ in range(4)))
    try:
        yield replies
    finally:
        done.set()
        await users
    assert {reply.status_code for reply in replies} == {200}
    assert not any("garbage" in reply.text for reply in replies)


def decisions(gateway):
    found = gateway.gateway.tuner.report()["decisions"]
    return [(each["action"], each["from"], each["to"]) for each in reversed(found)]


async def doing(gateway, activity):
    await until(lambda: activity in (gateway.gateway.tuner.report()["activity"] or ""), timeout=60)


async def rolled_back(gateway):
    """Wait until the engine is plain and in service again, and return the reason."""

    async def back():
        engine = (await gateway.engines())["b"]
        last = decisions(gateway)[-1:]
        return last and last[0][0] == "roll_back" and engine["setting"] == "plain" and engine

    await until(back, timeout=60)
    await gateway.status_of("b", "up")
    return gateway.gateway.tuner.report()["decisions"][0]["reason"]


def reload(gateway, path):
    gateway.gateway.reconfigure(load_config(path, flags={"server": {"port": 0}}))


def keep(path, setting):
    config = load_config(path)
    journal = TuningJournal(config.state_directory, print)
    journal.set_history(config.launches[0], (Step(time.time(), setting),))
    journal.save(journal.snapshot())


async def test_bad_candidates_are_rolled_back_a_good_one_is_kept_and_all_is_remembered(policy_file):
    candidates = [{"method": name, "lengths": 4} for name in ("dspark", "eagle3", "mtp")]
    path = policy_file(candidates)
    story = [
        ("try", "plain", "dspark-4"),
        ("roll_back", "dspark-4", "plain"),
        ("try", "plain", "eagle3-4"),
        ("roll_back", "eagle3-4", "plain"),
        ("try", "plain", "mtp-4"),
        ("keep", "plain", "mtp-4"),
    ]
    async with served(path) as gateway, traffic(gateway):
        await until(lambda: len(decisions(gateway)) >= len(story), timeout=100)
        kept, _, garbled, _, failed, _ = (await gateway.http.get("/admin/tuning")).json()[
            "decisions"
        ]
        assert "did not start" in failed["reason"] and "peer" in garbled["reason"]
        assert kept["evidence"]["gain"] > 1
        await until(lambda: not gateway.gateway.sharing.lease.held)

    async with served(path) as gateway:
        assert decisions(gateway) == story
        assert (await gateway.engines())["b"]["setting"] == "mtp-4"
        (pool,) = gateway.gateway.tuner._journal._stored.pools.values()
        assert {each.setting.method for each in pool.memory.failures} == {"dspark", "eagle3"}

    async with served(policy_file(candidates, max_num_seqs=64)) as gateway:
        assert (await gateway.engines())["b"]["setting"] == "plain"


async def test_it_tunes_engines_whose_requests_all_come_from_another_balancer(policy_file):
    body = chat(model=GEMMA, simulated={"workload": "math", "output_tokens": 100})

    def user(name):
        async def ask():
            while True:
                try:
                    await http.post((await gateway.engines())[name]["url"] + CHAT, json=body)
                except httpx.HTTPError:  # it is restarting
                    await asyncio.sleep(0.1)

        return ask

    async with served(policy_file(MTP)) as gateway, httpx.AsyncClient(trust_env=False) as http:
        await gateway.status_of("b", "up")
        async with background(*map(user, "aaabbb")):
            await until(lambda: len(decisions(gateway)) >= 2, timeout=60)
        assert decisions(gateway)[:2] == [("try", "plain", "mtp-4"), ("keep", "plain", "mtp-4")]
        assert not gateway.ended


async def test_no_trial_starts_without_the_lease_and_one_that_is_cut_off_is_logged(policy_file):
    async def refuse():
        return False

    path = policy_file(MTP)
    async with served(path) as gateway:
        lease = gateway.gateway.sharing.lease
        lease.acquire, acquire = refuse, lease.acquire
        async with traffic(gateway) as replies:
            await until(lambda: len(replies) > 60)
            assert decisions(gateway) == []
            assert "lease" in gateway.gateway.tuner.report()["waiting"]
            lease.acquire = acquire
            await doing(gateway, "restarting")
    async with served(path) as gateway:
        assert decisions(gateway) == [("try", "plain", "mtp-4"), ("abandon", "mtp-4", "plain")]
        assert (await gateway.engines())["b"]["setting"] == "plain"


async def test_a_kept_setting_that_no_longer_starts_gives_way_to_the_declared_one(policy_file):
    path = policy_file([{"method": "dspark", "lengths": 4}])
    keep(path, Setting("dspark", 4))
    async with served(path) as gateway:
        assert "no longer starts" in await rolled_back(gateway)
        assert decisions(gateway) == [("roll_back", "dspark-4", "plain")]


async def test_a_candidate_that_crashes_after_it_has_answered_enough_fails_its_trial(
    policy_file, tmp_path
):
    async with served(policy_file(MTP, uptime=100)) as gateway:
        async with traffic(gateway) as replies:
            await doing(gateway, "comparing")
            enough = len(replies) + 150
            await until(lambda: len(replies) > enough, timeout=60)
        (tmp_path / "crash").touch()
        assert "under live traffic" in await rolled_back(gateway)
        assert [action for action, *_ in decisions(gateway)] == ["try", "roll_back"]


async def test_a_kept_setting_that_starts_to_crash_is_rolled_back_for_good(policy_file, tmp_path):
    path = policy_file(MTP)
    keep(path, Setting("mtp", 4))
    async with served(path) as gateway:
        await gateway.status_of("b", "up")
        (tmp_path / "crash").touch()
        assert "keeps crashing" in await rolled_back(gateway)
        (pool,) = gateway.gateway.tuner._pools.regroup()
        assert pool.tuner.memory.has_failed(Setting("mtp", 4), time.time())
        assert gateway.gateway.tuner.as_tuned(load_config(path).launches[0]).setting == Setting()


async def test_a_candidate_that_hangs_while_loading_does_not_hold_up_a_reload(policy_file):
    hanging = [{"method": "dflash", "lengths": 7}]
    async with served(policy_file(hanging)) as gateway:
        async with traffic(gateway):
            await doing(gateway, "restarting")
        reload(gateway, policy_file(hanging, max_num_seqs=64))
        supervisors = gateway.gateway.launcher.supervisors
        await until(lambda: "64" in supervisors["b"].launch.args, timeout=60)
        reloaded = supervisors["b"]
        assert reloaded.launch.setting == Setting()
        await until(lambda: reloaded.starts and len(decisions(gateway)) > 1, timeout=60)
        # The tuner or the launcher may see the reload first, and another trial may follow.
        ending = gateway.gateway.tuner.report()["decisions"][-2]
        assert (ending["action"], ending["to"], ending["reason"]) in [
            ("roll_back", "plain", "a reload has changed the launched engines"),
            ("abandon", "plain", "its entry in the policy file changed"),
        ]


async def test_a_candidate_that_is_removed_from_the_file_during_its_trial_is_not_kept(policy_file):
    async with served(policy_file(MTP, uptime=100)) as gateway, traffic(gateway):
        await doing(gateway, "comparing")
        reload(gateway, policy_file([]))
        assert "no longer a candidate" in await rolled_back(gateway)
        assert decisions(gateway) == [("try", "plain", "mtp-4"), ("roll_back", "mtp-4", "plain")]


@pytest.mark.parametrize("running", [True, False])
async def test_a_kept_setting_that_is_removed_from_the_file_is_given_up(policy_file, running):
    keep(policy_file(MTP), Setting("mtp", 4))
    async with served(policy_file(MTP if running else [])) as gateway:
        await gateway.status_of("b", "up")
        reload(gateway, policy_file([]))
        assert "kept earlier, is no longer a candidate" in await rolled_back(gateway)


async def test_no_engine_is_restarted_while_the_journal_cannot_be_saved(policy_file):
    path = policy_file(MTP)
    (load_config(path).state_directory / "tuning.json").mkdir(parents=True)
    async with served(path) as gateway, traffic(gateway):
        await until(lambda: "can't be saved" in (gateway.gateway.tuner.report()["waiting"] or ""))
        assert decisions(gateway) == []
        assert any("tuning.json can't be" in each for each in gateway.gateway.warnings.values())


async def test_the_load_that_is_planned_for_includes_the_queues_of_all_workers(
    engine, serve, monkeypatch
):
    gateway = (await serve(await engine(), limits={"probe_interval": 0.05})).gateway
    monkeypatch.setattr(type(gateway.workers), "queued", 9)
    await until(lambda: [pool.loads.usual(60) for pool in gateway.tuner._pools.regroup()] == [9])


async def test_a_damaged_journal_is_set_aside_with_a_warning(engine, serve, tmp_path):
    (tmp_path / "tuning.json").write_text('{"version": 1, "data": {"kept": 3}}')
    gateway = await serve(await engine(), state={"directory": str(tmp_path)})
    assert decisions(gateway) == []
    assert any("tuning.json was set aside" in each for each in gateway.gateway.warnings.values())
