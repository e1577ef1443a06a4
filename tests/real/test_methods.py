"""Each method on real vLLM, launched by the gateway; and training that leaves a drafter whole.

The slow tests train drafters for SmolLM2 first. Set DRAFTERS_HOME to keep those between runs.
"""

import os
import subprocess
from functools import cache
from itertools import islice
from pathlib import Path

import httpx
import pytest

from engines.plugin.protocol import MIDDLEWARE, ROUTE, SCHEDULER
from loadtests.drafters import rig
from loadtests.drafters.prompts import prompts
from policies.requests import CODE, WORKLOADS
from tests.support.gateways import ROOT
from tests.support.programs import CPU_VLLM, require
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(3600)
slow = pytest.mark.slow

SAMPLES = 100
PROMPTS = list(islice(prompts(CODE), SAMPLES + 6))
TRAINED_ON, HELD_OUT = PROMPTS[:SAMPLES], PROMPTS[SAMPLES:]
BLOCK = "--draft-attn-impl sdpa --num-layers 1 --block-size 4 --max-anchors 32"
NEW_WEIGHTS = {
    "eagle3": "--draft-attn-impl sdpa --draft-vocab-size 1024",
    "dflash": f"{BLOCK} --full-attention-indices 0",
    "dspark": f"{BLOCK} --full-attention-indices 0 --draft-vocab-size 1024",
}


def support(script, *args):
    python = Path(require(CPU_VLLM / "bin/python"))
    subprocess.run([python, "-P", ROOT / "tests/support" / script, *args], check=True)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return Path(os.environ.get("DRAFTERS_HOME") or tmp_path_factory.mktemp("drafters"))


@pytest.fixture(scope="module")
def engine_of(home):
    """A method's entry in a policy file, with its models made or trained."""

    @cache
    def make(name):
        if name in NEW_WEIGHTS:
            flags = ("--method", name, "--from-scratch", "--epochs", 4)
            drafter = train(home, rig.MODEL, *flags, trainer=NEW_WEIGHTS[name])
            return {"model": rig.MODEL, "speculative": drafter | {"num_speculative_tokens": 3}}
        if not (home / "assistant").exists():
            support("tiny_targets.py", home)
        drafter = {"model": str(home / "assistant")} if name == "gemma" else {}
        entry = {"speculative": {"method": "mtp", "num_speculative_tokens": 3, **drafter}}
        # The CPU's kernels for linear attention take only bfloat16, and no prefix cache.
        args = "--dtype bfloat16 --no-enable-prefix-caching" if name == "hybrid" else ""
        return entry | {"model": str(home / name), "args": args}

    return make


def train(home, model, *flags, trainer):
    """On answers of that model, which are captured once."""
    folder = home / f"traffic of {Path(model).name}"
    capture = {"directory": "captured", "sample": 1}
    config = rig.policy(folder, [{"name": "plain", "model": model}], capture=capture)
    if not (folder / "data").exists():
        with rig.gateway(config) as http:
            http.headers["x-draftgate-workload"] = CODE
            rig.ask(http, TRAINED_ON, 32, model=model)
    return rig.train(folder / "data", config, "--workload", CODE, *flags, trainer=trainer)


def on_v2_runner():
    triton = subprocess.check_output([ROOT / "scripts/install-triton"], text=True).strip()
    path = f"{ROOT / 'tests/support/triton_interpreter'}:{triton}"
    return {"env": {"PYTHONPATH": path, "VLLM_USE_V2_MODEL_RUNNER": "1"}}


def answers(http, model, texts=HELD_OUT):
    return rig.ask(http, texts, 3, model=model, max_tokens=24)


def direct(engine):
    return httpx.Client(base_url=engine["url"], timeout=600, trust_env=False)


def texts(replies):
    return [each.json()["choices"][0]["message"]["content"] for each in replies]


def counts(replies, name):
    return [each.json()["metrics"]["speculative_decoding"][name] for each in replies]


@pytest.mark.parametrize(
    ("name", "runner"),
    [
        ("qwen", "V1"),
        *(pytest.param(name, "V1", marks=slow) for name in ("gemma", "eagle3", "dflash")),
        *(pytest.param(name, "V2", marks=slow) for name in ("qwen", "gemma")),
        *(pytest.param(name, "V2", marks=slow) for name in NEW_WEIGHTS),
    ],
)
def test_it_serves_learns_changes_length_and_answers_as_plain(engine_of, tmp_path, name, runner):
    entry = engine_of(name)
    live = (
        entry | {"name": "live", "live_length": True} | (on_v2_runner() if runner == "V2" else {})
    )
    plain, model = entry | {"name": "plain", "speculative": None}, entry["model"]
    routing = {"rules": [{"workloads": WORKLOADS, "pin": "live"}]}
    with rig.gateway(rig.policy(tmp_path, [plain, live], routing=routing)) as http:
        before = rig.engines(http)
        with direct(before["plain"]) as own:
            expected = texts(answers(own, model))
        for length in (3, 0, 1, None):
            http.post("/admin/engines/live/length", json={"length": length}).raise_for_status()
            replies = answers(http, model)
            assert texts(replies) == expected, length
            if length:
                drafted, steps = (
                    counts(replies, "num_draft_tokens"),
                    counts(replies, "num_spec_steps"),
                )
                assert sum(drafted) / sum(steps) == pytest.approx(length, rel=0.1)
                print(name, runner, length, rig.acceptance_length(replies))

        def learned():
            workloads = rig.engines(http)["live"]["workloads"].values()
            return any(each["per_position"] and each["per_position"][0] > 0.1 for each in workloads)

        wait_for(learned)
        after = rig.engines(http)["live"]
        assert (after["pid"], after["length"]["mode"]) == (before["live"]["pid"], "live")
    logs = "".join(path.read_text() for path in tmp_path.rglob("*.log"))
    assert ("Using V2 Model Runner" in logs) == (runner == "V2")


@slow
def test_a_hybrid_model_keeps_its_length_on_a_cpu_and_answers_as_plain(engine_of, tmp_path):
    """There a shorter draft gave other text, or killed the engine. `check` refuses `live_length`,
    so the plugin is loaded by hand."""
    entry = engine_of("hybrid")
    plugin = f"--scheduler-cls {SCHEDULER} --middleware {MIDDLEWARE}"
    loaded = entry | {"name": "loaded", "args": f"{entry['args']} {plugin}"} | on_v2_runner()
    loaded["env"]["PYTHONPATH"] += f":{ROOT}"
    pool = [entry | {"name": "plain", "speculative": None}, loaded]
    with rig.gateway(rig.policy(tmp_path, pool)) as http:
        engines = rig.engines(http)
        with direct(engines["plain"]) as plain, direct(engines["loaded"]) as own:
            assert own.post(ROUTE, json={"length": 1}).status_code == 409
            assert "on a CPU" in own.get(ROUTE).json()["reason"]
            replies = answers(own, entry["model"])
            assert texts(replies) == texts(answers(plain, entry["model"]))
            assert rig.acceptance_length(replies) > 2


@slow
@pytest.mark.parametrize("name", ["eagle3", "dflash", "dspark", "qwen"])
def test_a_drafter_that_learns_nothing_accepts_what_it_did(engine_of, home, tmp_path, name):
    """All stages run, and change no weight. EAGLE-3 and DFlash start in their authors' format."""
    entry = engine_of(name) | (on_v2_runner() if name == "dspark" else {})
    start, model = dict(entry["speculative"]), entry["model"]
    if name in ("eagle3", "dflash"):
        support("foreign_drafters.py", start["model"], tmp_path / "published")
        start["model"] = str(tmp_path / "published")
    flags = ["--method", start["method"], "--epochs", 1, "--out", tmp_path / "training"]
    flags += ["--from", start["model"]] if "model" in start else []
    attention = "" if name == "qwen" else "--draft-attn-impl sdpa"
    anchors = "--max-anchors 8" if name in ("dflash", "dspark") else ""
    trained = start | train(home, model, *flags, trainer=f"--lr 0 {attention} {anchors}")
    assert trained["model"].startswith(str(tmp_path / "training"))

    pool = [entry | {"name": n, "speculative": each} for n, each in (("a", start), ("b", trained))]
    with rig.gateway(rig.policy(tmp_path, pool)) as http:
        accepted = []
        for engine in rig.engines(http).values():
            with direct(engine) as own:
                accepted.append(counts(answers(own, model), "num_accepted_draft_tokens"))
    print(name, accepted)
    assert accepted[0] == accepted[1] and sum(accepted[0]) > 20
