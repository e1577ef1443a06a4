"""Files that release 8249618 wrote still open whole."""

import csv
import json
import shutil
from pathlib import Path

from engines.launch.command import Launch
from engines.training.folder import Progress
from engines.training.stages import Training
from gateway.config import load_config
from tests.support.checking import bare_machine, run  # noqa: F401
from tests.support.gateways import ROOT

RELEASED = ROOT / "tests/released"


def test_a_policy_file_launches_what_it_did():
    assert "warning" not in run("check", RELEASED / "policy.yaml").stderr
    config = load_config(RELEASED / "policy.yaml")
    assert [(each.setting.label, each.gpus) for each in config.launches] == [
        ("dspark-7", (0,)),
        ("dspark-7", (1,)),
        ("dflash-11", (2,)),
        ("plain", (3,)),
    ]
    assert [each.method for each in config.tuning.candidates] == ["eagle3", "dflash", "dspark"]


def test_a_sweep_resumes_with_nothing_left_to_do_and_gives_the_same_figures():
    shutil.copy(RELEASED / "sweep.progress.jsonl", ".")
    options = [
        "--workload",
        "math",
        "--concurrency",
        "2",
        "--requests",
        "2",
        "--max-tokens",
        "24",
        "--repeats",
        "2",
    ]
    files = [
        "--config",
        RELEASED / "sweep-policy.yaml",
        "--prompts",
        ROOT / "examples/prompts.jsonl",
    ]
    assert "Resuming: 4 of 4 rounds" in run("sweep", *files, *options).stderr
    old, new = (
        list(csv.DictReader(path.read_text().splitlines()))
        for path in (RELEASED / "sweep.csv", Path("sweep.csv"))
    )
    assert [{column: row[column] for column in old[0]} for row in new] == old


def test_a_sweeps_table_gives_advice():
    advice = json.loads(run("advise", "--results", RELEASED / "sweep.csv", "--json").stdout)
    assert advice["pool"]


def test_a_classifier_model_is_used():
    """Its weights call every request math, which the bundled ones would not."""
    Path("one.jsonl").write_text('{"messages": [{"role": "user", "content": "Tell me a story."}]}')
    assert run("classify", "one.jsonl", "--model", RELEASED / "classifier.npz").stdout == "math\n"


def test_a_training_goes_on_after_the_stage_that_it_finished():
    Path("out").mkdir()
    shutil.copy(RELEASED / "training.json", "out")
    engine = Launch("server", "Qwen/Qwen3-8B", Path())
    training = Training(Path("data"), Path("out"), "eagle3", engine, 8002, None, (2, 18, 33, 36))
    assert [stage.name for stage in Progress(training, "digest").remaining()] == ["train"]
