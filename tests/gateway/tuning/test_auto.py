"""`tuning.mode: auto` on an emulated engine that the gateway launches, beside an attached one."""

import asyncio
import contextlib
import sys

import pytest

from engines.emulator.options import Options
from engines.emulator.server import emulate
from gateway.config import load_config
from gateway.tuning.journal import Journal
from policies.settings import Setting
from tests.support.gateways import CHAT, chat, policy, served, write_policy
from tests.support.situations import GEMMA
from tests.support.waiting import until

SCALE = 0.1
# With EAGLE-3 this engine talks nonsense.
EMULATOR = """
import runpy, sys
from engines.emulator import answers
if "eagle3" in str(sys.argv):
    answers._OPENING, answers._WORDS = (), ("garbage",)
runpy.run_module("engines.emulator", run_name="__main__")
"""


@pytest.fixture
async def policy_file(stack, tmp_path):
    peer = await stack.enter_async_context(emulate(Options(GEMMA, time_scale=SCALE)))

    def write(candidates, **entry):
        contents = policy(
            [{"url": peer.url, "speculative": None}, {"model": GEMMA, **entry}],
            launch={"command": [sys.executable, "-c", EMULATOR], "args": f"--time-scale {SCALE}"},
            limits={"probe_interval": 0.05},
            tuning={
                "mode": "auto",
                "candidates": candidates,
                "cooldown": 0.05,
                "trial_requests": 24,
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
        await until(lambda: not gateway.gateway.lease.held)

    async with served(path) as gateway:
        assert decisions(gateway) == story
        assert (await gateway.engines())["b"]["setting"] == "mtp-4"
        (pool,) = gateway.gateway.tuner._journal._stored.pools.values()
        assert {each.setting.method for each in pool.memory.failures} == {"dspark", "eagle3"}

    async with served(policy_file(candidates, max_num_seqs=64)) as gateway:
        assert (await gateway.engines())["b"]["setting"] == "plain"


async def test_no_trial_starts_without_the_lease_and_one_that_is_cut_off_is_logged(policy_file):
    async def refuse():
        return False

    path = policy_file([{"method": "mtp", "lengths": 4}])
    async with served(path) as gateway:
        lease = gateway.gateway.lease
        lease.acquire, acquire = refuse, lease.acquire
        async with traffic(gateway) as replies:
            await until(lambda: len(replies) > 60)
            assert decisions(gateway) == []
            assert "lease" in gateway.gateway.tuner.report()["waiting"]
            lease.acquire = acquire
            await until(lambda: "restarting" in (gateway.gateway.tuner.report()["activity"] or ""))
    async with served(path) as gateway:
        assert decisions(gateway) == [("try", "plain", "mtp-4"), ("abandon", "mtp-4", "plain")]
        assert (await gateway.engines())["b"]["setting"] == "plain"


async def test_a_kept_setting_that_no_longer_starts_gives_way_to_the_declared_one(policy_file):
    path = policy_file([])
    config = load_config(path)
    journal = Journal(config.state_directory, print)
    journal.keep(config.launches[0], Setting("dspark", 4))
    journal.save(journal.snapshot())
    async with served(path) as gateway:
        await until(lambda: decisions(gateway), timeout=60)
        await gateway.status_of("b", "up")
        assert decisions(gateway) == [("roll_back", "dspark-4", "plain")]


async def test_a_damaged_journal_is_set_aside_with_a_warning(engine, serve, tmp_path):
    (tmp_path / "tuning.json").write_text('{"version": 1, "data": {"kept": 3}}')
    gateway = await serve(await engine(), state={"directory": str(tmp_path)})
    assert decisions(gateway) == []
    assert any("tuning.json was set aside" in each for each in gateway.gateway.warnings.values())
