"""Engines whose length is live: the tuner and the advice choose drafters, never lengths."""

import json
import sys
from dataclasses import replace

import pytest

from engines.emulator.options import Options
from engines.emulator.server import emulate
from gateway.config import load_config
from gateway.tuning.journal import Step, TuningJournal
from gateway.tuning.pools import is_allowed
from gateway.tuning.targets import TuningTarget
from policies.planning.evidence import Memory
from policies.planning.lengths import ADAPTIVE
from policies.planning.plans import Plan
from policies.planning.running import advise
from policies.planning.tuner import Limits, Tuner
from policies.settings import Setting
from tests.gateway.tuning.test_advice_routes import advice, send
from tests.gateway.tuning.test_auto import decisions, traffic
from tests.support.gateways import policy, served, write_policy
from tests.support.situations import GEMMA, PLAIN, evidence, mtp, situation
from tests.support.waiting import until

MTP = {"method": "mtp", "num_speculative_tokens": 5}
LIVE_MTP, LIVE_DFLASH = Setting("mtp", 5, live=True), Setting("dflash", 15, live=True)
LAUNCHED = {"model": GEMMA, "speculative": MTP, "live_length": True}


def as_live(setting, fixed, batch=32):
    """Evidence on a live engine that has settled on the length of `fixed`."""
    return replace(evidence(fixed, batch), setting=setting, drafted=fixed.length)


def allowed(tmp_path, setting, **sections):
    config = load_config(write_policy(tmp_path, policy([LAUNCHED], **sections)))
    launch = config.launches[0]
    target = TuningTarget(launch.name, (launch.model,), launch.setting, launch.setting, ())
    return is_allowed(setting, target, [], config)


def adaptive(setting):
    return replace(setting, options=json.dumps({ADAPTIVE: True}))


def test_adaptive_verification_is_offered_for_every_model_drafter_that_can_have_it(tmp_path):
    tuning = {"candidates": ["dflash", "ngram", {"method": "eagle3", ADAPTIVE: False}]}
    assert allowed(tmp_path, adaptive(LIVE_MTP), tuning=tuning)
    assert allowed(tmp_path, adaptive(LIVE_DFLASH), tuning=tuning)
    assert not allowed(tmp_path, adaptive(Setting("ngram", 8, live=True)), tuning=tuning)
    assert not allowed(tmp_path, adaptive(Setting("eagle3", 7, live=True)), tuning=tuning)
    assert not allowed(tmp_path, adaptive(LIVE_MTP), launch={"args": "--enforce-eager"})
    assert not allowed(tmp_path, LIVE_DFLASH)


def test_live_engines_that_differ_only_in_their_longest_length_are_left_alone():
    short = replace(LIVE_MTP, length=2)
    pool = [LIVE_MTP, short, short]
    seen = [as_live(LIVE_MTP, mtp(4)), as_live(short, mtp(2))]
    known = replace(situation(pool, load=96, seen=seen), candidates=(LIVE_MTP,))
    assert Tuner(Memory(), Limits()).look(known, 96, 0) == []
    found = advise(known, 0.02, (8, 900))
    assert (found.pool, found.flexible, found.live_length) == (pool, None, None)


def test_in_a_pool_of_both_kinds_each_engine_keeps_its_kind():
    seen = [as_live(LIVE_MTP, mtp(1)), as_live(LIVE_DFLASH, Setting("dflash", 7)), mtp(4)]
    known = situation([LIVE_MTP, PLAIN], [LIVE_DFLASH, mtp(4)], 64, seen)
    assert Plan(known).pool == [LIVE_DFLASH, mtp(4)]


def test_a_live_setting_is_judged_by_what_it_did_at_the_nearest_load():
    quiet, busy = as_live(LIVE_MTP, mtp(5), 2), as_live(LIVE_MTP, mtp(1), 128)
    for load, length in (8, 5), (512, 1):
        fixed = Plan(situation([mtp(length)] * 4, load=load)).present
        live = replace(situation([LIVE_MTP] * 4, load=load), evidence=(quiet, busy))
        assert Plan(live).present.tokens_per_second == pytest.approx(
            fixed.tokens_per_second, rel=0.02
        )


def test_a_kept_setting_does_not_outlast_a_change_of_live_length(tmp_path):
    fixed, live = (
        load_config(write_policy(tmp_path, policy([LAUNCHED | {"live_length": on}]))).launches[0]
        for on in (False, True)
    )
    journal = TuningJournal(tmp_path, print)
    journal.set_history(fixed, (Step(1.0, mtp(2)),))
    assert journal.history(fixed) and not journal.history(live)


async def test_an_attached_engine_that_runs_the_plugin_gets_no_advice_on_lengths(stack, serve):
    engine = await stack.enter_async_context(emulate(Options(GEMMA, LIVE_MTP, time_scale=0.1)))
    tuning = {"candidates": [{"method": "mtp", "lengths": [1, 2, 3]}]}
    gateway = await serve({"url": engine.url, "speculative": MTP}, tuning=tuning)
    await send(gateway, 64)
    found = await advice(gateway)
    assert (found["pool"], found["change"], found["live_length"]) == ([MTP], "", None)
    assert [each["setting"] for each in found["predictions"]] == ["mtp-live"]
    assert any("mtp-live with adaptive verification" in each for each in found["reasons"])


async def test_trials_on_a_live_engine_keep_it_live_and_wait_while_it_is_pinned(stack, tmp_path):
    peer = await stack.enter_async_context(emulate(Options(GEMMA, LIVE_MTP, time_scale=0.1)))
    contents = policy(
        [{"url": peer.url, "speculative": MTP}, LAUNCHED],
        launch={"command": [sys.executable, "-m", "engines.emulator"], "args": "--time-scale 0.1"},
        limits={"probe_interval": 0.05},
        tuning={
            "mode": "auto",
            "candidates": [{"method": "dflash", "lengths": [3, 7], ADAPTIVE: False}],
            "cooldown": 0.05,
            "trial_requests": 24,
            "trial_uptime": 100,
        },
    )
    async with served(write_policy(tmp_path, contents)) as gateway:

        async def pin(length):
            route = "/admin/engines/b/length"
            (await gateway.http.post(route, json={"length": length})).raise_for_status()

        await gateway.status_of("b", "up")
        await pin(2)
        async with traffic(gateway) as replies:
            await until(lambda: len(replies) > 100, timeout=60)
            assert decisions(gateway) == []
            await pin(None)
            tuner = gateway.gateway.tuner
            await until(lambda: "comparing" in (tuner.report()["activity"] or ""), timeout=60)
        assert decisions(gateway) == [("try", "mtp-live", "dflash-live")]
        length = (await gateway.engines())["b"]["length"]
        assert (length["mode"], length["longest"]) == ("live", 7)
