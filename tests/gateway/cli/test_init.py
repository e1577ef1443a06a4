from dataclasses import replace
from pathlib import Path

import pytest

from engines.launch import catalog
from engines.launch.preflight import pool
from engines.launch.preflight.machine import Installation
from engines.launch.preflight.options import KEYS, METHODS
from gateway.config import load_config
from gateway.errors import UsageError
from tests.support.amd import install_amd_smi, usage
from tests.support.checking import bare_machine, run  # noqa: F401
from tests.support.gateways import ROOT

FILE = Path("draftgate.yaml")
EXAMPLES = ["native-mtp", "gemma4-mtp", "eagle3", "dflash", "dspark"]


def labels():
    return [launch.setting.label for launch in load_config(FILE).launches]


@pytest.mark.parametrize("target", catalog.TARGETS.values(), ids=catalog.TARGETS)
def test_each_target_fills_eight_gpus_and_passes_check(target):
    run("init", "--target", target.model, "--gpus", 8)
    assert "warning" not in run("check", FILE).stderr
    config = load_config(FILE)
    assert [gpu for launch in config.launches for gpu in launch.gpus] == list(range(8))
    assert {(len(each.gpus), each.args) for each in config.launches} == {(target.gpus, target.args)}
    best, speedup = next(iter(target.speedups().items()))
    methods = [each.setting.method for each in config.launches]
    assert 2 * methods.count(best.method) >= len(methods)
    assert f"{best.length}: {speedup:.2f}x" in FILE.read_text()
    candidates = {setting for each in config.tuning.candidates for setting in each.settings}
    drafting = [each.setting for each in config.launches if each.setting.speculates]
    assert all(each.live and replace(each, live=False) in candidates for each in drafting)
    assert drafting[0].length >= best.length


def test_another_model_starts_with_plain_and_ngram():
    said = run("init", "--target", "Qwen/Qwen3-8", "--gpus", 5, "--gpus-per-engine", 2).stderr
    assert labels() == ["plain", "ngram-live"]
    assert "Did you mean Qwen/Qwen3-8B?" in said
    assert "1 of the 5 GPUs stay unused" in said
    run("check", FILE)


def test_a_method_gives_a_uniform_pool_at_its_best_length():
    run(
        "init", "--target", "gemma-4-31b-it", "--gpus", 4, "--method", "EAGLE-3", "--no-live-length"
    )
    assert labels() == ["eagle3-5"] * 2


def test_the_length_stays_fixed_where_the_installed_vllm_is_too_old(monkeypatch):
    old = Installation("0.23.1", METHODS, KEYS)
    monkeypatch.setattr(pool, "find_installation", lambda launch: old)
    assert "needs vLLM 0.32" in run("init", "--target", "Qwen3-8B", "--gpus", 1).stderr
    assert labels() == ["dspark-7"]


def test_the_gpus_are_counted_where_amd_smi_exists(tmp_path, monkeypatch):
    install_amd_smi(tmp_path, monkeypatch, [usage(gpu, 0) for gpu in range(4)])
    run("init", "--target", "Qwen/Qwen3-8B")
    assert labels() == ["dspark-live", "dspark-live", "dflash-live", "plain"]


@pytest.mark.parametrize("name", ["a: b #c", "${HOME}", "null", "1.5", '"模型"\\', "x" * 300])
def test_a_models_name_stays_text(name):
    run("init", "--target", name, "--gpus", 1)
    assert [engine.model for engine in load_config(FILE).engines] == [name]


def test_a_file_is_overwritten_only_by_force_and_standard_output_writes_none():
    printed = run("init", "--target", "Qwen/Qwen3-8B", "--out", "-").stdout
    assert not FILE.exists()
    FILE.write_text("mine")
    with pytest.raises(UsageError, match="--force"):
        run("init", "--target", "Qwen/Qwen3-8B")
    assert FILE.read_text() == "mine"
    run("init", "--target", "Qwen/Qwen3-8B", "--force")
    assert FILE.read_text() == printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "moonshotai/Kimi-K2.5"),
        (["--target", "Kimi-K2.5", "--gpus", 2], "takes 4 GPUs, and there are 2"),
        (["--target", "Qwen3-8B", "--method", "mtp"], "no MTP layers.*use: eagle3, dflash, dsp"),
        (["--target", "Qwen3-8B", "--gpus", 16], "at most 8 GPUs, not 16.*kubernetes.md"),
        (["--target", "a", "--draft-model", "me/mine"], "add --method"),
        (["--target", "a", "--draft-model", "me/mine", "--method", "ngram"], "goes with --method"),
        (["--target", "a", "--draft-model", "./none", "--method", "dflash"], "there is no folder"),
        (["--target", "a\nb"], "neither a model's name nor a folder"),
        (["--target", "a", "--out", "no/folder.yaml"], "cannot write"),
    ],
)
def test_what_cannot_be_written_is_explained(arguments, message):
    with pytest.raises(UsageError, match=message):
        run("init", *arguments)
    assert not FILE.exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_each_example_passes_check(path):
    assert "warning" not in run("check", path).stderr


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_worked_example_follows_the_catalog(name):
    path = ROOT / f"examples/{name}.yaml"
    first = load_config(path).launches[0]
    target = catalog.TARGETS[first.model]
    assert (first.args, first.env, len(first.gpus)) == (target.args, target.env, target.gpus)
    own = {s: gain for s, gain in target.speedups().items() if s.method == first.setting.method}
    best = max(own, key=own.get)
    assert replace(first.setting, length=best.length, live=False) == best and first.setting.live
    assert f"{own[best]:.2f}x" in path.read_text()
