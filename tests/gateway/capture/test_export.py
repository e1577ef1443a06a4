"""Captured traffic becomes the trainer's samples."""

import json
import shutil
import stat
import subprocess

import pytest

from engines.training.dataset import read_dataset
from gateway.cli.export import Export
from gateway.cli.jsonl import read_rows
from gateway.errors import UsageError
from tests.support.gateways import DRAFTGATE, ROOT
from tests.support.records import read_lines, record, write_lines


@pytest.fixture
def export(tmp_path):
    def run(records, **options):
        write_lines(tmp_path / "traffic/capture-1.jsonl", records)
        return Export(tmp_path / "traffic", tmp_path / "out", **options).run()

    return run


def numbers(path):
    return [row["input_ids"][1] for row in read_lines(path)]


def test_a_sample_is_the_prompt_and_the_answer_with_only_the_answer_learned(export, tmp_path):
    export([record(5)])
    sample = {"input_ids": [1, 5, 7, 8, 9], "loss_mask": [0, 0, 1, 1, 1]}
    assert read_lines(tmp_path / "out/train.jsonl") == [sample]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").iterdir()} == {0o600}


def test_a_repeat_is_dropped_but_another_answer_to_the_same_prompt_is_kept(export):
    summary = export([record(1), record(1), record(1, token_ids=[4])])
    assert (summary.duplicates, summary.lines["train.jsonl"]) == (1, 2)


@pytest.mark.parametrize("template", [[], ["Example one", "Example two"]])
def test_a_tenth_of_the_conversations_is_held_out_with_all_their_turns(export, tmp_path, template):
    records = [
        record(10 * number + turn, *template, f"Opening {number}", *["Go on"] * turn)
        for turn in range(3)
        for number in range(50)
    ]
    for each in records:
        each["request"]["messages"].insert(0, {"role": "system", "content": f"It is {each['id']}"})
    export(records)
    trained, held = numbers(tmp_path / "out/train.jsonl"), numbers(tmp_path / "out/eval.jsonl")
    assert (len(trained), len(held)) == (135, 15)
    assert not {each // 10 for each in trained} & {each // 10 for each in held}


def test_bare_prompts_with_one_preamble_are_not_one_conversation(export):
    prompts = [{"prompt": f"You are a tutor.\n\nQuestion {number}"} for number in range(40)]
    summary = export([record(at, request=request) for at, request in enumerate(prompts)])
    assert summary.lines["eval.jsonl"] == 4


def test_what_is_held_out_does_not_depend_on_the_order_of_the_records(export, tmp_path):
    records = [record(number) for number in range(50)]
    export(records)
    first = numbers(tmp_path / "out/eval.jsonl")
    export(records[::-1])
    assert numbers(tmp_path / "out/eval.jsonl") == first[::-1]


def test_prompts_are_rows_that_the_other_commands_read(export, tmp_path):
    records = [record(number, workload="code") for number in range(20)]
    export([*records, record(0, workload="code", token_ids=[4])], prompts=tmp_path / "all.jsonl")
    rows = [(row.workload, row.request) for row in read_rows(tmp_path / "all.jsonl")]
    assert rows == [("code", each["request"]) for each in records]
    held = dict.fromkeys(numbers(tmp_path / "out/eval.jsonl"))
    asked = [row.request for row in read_rows(tmp_path / "out/eval-prompts.jsonl")]
    assert asked == [records[number]["request"] for number in held]


def test_one_model_and_workload_are_chosen(export, tmp_path):
    records = [record(1, model="a"), record(2, model="b"), record(3, model="b", workload="code")]
    export(records, model="b", workload="chat")
    assert numbers(tmp_path / "out/train.jsonl") == [2]
    assert export(records, workload="code").model == "b"
    with pytest.raises(UsageError, match=r"(?s)--model.*'a', 'chat'.*'b', 'code'"):
        export(records)
    with pytest.raises(UsageError, match="no record has that model and workload"):
        export(records, workload="math")
    assert numbers(tmp_path / "out/train.jsonl") == [3]  # a failure replaces nothing


def test_the_command_skips_and_counts_torn_and_damaged_lines(tmp_path):
    whole = [json.dumps(record(number, workload="tool_use")) for number in range(4)]
    (tmp_path / "a").mkdir()
    (tmp_path / "a/capture-1.jsonl").write_text(f"{whole[0]}\n{whole[1][:50]}")
    (tmp_path / "capture-2.jsonl").write_text(f"\ufeff{whole[2]}\r\n\n\0\0\n{whole[3]}")
    command = [DRAFTGATE, "export", tmp_path, "--workload", "Tool-Use", "--out", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Read 3 records" in done.stdout and "1 torn, 1 unreadable" in done.stdout
    assert "capture-2.jsonl, line 3" in done.stderr


def test_records_of_a_newer_version_are_refused_not_skipped(export):
    with pytest.raises(UsageError, match="version 2; upgrade"):
        export([record(1), {"version": 2}])


def test_files_that_no_export_wrote_are_not_replaced(export, tmp_path):
    with pytest.raises(UsageError, match="--prompts would replace"):
        export([record(1)], prompts=tmp_path / "traffic/capture-1.jsonl")
    with pytest.raises(UsageError, match="--prompts must name a file"):
        export([record(1)], prompts=tmp_path)
    write_lines(tmp_path / "out/train.jsonl", ["mine"])
    with pytest.raises(UsageError, match="not from an earlier export"):
        export([record(1)])


@pytest.mark.parametrize(("name", "complaint"), [("", "has no capture-"), ("x", "not a folder")])
def test_a_wrong_folder_is_named(tmp_path, name, complaint):
    with pytest.raises(UsageError, match=complaint):
        Export(tmp_path / name, tmp_path / "out").run()


def test_the_last_releases_export_opens_and_its_capture_gives_the_same_again(tmp_path):
    released = ROOT / "tests/released"
    dataset = read_dataset(released / "export")
    assert (len(dataset.sizes), dataset.manifest.model) == (3, record(0)["model"])
    assert [row.workload for row in read_rows(released / "export/eval-prompts.jsonl")] == ["math"]
    out = shutil.copytree(released / "export", tmp_path / "out")
    (out / "train.jsonl").write_text("replaced")
    Export(released / "capture", out).run()
    for path in (released / "export").iterdir():
        assert (out / path.name).read_bytes() == path.read_bytes()
