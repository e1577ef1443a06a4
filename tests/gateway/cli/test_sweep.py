import asyncio
import csv
import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from engines.emulator.options import Options
from engines.emulator.server import emulate
from engines.sweep.prompts import PromptSet
from engines.sweep.reading import read_results
from gateway.cli.sweep import workloads
from gateway.cli.sweep.choices import Choices
from gateway.errors import UsageError
from policies.settings import Setting
from tests.support.checking import bare_machine, run  # noqa: F401
from tests.support.gateways import DRAFTGATE, ROOT, policy, write_policy
from tests.support.processes import gone

QWEN = "Qwen/Qwen3-8B"
PROMPTS = ("--prompts", ROOT / "examples/prompts.jsonl")
SMALL = ("--workload", "math", "--concurrency", 2, "--requests", 2, "--max-tokens", 24)


def planned(*arguments):
    lines = run("sweep", *PROMPTS, "--dry-run", *arguments).stdout.splitlines()
    return dict(line.split(": ", 1) for line in lines)


def test_a_sweep_launches_in_turn_survives_a_failure_resumes_and_feeds_advise(tmp_path):
    launch = {"command": [sys.executable, "-m", "engines.emulator"], "args": "--time-scale 0.2"}
    config = write_policy(tmp_path, policy([{"model": QWEN}], launch=launch))
    arguments = [*PROMPTS, *SMALL, "--config", config, "--method", "mtp,dspark", "--lengths", 7]
    command = [DRAFTGATE, "sweep", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        assert next(line for line in first.stderr if line.startswith("[1/9] plain, math"))
        children = psutil.Process(first.pid).children(recursive=True)
        first.send_signal(signal.SIGINT)
        assert "Run the same command again" in first.stderr.read()
    assert first.returncode == 130
    assert children and all(gone(child.pid) for child in children)

    second = run("sweep", *arguments)
    assert "Resuming" in second.stderr
    assert "[1/9]" not in second.stderr
    assert "Simulated" in second.stdout
    assert "warning: mtp-7 failed: exited with status 1" in second.stdout
    rows = list(csv.DictReader(Path("sweep.csv").read_text().splitlines()))
    assert [(row["setting"], row["repeats"], row["simulated"]) for row in rows] == [
        ("plain", "3", "true"),
        ("dspark-7", "3", "true"),
    ]
    assert "cannot be simulated with &#x27;mtp&#x27;" in Path("sweep.html").read_text()
    assert json.loads(run("advise", "--results", "sweep.csv", "--json").stdout)["pool"]

    before = Path("sweep.csv").read_bytes()
    with pytest.raises(UsageError, match="measured with --max-tokens 24"):
        run("sweep", *arguments, "--max-tokens", 32)
    assert Path("sweep.csv").read_bytes() == before


def emulated_sweep(
    tmp_path, engine, *arguments, command=(sys.executable, "-m", "engines.emulator")
):
    launch = {"command": list(command), "args": "--time-scale 0.05"}
    config = write_policy(tmp_path, policy([{"model": QWEN, **engine}], launch=launch))
    said = run("sweep", *PROMPTS, *SMALL, "--repeats", 1, "--config", config, *arguments).stderr
    return said, {
        row["setting"]: row for row in csv.DictReader(Path("sweep.csv").read_text().splitlines())
    }


def test_all_lengths_of_a_live_engine_are_measured_from_one_launch(tmp_path):
    speculative = {"method": "dspark", "num_speculative_tokens": 7}
    said, rows = emulated_sweep(tmp_path, {"speculative": speculative, "live_length": True})
    assert said.count("launching") == 2
    columns = ("method", "num_speculative_tokens", "length_mode", "longest_length")
    assert {name: tuple(row[each] for each in columns) for name, row in rows.items()} == {
        "plain": ("plain", "0", "fixed", ""),
        "dspark-0": ("dspark", "0", "pinned", "7"),
        "dspark-3": ("dspark", "3", "pinned", "7"),
        "dspark-7": ("dspark", "7", "pinned", "7"),
        "dspark-live": ("dspark", "7", "live", "7"),
    }
    made = [float(rows[f"dspark-{length}"]["tokens_per_step"]) for length in (0, 3, 7)]
    assert 1 == made[0] < made[1] <= 4 < made[2]
    assert [len(rows[f"dspark-{n}"]["per_position"].split()) for n in (0, 3, 7)] == [0, 3, 7]
    points = read_results(Path("sweep.csv"), None).points
    assert [each.setting.label for each in points] == ["plain", "dspark-3", "dspark-7"]


def test_where_the_plugin_stands_aside_each_length_is_launched(tmp_path):
    without_plugin = "sys.argv = [word.replace('--scheduler', '--x') for word in sys.argv]"
    run_it = "runpy.run_module('engines.emulator', run_name='__main__')"
    command = (sys.executable, "-c", f"import runpy, sys; {without_plugin}; {run_it}")
    said, rows = emulated_sweep(tmp_path, {}, "--method=dspark", "--lengths=0,3", command=command)
    assert "dspark-0 is skipped: the engine with the plugin failed" in said
    assert [(name, row["length_mode"]) for name, row in rows.items()] == [
        ("plain", "fixed"),
        ("dspark-3", "fixed"),
    ]


@pytest.mark.parametrize(
    ("arguments", "pinned"),
    [
        (["--method", "eagle3", "--lengths", "2,8,9"], ["eagle3-2", "eagle3-9"]),
        (["--method", "eagle3", "--lengths", "2"], []),
        (["--method", "eagle3", "--lengths", "0,2,3", "--launch-each-length"], ["eagle3-0"]),
        (["--method", "suffix", "--lengths", "2,3"], []),
    ],
)
def test_only_lengths_that_one_engine_can_fairly_stand_in_for_are_pinned(arguments, pinned):
    plan = planned("--target", QWEN, *arguments)
    assert [name for name, how in plan.items() if "# pinned" in how] == pinned


async def test_a_running_live_engine_is_pinned_in_turn_and_left_as_it_was(stack):
    plain, live = [
        await stack.enter_async_context(emulate(Options(QWEN, setting, time_scale=0.02)))
        for setting in (Setting(), Setting("dspark", 7, live=True))
    ]
    live.simulated.control.configure({"length": 5})
    engines = ["--engine", plain.url, "--engine", f"dspark={live.url}", "--lengths", "1,3"]
    command = map(str, [DRAFTGATE, "sweep", *PROMPTS, *SMALL, "--repeats", 1, *engines])
    await asyncio.to_thread(subprocess.run, list(command), check=True)
    rows = list(csv.DictReader(Path("sweep.csv").read_text().splitlines()))
    assert [row["setting"] for row in rows] == ["plain", "dspark-1", "dspark-3"]
    assert 1 < float(rows[1]["tokens_per_step"]) <= 2 < float(rows[2]["tokens_per_step"]) <= 4
    assert live.simulated.control.pinned == 5


def test_a_target_is_swept_over_each_method_and_length_with_its_recipe():
    plan = planned("--target", "qwen3.5-27b", "--gpus", "4,5")
    dflash = [f"dflash-{length}" for length in (3, 7, 11, 15)]
    assert list(plan) == ["plain", *(f"mtp-{length}" for length in range(1, 8)), *dflash]
    assert all(each.startswith("HIP_VISIBLE_DEVICES=4,5 ") for each in plan.values())
    assert "z-lab/Qwen3.5-27B-DFlash" in plan["dflash-7"]


def test_a_policy_file_is_swept_as_written_unless_lengths_are_given():
    config = ("--config", ROOT / "examples/dspark.yaml")
    plan = planned(*config)
    first = [f"dspark-{length}" for length in (0, 3, 7, "live")]
    assert list(plan) == ["plain", *first, *(f"{name}.2" for name in first)]
    assert len({how.partition("  #")[0] for how in plan.values()}) == 3
    assert "enable_adaptive_verification" in plan["dspark-live.2"]
    assert all(each.startswith("HIP_VISIBLE_DEVICES=2 ") for each in plan.values())
    plan = planned(*config, "--method", "DFlash, ngram", "--lengths", "15-16")
    assert list(plan) == ["plain", "dflash-15", "dflash-16", "ngram-15", "ngram-16"]
    assert [name for name, how in plan.items() if "beyond the block size" in how] == ["dflash-16"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "say what to measure"),
        (["--target", QWEN, "--concurrency", "1,x"], "whole numbers from 1 to 4096, not 'x'"),
        (["--target", QWEN, "--lengths", "0"], "--lengths takes"),
        (["--target", QWEN, "--workload", "poems"], "there are: chat, code, math"),
        (["--target", "me/mine", "--method", "dflash"], "no recipe for --method 'dflash'"),
        (["--target", QWEN, "--report", "sweep.csv"], "different files"),
        (["--target", QWEN, "--out", "no/sweep.csv"], "a folder that exists"),
        (["--target", QWEN, "--out", PROMPTS[1], "--force"], "is an input"),
        (["--target", QWEN], "the baseline failed.*`vllm` is not installed"),
        (["--engine", "ftp://127.0.0.1"], "not an engine's URL"),
    ],
)
def test_a_sweep_that_cannot_run_says_why(arguments, message):
    with pytest.raises(UsageError, match=message):
        run("sweep", *PROMPTS, *arguments)


async def test_running_engines_need_a_plain_one_among_them(engine, tmp_path):
    first, second, other = await engine(), await engine(), await engine(model="other")

    def choose(*urls):
        return Choices(None, None, urls, (), None, (), tmp_path).subjects()

    subjects = await choose(f"EAGLE-3-5={first.url}", f"plain={second.url}/v1")
    assert [(each.name, each.url) for each in subjects] == [
        ("plain", second.url),
        ("eagle3-5", first.url),
    ]
    with pytest.raises(UsageError, match="needs a plain engine"):
        await choose(f"ngram-3={first.url}")
    with pytest.raises(UsageError, match="a sweep is of one model"):
        await choose(f"ngram-3={first.url}", f"plain={other.url}")


def test_a_file_that_no_sweep_wrote_is_not_overwritten():
    Path("sweep.csv").write_text("mine")
    with pytest.raises(UsageError, match=r"sweep\.csv exists"):
        run("sweep", *PROMPTS, "--target", QWEN)
    assert Path("sweep.csv").read_text() == "mine"


def test_prompts_are_sorted_by_their_label_or_else_classified(monkeypatch):
    monkeypatch.setattr(workloads, "MAX_PROMPTS", 10)
    rows = [{"workload": "Legal Text", "prompt": f"Clause {at}"} for at in range(100)]
    rows.append({"messages": [{"role": "user", "content": "Solve 3x + 7 = 31 for x."}]})
    Path("mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    legal, math = found = workloads.read_workloads([Path("mine.jsonl")], [], None)
    assert (legal.name, math.name, legal.dataset) == ("legal_text", "math", "mine")
    clauses = {int(each["prompt"].split()[1]) for each in legal.requests}
    assert len(clauses) == 10 and max(clauses) > 50
    assert workloads.read_workloads([Path("mine.jsonl")], [], None) == found


@pytest.mark.parametrize(
    ("text", "message"), [("\n", "no prompts"), ('\n{"prompt": ["a", "b"]}', "line 2: a sweep")]
)
def test_prompts_that_cannot_be_sent_are_named(text, message):
    Path("mine.jsonl").write_text(text)
    with pytest.raises(UsageError, match=message):
        workloads.read_workloads([Path("mine.jsonl")], [], None)


@pytest.mark.parametrize(("simulated", "told"), [(True, {"workload": "math"}), (False, None)])
def test_only_the_emulator_is_told_a_prompts_workload(simulated, told):
    (request,) = PromptSet("math", "", ({"prompt": "1 + 1"},)).to_send(QWEN, 0, 1, 8, 0, simulated)
    assert json.loads(request.body).get("simulated") == told


def test_a_sweep_of_a_policy_file_includes_its_candidates(tmp_path):
    launch = {"command": [sys.executable, "-m", "engines.emulator"]}
    candidates = [{"method": "ngram", "lengths": [3, 5]}, {"method": "mtp", "target": "another"}]
    entries = [{"model": QWEN, "speculative": {"method": "ngram", "num_speculative_tokens": 2}}]
    config = write_policy(
        tmp_path, policy(entries, launch=launch, tuning={"candidates": candidates})
    )
    assert list(planned("--config", config)) == ["plain", "ngram-2", "ngram-3", "ngram-5"]
