"""What `draftgate train` would run, put before the real `speculators` and vLLM."""

import json
import os
import shlex
import subprocess
from itertools import dropwhile, product
from pathlib import Path

import pytest
from typer.testing import CliRunner

from engines.launch.catalog import TARGETS
from engines.training import adapt, models
from gateway.cli import build_app
from tests.support.gateways import ROOT, GatewayProcess, chat, write_policy
from tests.support.programs import CPU_VLLM, require
from tests.support.records import read_lines
from tests.support.trainings import DRAFTERS, TARGET, model_folder, write_samples

SPECULATORS = Path(os.environ.get("SPECULATORS_HOME") or CPU_VLLM.parent / "speculators")
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def python():
    require(SPECULATORS / "bin/speculators")
    return SPECULATORS / "bin/python"


def draftgate(*argv):
    app = build_app(["export", "train"])
    done = CliRunner().invoke(app, list(map(str, argv)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def dry_run(*argv):
    """The commands before the closing lines, without the variables in front of them."""
    text = draftgate("train", *argv, "--dry-run").partition("# Judge")[0]
    lines = [part.splitlines()[1] for part in text.split("\n# ")[1:]]
    return [list(dropwhile(lambda word: "=" in word, shlex.split(line))) for line in lines]


def test_captured_traffic_is_accepted_by_prepare_data(pool, python, tmp_path):
    capture = {"directory": "traffic", "sample": 1}
    path = write_policy(tmp_path, {"version": 1, "engines": pool.entries(), "capture": capture})
    with GatewayProcess(tmp_path, "--config", path) as gateway:
        gateway.wait_healthy()
        for number in range(12):
            request = chat(f"Count to {number}.", max_tokens=3, stream=number % 2 == 0)
            gateway.http.post("/v1/chat/completions", json=request).raise_for_status()
    draftgate("export", tmp_path / "traffic", "--out", tmp_path / "data")
    exported = read_lines(tmp_path / "data/train.jsonl")
    assert (len(exported), len(read_lines(tmp_path / "data/eval.jsonl"))) == (11, 1)

    prepare, *_ = dry_run(tmp_path / "data", "--from-scratch")
    env = os.environ | QUIET | {"HF_DATASETS_CACHE": str(tmp_path / "cache")}
    subprocess.run([python.with_name(prepare[0]), *prepare[1:]], env=env, check=True)

    read = "import datasets, json, sys; print(json.dumps(datasets.load_from_disk(sys.argv[1]).to_list()))"  # noqa: E501
    output = subprocess.check_output([python, "-c", read, tmp_path / "data/eagle3/prepared"])
    prepared = [(row["input_ids"], row["loss_mask"]) for row in json.loads(output)]
    assert sorted(prepared) == sorted((row["input_ids"], row["loss_mask"]) for row in exported)


def test_every_command_passes_its_programs_own_parser(python, tmp_path, monkeypatch):
    target = model_folder(tmp_path / "target", TARGET)
    (tmp_path / "target/model.safetensors.index.json").write_text("{}")
    monkeypatch.setattr(models, "_download", lambda model, name: f"{target}/{name}")
    data = write_samples(tmp_path / "data")
    starts = [("mtp",), *((method, "--from-scratch") for method in ("eagle3", "dflash", "dspark"))]
    for name, config in DRAFTERS.items():
        starts.append((name.split("-")[-1], "--from", model_folder(tmp_path / name, config)))
    ways = product(starts, ("online", "offline"), ("8", "8,9"))
    runs = [
        ("--model", target, "--method", *start, "--hidden-states", mode, "--trainer-gpus", gpus)
        for start, mode, gpus in ways
    ]
    runs += [("--model", model, "--from-scratch") for model in TARGETS]
    full = ("--trainer-args", "--full-attention-indices 0")
    runs += [("--model", target, "--method", "dflash", "--from-scratch", *full)]
    commands = [argv for run in runs for argv in dry_run(data, *run) if argv[1] != "-m"]
    assert {argv[1] for argv in commands} == {
        *("serve", "convert", "prepare-data", "generate-offline-data", "train", "stitch-mtp"),
        "--standalone",
    }
    # One of each with a flag too many shows that the parsers can say no.
    wrong = [[*argv, "--no-such-flag"] for argv in {argv[1]: argv for argv in commands}.values()]

    output = subprocess.check_output(
        [python, ROOT / "tests/support/real_parsers.py"],
        input=json.dumps(commands + wrong).encode(),
        env=os.environ | QUIET | {"PYTHONSAFEPATH": "1"},
    )
    complaints = json.loads(output.splitlines()[-1])
    assert [pair for pair in zip(commands, complaints, strict=False) if pair[1]] == []
    assert all(complaints[len(commands) :])


@pytest.mark.slow
def test_an_adapted_drafter_has_its_own_rope_and_mask_and_the_users_labels(python, tmp_path):
    script = [python, "-P", ROOT / "tests/support/tiny_drafters.py", tmp_path]
    subprocess.run([*script, "make"], env=os.environ | QUIET, check=True)
    for method in ("eagle3", "dflash"):
        paths = (f"{method}-converted", method, "tuned", f"{method}-adapted")
        adapt.main(*(str(tmp_path / each) for each in paths))
    output = subprocess.check_output([*script, "load"], env=os.environ | QUIET)
    assert json.loads(output.splitlines()[-1]) == {
        "eagle3-converted": {"head": "base", "rope": 10_000, "sees_block": None},
        "eagle3-adapted": {"head": "tuned", "rope": 500_000, "sees_block": None},
        "dflash-converted": {"head": "base", "rope": 500_000, "sees_block": False},
        "dflash-adapted": {"head": "tuned", "rope": 500_000, "sees_block": True},
    }
