"""`draftgate train`, with stand-ins for vLLM and the trainer. tests/real has the real ones."""

import json
import os
import shlex
import signal
import subprocess
import sys
from itertools import pairwise

import pytest
import yaml
from typer.testing import CliRunner

from engines.launch.catalog import TARGETS
from engines.training import folder, models, runner
from gateway.cli import build_app
from gateway.config import load_config
from gateway.errors import UsageError
from tests.support import fake_vllm, trainings
from tests.support.gateways import DRAFTGATE, chat, write_policy
from tests.support.processes import gone
from tests.support.records import read_lines, record, write_lines
from tests.support.trainings import DRAFTERS, TARGET, model_folder, write_samples
from tests.support.waiting import wait_for


class Bench:
    """Samples, a target, drafters and a policy file, in a folder whose name needs quoting."""

    def __init__(self, folder):
        self.folder = folder
        self.data = write_samples(folder / "data")
        self.target = model_folder(folder / "target", TARGET)
        self.drafters = {name: model_folder(folder / name, each) for name, each in DRAFTERS.items()}
        engine = {"name": "a", "model": self.target, "args": "--served-model-name app --seed 1"}
        self.policy = {"version": 1, "engines": [engine], "launch": {"command": fake_vllm.COMMAND}}
        self.command = folder / "speculators"
        self.command.write_text(f'#!/bin/sh\nexec {sys.executable} {trainings.__file__} "$@"\n')
        self.command.chmod(0o700)
        self.calls = folder / "calls"

    def argv(self, *more):
        config = write_policy(self.folder, self.policy)
        options = ("--config", config, "--model", "app", "--speculators", self.command)
        return ["train", *map(str, (self.data, *options, *more))]

    def run(self, *more):
        return invoke(self.argv(*more))

    def steps(self):
        """Those run since the last look."""
        steps = [call["step"] for call in read_lines(self.calls)] if self.calls.exists() else []
        self.calls.unlink(missing_ok=True)
        return steps


def invoke(argv):
    return CliRunner().invoke(build_app(["train"]), argv, catch_exceptions=False)


def commands(output):
    """The lines of a dry run, as lists of words, by the comment above each."""
    lines = output.splitlines()
    pairs = pairwise(lines)
    return {above[2:]: shlex.split(line) for above, line in pairs if above.startswith("# ")}


def after(words, flag):
    return words[words.index(flag) + 1]


def served_layers(output):
    server = next(words for words in commands(output).values() if "serve" in words)
    config = json.loads(after(server, "--speculative-config"))
    return config["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path / "it's: here")
    monkeypatch.setenv("FAKE_CALLS", str(bench.calls))
    return bench


@pytest.fixture
def no_hub(monkeypatch):
    def download(model, name):
        raise OSError("there is no network")

    monkeypatch.setattr(models, "_download", download)


@pytest.mark.parametrize(
    ("method", "drafter", "layers", "converts"),
    [
        ("eagle3", "eagle3", [2, 18, 33, 36], False),
        ("EAGLE-3", "foreign-eagle3", [2, 18, 33, 36], True),
        ("dflash", "foreign-dflash", [2, 10, 18, 26, 34, 36], True),
        ("dspark", "dspark", [3, 12, 24, 36], False),
    ],
)
def test_the_server_gives_the_layers_that_the_drafter_reads(
    bench, method, drafter, layers, converts
):
    output = bench.run("--method", method, "--from", bench.drafters[drafter], "--dry-run").stdout
    steps = commands(output)
    assert served_layers(output) == layers
    assert ("convert" in steps) == converts
    start = after(steps["convert"], "--output-path") if converts else bench.drafters[drafter]
    adapted = after(steps["train"], "--from-pretrained")
    assert steps["adapt"][-4:] == [start, bench.drafters[drafter], bench.target, adapted]
    assert not bench.steps() and len(list(bench.data.iterdir())) == 1


def test_new_full_attention_layers_are_served_as_they_are_trained(bench):
    more = ("--from-scratch", "--trainer-args", "--full-attention-indices 0", "--dry-run")
    trainer = commands(bench.run("--method", "dflash", *more).stdout)["train"]
    assert "--sliding-window-non-causal" in trainer


def test_new_weights_get_the_same_layers_on_both_sides(bench):
    more = ("--from-scratch", "--trainer-args", "--target-layer-ids 1 5 9", "--dry-run")
    assert served_layers(bench.run(*more).stdout) == [1, 5, 9, 36]


def test_mtp_trains_the_targets_head_and_stitches_it_back(bench):
    output = bench.run("--method", "mtp", "--dry-run").stdout
    assert served_layers(output) == [36]
    assert "--from-pretrained" not in commands(output)["train"]
    stitched = after(commands(output)["stitch-mtp"], "--output-path")
    [candidate] = yaml.safe_load(output[output.index("tuning:") :])["tuning"]["candidates"]
    assert candidate["model"] == stitched


def test_the_server_is_the_pools_engine_under_its_own_name(bench):
    steps = commands(bench.run("--from-scratch", "--server-gpus", "2,3", "--dry-run").stdout)
    server = next(words for words in steps.values() if "serve" in words)
    assert server[0] == "HIP_VISIBLE_DEVICES=2,3" and after(server, "--seed") == "1"
    assert "app" not in server and after(server, "--served-model-name") == bench.target
    assert steps["train"][0] == "HIP_VISIBLE_DEVICES=4"


def test_a_catalog_target_starts_from_its_published_drafter_even_with_no_hub(bench, no_hub):
    done = invoke(["train", str(bench.data), "--model", "Qwen/Qwen3-8B", "--dry-run"])
    published = TARGETS["Qwen/Qwen3-8B"].method("eagle3").checkpoint
    assert published in commands(done.stdout)["adapt"]
    assert "placeholders" in done.stderr
    with pytest.raises(UsageError, match="there is no network"):
        invoke(["train", str(bench.data), "--model", "Qwen/Qwen3-8B"])


def test_offline_states_are_estimated_first_and_a_small_disk_stops_it(bench, monkeypatch):
    write_samples(bench.data, count=10, tokens=9000)
    monkeypatch.setattr(folder, "room", lambda out: 10**9)
    more = ("--from-scratch", "--hidden-states", "offline")
    # 8,192 tokens × 4 layers × 4,096 values × 2 bytes, ten times
    assert "2.7 GB  hidden states" in bench.run(*more, "--dry-run").stdout
    with pytest.raises(UsageError, match="disk is too small"):
        bench.run(*more)
    assert not bench.steps()


def test_the_closing_lines_are_a_valid_candidate_with_lengths_that_fit_the_block(bench):
    output = bench.run("--method", "dflash", "--from", bench.drafters["foreign-dflash"]).stdout
    assert bench.steps() == ["convert", "prepare-data", "train"]
    path = bench.folder / "with-candidate.yaml"
    path.write_text(yaml.safe_dump(bench.policy) + output[output.index("# Or add it") :])
    [candidate] = load_config(path).tuning.candidates
    checkpoint = str(bench.data / "dflash/checkpoints/2")
    assert [(each.label, each.drafter) for each in candidate.settings] == [
        ("dflash-3", checkpoint),
        ("dflash-7", checkpoint),
    ]
    checked = subprocess.run([DRAFTGATE, "check", path], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_the_closing_sweep_compares_it_with_its_start_the_pool_and_a_plain_engine(bench):
    bench.policy["engines"][0]["speculative"] = {"method": "ngram", "num_speculative_tokens": 5}
    write_lines(bench.data / "eval-prompts.jsonl", [{"workload": "chat", "request": chat()}])
    output = bench.run("--from", bench.drafters["eagle3"]).stdout
    [sweep] = [words for words in commands(output).values() if words[0] == "draftgate"]
    planned = subprocess.check_output([DRAFTGATE, *sweep[1:], "--dry-run"], text=True)
    launches = [shlex.split(line) for line in planned.splitlines() if " serve " in line]
    settings = [json.loads(after(words, "--speculative-config")) for words in launches[1:]]
    drafters = [None, bench.drafters["eagle3"], str(bench.data / "eagle3/checkpoints/2")]
    assert [setting.get("model") for setting in settings] == drafters
    assert "--speculative-config" not in launches[0]


def test_it_resumes_at_the_step_that_did_not_finish(bench, monkeypatch):
    more = ("--from-scratch", "--hidden-states", "offline")
    monkeypatch.setenv("FAKE_TRAINER", "fail")
    failed = bench.run(*more)
    assert failed.exit_code == 1 and "HIP out of memory" in failed.stderr
    assert bench.steps() == ["prepare-data", "generate-offline-data", "train"]
    monkeypatch.setenv("FAKE_TRAINER", "interrupted")
    assert (bench.run(*more).exit_code, bench.steps()) == (1, ["train"])
    monkeypatch.delenv("FAKE_TRAINER")
    assert (bench.run(*more).exit_code, bench.steps()) == (0, ["train"])
    assert (bench.run(*more).exit_code, bench.steps()) == (0, [])
    assert (bench.run(*more, "--epochs", "5").exit_code, bench.steps()) == (0, ["train"])

    write_samples(bench.data, count=11)
    with pytest.raises(UsageError, match="another set of samples"):
        bench.run(*more)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_neither_trainer_nor_server_outlives_it(bench, number):
    argv = [DRAFTGATE, *bench.argv("--from-scratch")]
    env = os.environ | {"FAKE_TRAINER": "hang", "VLLM_API_KEY": "the-pools"}
    with subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            calls = wait_for(lambda: bench.calls.exists() and read_lines(bench.calls)[1:], 60)
            with pytest.raises(UsageError, match="another training is running"):
                bench.run("--from-scratch")
        finally:
            process.send_signal(number)
    [server] = read_lines(bench.data / "eagle3/logs/server.log")
    assert (server["env"]["HIP_VISIBLE_DEVICES"], calls[0]["gpus"]) == ("0", "1")
    assert not server["env"]["VLLM_API_KEY"]
    wait_for(lambda: gone(calls[0]["pid"]) and gone(server["child"]))


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        ((), "knows no published eagle3 drafter"),
        (("--method", "ngram"), "cannot be trained"),
        (("--method", "dflash", "--from", "eagle3"), "a drafter for eagle3, not dflash"),
        (("--method", "dspark", "--from", "foreign-dflash"), "cannot load"),
        (("--method", "mtp", "--model", "google/gemma-4-31B-it"), "no MTP head of its own"),
        (("--from-scratch", "--trainer-gpus", "0"), "GPUs of their own"),
        (("--from-scratch", "--trainer-gpus", "all"), "GPUs by their index"),
        (("--from-scratch", "--trainer-args", "--save-path x"), "sets --save-path itself"),
        (("--from-scratch", "--trainer-args", "--target-layer-ids 2 36"), "below the target's"),
        (("--from-scratch", "--speculators", "absent"), "`absent` is not installed"),
        (("--from-scratch", "--out", "target"), "holds other files"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_runs(bench, monkeypatch, more, complaint):
    monkeypatch.chdir(bench.folder)
    with pytest.raises(UsageError, match=complaint):
        bench.run(*more)
    assert not bench.steps()


def test_progress_gives_the_trainers_figures(bench, monkeypatch):
    monkeypatch.setattr(runner, "PROGRESS_INTERVAL", 0)
    output = bench.run("--from-scratch").stdout
    assert "epoch 2 of 3, step 39, loss 2.255" in output and "A user's text" not in output


def test_a_drafter_of_another_target_is_refused(bench):
    model_folder(bench.folder / "target", {"text_config": TARGET | {"hidden_size": 2048}})
    with pytest.raises(UsageError, match="a target of another size"):
        bench.run("--from", bench.drafters["eagle3"])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"messages": []}', "line 1: expected `input_ids`"),
        ('{"input_ids": [1, 2], "loss_mask": [1]}', "line 1: `loss_mask` must be as long"),
        ('{"input_ids": [1, 2], "loss_mask": [0, 1]}', "has 1 samples"),
    ],
)
def test_samples_that_the_trainer_would_drop_are_refused(bench, text, complaint):
    (bench.data / "train.jsonl").write_text(text)
    with pytest.raises(UsageError, match=complaint):
        bench.run("--from-scratch")


def test_one_command_goes_from_a_workloads_captures_to_a_candidate(bench):
    kinds = enumerate(["code", "chat"] * 20)
    rows = [record(number, model="app", workload=workload) for number, workload in kinds]
    write_lines(bench.folder / "traffic/capture-1.jsonl", rows)
    bench.data, bench.policy["capture"] = bench.folder / "new", {"directory": "traffic"}
    more = ("--from", bench.drafters["eagle3"], "--hidden-states", "offline", "--offer")
    assert "Exported 18 samples of code" in bench.run("--workload", "Code", *more).stdout
    [candidate] = load_config(bench.folder / "policy.yaml").tuning.candidates
    assert candidate.model.startswith(str(bench.data)) and candidate.target == bench.target

    assert "train" in bench.steps()
    assert "Using the export" in bench.run("--workload", "code", *more).stdout
    assert not bench.steps()
    with pytest.raises(UsageError, match="is an export of code"):
        bench.run("--workload", "chat", *more)
