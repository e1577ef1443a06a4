"""The plugin on the real sync and async schedulers of vLLM 0.32 and 0.35, with a stub model."""

import json
import subprocess
from statistics import mode

import pytest

from policies.lengths.rule import draft_lengths
from tests.support.gateways import ROOT
from tests.support.programs import cpu_vllm_env


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    found = {}

    def of(version):
        if version not in found:
            cpu_vllm_env()
            out = tmp_path_factory.mktemp("scenarios") / "out.json"
            argv = ["scripts/with-vllm", version, "tests/support/scheduler_scenarios.py", out]
            done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[-3000:]
            found[version] = json.loads(out.read_text())
            assert found[version]["version"].startswith(version)
        return found[version]

    return of


@pytest.fixture(params=["0.32 sync", "0.32 async", "0.35 sync", "0.35 async"])
def scenario(request, results):
    version, kind = request.param.split()

    def named(name):
        result = results(version)[kind][name]
        assert "raised" not in result, result["raised"]
        return result

    return named


def drafted(run):
    return [step["drafted"] for step in run["steps"] if step["verified"]]


def verified(run, name):
    return [step["verified"][name] for step in run["steps"] if name in step["verified"]]


def test_the_length_follows_the_load_and_the_batch_keeps_one_shape(scenario):
    runs = scenario("follows_load")
    assert mode(drafted(runs["light"])[75:]) == 7
    assert mode(drafted(runs["heavy"])[45:]) == 0
    assert runs["heavy"]["status"]["mode"] == "live"
    for step in runs["heavy"]["steps"][3:]:
        assert len(step["verified"]) == 64  # the slots added for capture take no request
        assert len(set(step["verified"].values())) == 1


def test_step_times_are_those_of_the_steps(scenario):
    rows = scenario("follows_load")["heavy"]["status"]["lengths"]
    assert rows[0]["step_time"] == pytest.approx(64 * 0.00025, rel=0.03)
    assert rows[1]["step_time"] == pytest.approx(128 * 0.00025, rel=0.05)


def test_a_pin_is_drafted_at_once_and_verified_in_the_next_step(scenario):
    run = scenario("pins")
    assert drafted(run)[5:20] == [3] * 5 + [0] * 5 + [7] * 5
    assert verified(run, "a")[6:21] == [3] * 5 + [0] * 5 + [7] * 5
    assert run["made"] == dict.fromkeys("abc", 200)
    assert run["status"]["mode"] == "live"


def test_preemption_aborts_and_a_grammar_lose_no_token(scenario):
    run = scenario("turmoil")
    assert run["status"]["mode"] != "fixed"
    assert sum(step["preempted"] for step in run["steps"]) > 0
    assert 0 < run["made"].pop("aborted") < 150
    assert run["made"] == dict.fromkeys(["a", "b", "c", "grammar"], 150)
    assert max(verified(run, "grammar")) > 0
    assert run["remembered"] == 0
    last = {}
    for step in run["steps"]:
        assert all(length <= last.get(name, 0) for name, length in step["verified"].items())
        last |= dict.fromkeys(step["verified"], step["drafted"])


def test_where_trimming_would_cost_the_graph_a_cap_holds_the_batch(scenario):
    run = scenario("caps_with_graphs")
    capped = verified(run, "capped")
    assert set(capped[1:]) == {2}
    assert verified(run, "free")[: len(capped)] == capped
    assert mode(verified(run, "free")[len(capped) :]) == 5


@pytest.mark.parametrize("name", ["caps_without_graphs", "caps_with_adaptive_verification"])
def test_elsewhere_only_the_capped_request_is_trimmed(scenario, name):
    run = scenario(name)
    assert set(verified(run, "capped")[1:]) == {2}
    assert set(verified(run, "free")[1:]) == set(verified(run, "odd")[1:]) == {5}


def test_a_drafter_that_cannot_shorten_drafts_in_full_and_is_trimmed(scenario):
    run = scenario("fixed_width")
    assert set(drafted(run)) == {7}
    assert set(verified(run, "a")[1:]) == {2}


def test_an_error_in_the_plugin_gives_stock_scheduling_and_is_reported(scenario):
    for method, run in scenario("failing").items():
        assert run["made"] == {"a": 100, "b": 100}, method
        assert run["status"]["mode"] == "fixed"
        assert run["status"]["reason"] == "the plugin failed with KeyError"
        assert run["pin"] == 409
        if method in ("choose", "observe", "join"):
            assert set(drafted(run)[1:]) == {7}


def test_on_a_hazard_it_stands_aside_and_says_why(scenario):
    for hazard, run in scenario("hazards").items():
        assert run["status"]["mode"] == "fixed"
        assert hazard.lower() in run["status"]["reason"].lower()
        assert set(drafted(run)) == {7}
        assert run["made"] == {"a": 30}


def test_every_length_that_it_can_pick_keeps_a_full_graph(results):
    launches = results("0.35")["graphs"]
    assert "raised" not in launches, launches["raised"]
    for name, launch in launches.items():
        shapes = launch["shapes"]
        longest = max(length for _, length, _, _ in shapes)
        for batch, length, allowed, graph in shapes:
            # Beyond that, a stock engine has no graph either.
            fits = batch * (length + 1) <= launch["max_tokens"]
            assert graph == "FULL" or not (allowed and fits), (name, batch, length)
            if name != "hand-written":
                assert allowed == (length in draft_lengths(longest)), (name, batch, length)
                assert graph == "FULL" or not allowed, (name, batch, length)
    assert [20, 7, False, "PIECEWISE"] in launches["hand-written"]["shapes"]
