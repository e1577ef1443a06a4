"""A user's sweep in place of a published target."""

import json

import pytest

from engines.emulator.__main__ import parse, to_options
from engines.files import UsageError
from tests.gateway.cli.test_simulate import simulate
from tests.support.gateways import ROOT

SWEEP = """\
target,method,workload,num_speculative_tokens,speedup,per_position,tokens_per_step,concurrency,\
step_ms,prompt_tokens,ttft_ms,kv_cache_tokens
acme/ours,plain,chat,0,1,,1,1,10,1000,60,90000
acme/ours,plain,chat,0,1,,1,17,18,1000,900,90000
acme/ours,eagle3,chat,2,1.25,0.4 0.1,1.5,1,12,,,70000
acme/ours,eagle3,chat,2,0.9,0.4 0.1,1.5,17,30,,,70000
acme/ours,eagle3,code,4,2,0.9 0.6 0.3 0.2,3,1,15,,,70000
acme/ours,eagle3,code,4,1.2,0.9 0.6 0.3 0.2,3,17,45,,,70000
acme/ours,ngram,code,3,1.5,,1.875,1,12.5,,,
"""


@pytest.fixture
def sweep(tmp_path):
    (path := tmp_path / "sweep.csv").write_text(SWEEP)
    return path


def profile(sweep, method=None, length=None):
    config = json.dumps(method and {"method": method, "num_speculative_tokens": length})
    flags = parse(["serve", "any", "--target", str(sweep), "--speculative-config", config])
    return to_options(flags).profile()


def test_the_emulator_has_the_measured_step_times_and_lines_between_and_beyond_them(sweep):
    plain = profile(sweep)
    times = [plain.step_time(batch, 1000 * batch) for batch in (1, 9, 17, 33)]
    assert times == pytest.approx([0.010, 0.014, 0.018, 0.026])
    times = [profile(sweep, "eagle3", length).step_time(17, 0) for length in (2, 3, 4)]
    assert times == pytest.approx([0.030, 0.0375, 0.045])
    assert plain.prefill_time_per_token == pytest.approx(0.05 / 1000)
    assert (plain.kv_capacity, profile(sweep, "eagle3", 2).kv_capacity) == (90_000, 70_000)


@pytest.mark.parametrize(
    ("setting", "workload", "users", "speed"),
    [("eagle3-2", "chat", 1, 125), ("eagle3-4", "code", 17, 1133), ("ngram-3", "code", 1, 150)],
)
def test_a_simulation_of_what_was_swept_gives_its_speed_back(
    sweep, setting, workload, users, speed
):
    args = ("--pool", setting, "--mix", f"{workload}=1", "--users", users, "--json")
    found = json.loads(simulate("--target", sweep, "--policy", "least_load", *args))
    assert found["target"] == "acme/ours"
    assert found["policies"]["least_load"]["tokens_per_second"] == pytest.approx(speed, rel=0.05)


def test_a_released_sweep_gives_a_default_pool_and_a_live_engine():
    released = ROOT / "tests/released/sweep.csv"
    assert "from your sweep" in (output := simulate("--target", released))
    assert "plain, dspark-7" in output
    assert "dspark-live" in simulate("--target", released, "--pool", "dspark-live", "--users", 4)


def test_what_the_sweep_lacks_is_named(sweep):
    with pytest.raises(UsageError, match="with 'mtp'; use plain, eagle3, ngram"):
        simulate("--target", sweep, "--pool", "mtp-2")
    sweep.write_text(SWEEP.replace("acme/ours,ngram", "acme/other,ngram"))
    with pytest.raises(UsageError, match="keep the rows of one of: 'acme/ours', 'acme/other'"):
        simulate("--target", sweep)
    sweep.write_text(SWEEP.replace("step_ms", "other"))
    with pytest.raises(UsageError, match="no plain row with a concurrency and a step_ms"):
        simulate("--target", sweep)
