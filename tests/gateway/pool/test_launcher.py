"""Edits to the policy file, and faults, with engines that the gateway launched."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from engines.launch import process, supervisor
from engines.launch.command import Launch
from engines.launch.supervisor import Phase
from engines.plugin import protocol
from gateway.config import load_config
from gateway.pool import launcher
from gateway.pool.rollouts import Rejection, plan
from tests.support import fake_vllm
from tests.support.captures import MODEL
from tests.support.gateways import policy, served, write_policy
from tests.support.waiting import until


class Pool:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack

    def write(self, *engines, sections=None, **launch):
        entries = [{"model": MODEL, **each} for each in engines or ({}, {})]
        launch = {"command": fake_vllm.COMMAND, "probation": 0.2} | launch
        sections = {"limits": {"probe_interval": 0.05}} | (sections or {})
        return write_policy(self.folder, policy(entries, launch=launch, **sections))

    async def start(self, *engines, **launch):
        self.served = await self.stack.enter_async_context(served(self.write(*engines, **launch)))
        self.gateway = self.served.gateway
        self.launcher = self.gateway.launcher
        await until(lambda: self.launcher.supervisors and self.is_up())
        return self.pids()

    def edit(self, *engines, **launch):
        self.gateway.reconfigure(load_config(self.write(*engines, **launch)))

    def is_up(self):
        return all(each.in_service for each in self.gateway.fleet.upstreams.values())

    def pids(self):
        return {name: each.pid for name, each in self.launcher.supervisors.items()}

    @property
    def warning(self):
        return self.gateway.warnings.get("launch", "")

    async def undone(self):
        await until(lambda: "was undone" in self.warning and self.is_up())

    async def applied(self):
        wanted = {each.name: each for each in self.gateway.config.launches}
        await until(lambda: self.launcher.declared == wanted and self.is_up() and not self.warning)

    async def stays(self):
        """Nothing is restarted over several turns of the launcher."""
        before = dict(self.launcher.supervisors)
        for _ in range(10):
            await asyncio.sleep(launcher._POLL)
            assert self.launcher.supervisors == before and self.is_up()


@pytest.fixture
def pool(tmp_path, stack, monkeypatch):
    monkeypatch.setattr(launcher, "_NOTICE", 0)
    monkeypatch.setattr(launcher, "_POLL", 0.01)
    monkeypatch.setattr(supervisor, "FIRST_BACKOFF", 0.01)
    return Pool(tmp_path, stack)


async def test_a_bad_flag_stops_at_one_engine_whatever_is_reloaded_afterwards(pool):
    before = await pool.start({}, {}, {})
    pool.edit({}, {}, {}, args="--unknown")
    await pool.undone()
    assert "engine a exited with status 1 while loading: vLLM refused --unknown" in pool.warning
    for engines in [({}, {}, {}), ({}, {"max_num_seqs": 8}, {})]:
        pool.edit(*engines, args="--unknown")
        await pool.stays()
        assert "was undone" in pool.warning

    failed = pool.pids()["a"]
    pool.edit({}, {}, {}, args="--unknown --dtype half")  # a wrong fix goes to the same engine
    await until(lambda: pool.pids()["a"] not in (failed, None) and pool.is_up())
    await pool.stays()
    assert [pool.pids()[name] for name in "bc"] == [before["b"], before["c"]]
    assert (await pool.served.chat()).status_code == 200

    pool.edit({}, {}, {}, args="--dtype half")
    await pool.applied()


@pytest.mark.parametrize(
    "args", ["--dtype half --no-such-flag", "--dtype bad --dtype half", "--dtype=half"]
)
def test_an_edit_is_told_apart_even_where_it_changes_no_value_of_a_flag(args):
    def launches(args):
        return {"a": Launch("a", MODEL, Path("a.log"), args=tuple(args.split()))}

    declared = launches("--dtype half")
    pending = plan(declared, wanted := launches(args))
    assert Rejection(pending[0], wanted, "").bars(pending[0], pending)


async def test_an_edit_that_crashes_soon_after_the_start_is_undone_too(pool, caplog):
    before = await pool.start(sections={"auth": {"engine_key": "sk-engine"}})
    pool.edit(env={"FAKE_LIFE": 1}, probation=600, sections={"auth": {"engine_key": "sk-new"}})
    await pool.undone()
    await pool.stays()
    assert pool.pids()["b"] == before["b"]
    assert pool.gateway.fleet.upstreams["b"].endpoint.api_key == "sk-engine"
    log = pool.launcher.supervisors["a"].launch.log.read_text()
    for private in ("sk-new", "my diagnosis"):
        assert private in log and private not in caplog.text + pool.warning


async def test_an_edit_that_starts_but_makes_no_tokens_is_undone_in_an_idle_pool(pool, monkeypatch):
    monkeypatch.setattr(launcher, "RECOVERY", 1)
    before = await pool.start()
    pool.edit(args="--mute")
    await pool.undone()
    assert "engine a started but does not serve" in pool.warning
    assert pool.pids()["b"] == before["b"]


async def test_an_edit_that_crashes_twice_after_its_probation_is_undone(pool):
    await pool.start({})
    pool.edit({}, args="--dtype half", probation=0.01)
    await pool.applied()
    await until(lambda: not pool.launcher._on_probation())
    engine = pool.launcher.supervisors["a"]
    for starts in (1, 2):
        await until(lambda starts=starts: engine.starts == starts)
        os.kill(engine.pid, signal.SIGKILL)
    await pool.undone()
    assert pool.launcher.declared["a"].args == ()


async def test_a_launch_that_hangs_is_given_up_and_never_blocks_the_next_edit(pool):
    before = await pool.start()
    pool.edit(args="--hang")
    await until(lambda: pool.launcher.declared["a"].args)
    pool.edit(args="--hang", startup_timeout=0.3)
    await pool.undone()
    assert "was not ready after 0.3 s" in pool.warning
    assert (pool.launcher.declared["a"].args, pool.pids()["b"]) == ((), before["b"])
    pool.edit()
    await pool.applied()


async def test_a_launch_that_hangs_in_silence_is_undone_long_before_its_timeout(pool, monkeypatch):
    monkeypatch.setattr(launcher, "HANG_TIME", 0)
    before = await pool.start()
    pool.launcher.supervisors["a"].load_time = 0.2
    pool.edit(args="--hang")
    await pool.undone()
    assert "engine a hung for 1 s while loading" in pool.warning
    assert pool.pids()["b"] == before["b"]


async def test_a_new_checkpoint_may_download_in_silence_but_draws_a_warning(pool, monkeypatch):
    monkeypatch.setattr(launcher, "HANG_TIME", 0)
    await pool.start({})
    pool.launcher.supervisors["a"].load_time = 0.01
    pool.edit({"speculative": {"method": "eagle3", "model": "org/new"}}, args="--hang")
    await until(lambda: pool.launcher.supervisors["a"].silent_for() > 0.5)
    await until(lambda: "is slow to load" in pool.warning)


async def test_a_bad_edit_of_one_engine_does_not_hold_up_a_good_edit_of_another(pool):
    await pool.start()
    pool.edit({"args": "--fail"}, {"max_num_seqs": 8})
    await until(lambda: pool.launcher.declared["b"].batch_limit == 8)
    await pool.undone()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([{}, {}], [{"name": "x"}, {"name": "y"}]),
        ([{"gpus": [0]}, {"gpus": [1]}], [{"name": "x", "gpus": [0, 1]}]),
    ],
)
async def test_engines_that_leave_come_back_if_their_successors_fail(pool, old, new):
    await pool.start(*old)
    pool.edit(*new, args="--fail")
    await pool.undone()
    assert pool.pids().keys() == {"a", "b"}
    assert (await pool.served.chat()).status_code == 200
    pool.edit(*new)
    await pool.applied()


async def test_an_engine_that_leaves_serves_until_the_one_that_stays_is_back(pool):
    await pool.start({}, {}, {})
    ready, fleet = [], pool.gateway.fleet
    fleet.on_change.append(lambda: ready.append(any(map(pool.launcher._runs, "abc"))))
    pool.edit({}, args="--unknown")
    await pool.undone()
    await until(lambda: list(pool.pids()) == ["a"])
    assert all(ready)


async def test_the_last_good_launch_includes_its_config_file(pool):
    file = pool.folder / "vllm.yaml"
    file.write_text("dtype: half")
    await pool.start({}, args=f"--config {file}")
    file.write_text("dtype: broken")
    pool.edit({}, args=f"--config {file} --fail")
    await pool.undone()
    log = pool.launcher.declared["a"].log
    assert str(log.with_suffix(".config.yaml")) in log.read_text().splitlines()[-1]
    assert log.with_suffix(".config.yaml").read_text() == "dtype: half"


async def test_the_last_good_launch_outlasts_the_gateway_but_its_secrets_do_not(pool):
    def sections(key):
        return {"state": {"directory": str(pool.folder)}, "auth": {"engine_key": key}}

    stored = pool.folder / "launches.json"
    await pool.start(args="--dtype half", env={"HF_TOKEN": "hf-old"}, sections=sections("sk-old"))
    await until(lambda: stored.exists() and len(json.loads(stored.read_text())["data"]) == 2)
    await pool.stack.aclose()
    assert "-old" not in stored.read_text()

    await pool.start(args="--fail", env={"HF_TOKEN": "hf-new"}, sections=sections("sk-new"))
    await pool.undone()
    await pool.stays()
    for each in pool.launcher.declared.values():
        assert (each.args, each.api_key) == (("--dtype", "half"), "sk-new")
        assert each.env == {"HF_TOKEN": "hf-new"}
    assert "--fail" not in stored.read_text()

    pool.edit(args="--dtype auto", sections=sections("sk-new"))
    await pool.applied()
    await until(lambda: stored.read_text().count('"auto"') == 2)


async def test_a_wedged_engine_is_restarted(pool, monkeypatch):
    monkeypatch.setattr(process, "STOP_TIMEOUT", 0.1)
    limits = {"limits": {"probe_interval": 0.05, "stall_timeout": 0.3}}
    await pool.start({}, sections=limits)
    engine = pool.launcher.supervisors["a"]
    os.kill(frozen := engine.pid, signal.SIGSTOP)
    await until(lambda: engine.pid not in (frozen, None) and engine.phase is Phase.RUNNING)
    assert engine.failure.startswith("was wedged")


async def test_a_live_engine_follows_the_policys_goal_without_a_restart(pool):
    speculative = {"method": "dflash", "num_speculative_tokens": 7}
    entry = {"model": "Qwen/Qwen3-8B", "speculative": speculative, "live_length": True}
    command = [sys.executable, "-m", "engines.emulator"]
    before = await pool.start(
        entry, command=command, sections={"routing": {"objective": "latency"}}
    )

    async def goal():
        reply = await pool.gateway.fleet.upstreams["a"].client.fetch(protocol.ROUTE)
        status = json.loads(reply.body)
        return status["mode"], status["objective"], status["tpot_limit"]

    async def is_told():
        return await goal() == ("live", "throughput", 0.05)

    assert await goal() == ("live", "latency", None)
    pool.edit(entry, command=command, sections={"tuning": {"max_time_per_token": 0.05}})
    await until(is_told)
    assert pool.pids() == before
    os.kill(before["a"], signal.SIGKILL)
    await until(lambda: pool.launcher.supervisors["a"].starts == 2)
    await until(is_told)


async def test_engines_run_and_warn_where_their_logs_cannot_be_written(pool, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(pool.folder))
    (pool.folder / "file").touch()
    await pool.start({}, log_directory="file/logs")
    await until(lambda: "can't be written" in pool.warning)
