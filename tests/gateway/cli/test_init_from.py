import codecs
from pathlib import Path

import pytest

from gateway.config import load_config
from gateway.errors import UsageError
from tests.support.checking import bare_machine, run  # noqa: F401

FILE = Path("draftgate.yaml")
NGRAM = '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'
KWARGS = '{"enable_thinking": false}'
FLAGS = f"-tp 2 --port 9 --max-model-len 8192 --default-chat-template-kwargs '{KWARGS}'"
LINE = f"vllm serve me/mine {FLAGS} --speculative-config '{NGRAM}'"
SCRIPT = f"#!/bin/sh\n# vllm serve old\ncd /srv\n{LINE} > log 2>&1 &\necho up\n".replace(
    " --", " \\\n  --"
)
YAML = f"""# Café
model: me/mine
tensor_parallel_size: 2
port: 9
max-model-len: 8192
default-chat-template-kwargs: {KWARGS}
speculative-config: {NGRAM}
"""


def assert_kept():
    launches = load_config(FILE).launches
    assert [each.gpus for each in launches] == [(0, 1), (2, 3), (4, 5), (6, 7)]
    for launch in launches:
        assert (launch.model, launch.setting.length, launch.setting.live) == ("me/mine", 5, True)
        assert launch.setting.to_config()["prompt_lookup_max"] == 4
        assert launch.flags == {
            "--max-model-len": ["8192"],
            "--default-chat-template-kwargs": [KWARGS],
        }
    run("check", FILE)


@pytest.mark.parametrize(
    "line",
    [
        LINE,
        SCRIPT,
        LINE.replace("vllm serve", "python -m vllm.entrypoints.openai.api_server --model"),
        "vllm serve --config vllm.yaml",
    ],
)
def test_a_line_keeps_its_model_flags_and_setting(line):
    Path("vllm.yaml").write_text(YAML)
    assert "--port: left out" in run("init", "--from", line).stderr
    assert_kept()


@pytest.mark.parametrize("text", [SCRIPT, YAML])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_alike_however_it_was_saved(text, encoding, newline):
    Path("start").write_bytes(codecs.encode(text.replace("\n", newline), encoding))
    run("init", "--from", "start")
    assert_kept()


def test_variables_are_kept_and_secrets_are_not_written(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-here")
    before = "export A='b c'\nLOCAL=1\nHF_TOKEN=s3cret HIP_VISIBLE_DEVICES=4 \\\n"
    run("init", "--from", f"{before} vllm serve Qwen/Qwen3-8B --api-key s3cret --hf-token=s3cret")
    assert "s3cret" not in FILE.read_text()
    first = load_config(FILE).launches[0]
    assert first.env == {"VLLM_ROCM_USE_AITER": "1", "A": "b c", "HF_TOKEN": "from-here"}
    assert (first.args, first.setting.label) == ((), "dspark-live")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("none.yaml", "can't be read"),
        ("vllm serve $MODEL", "shell variable"),
        ("vllm serve a 'b", "No closing quotation"),
        ("vllm serve a; vllm serve b", "found 2"),
        ("vllm serve a -tp 16", "at most 8 GPUs"),
        ("vllm serve a -tp two", "number of GPUs"),
        ("vllm serve a --uds /s", "plain HTTP"),
        ("vllm serve a -sc '{\"num_speculative_tokens\": 3}'", "add a `method`"),
        ("vllm serve --dtype half", "name a model with --target"),
    ],
)
def test_what_cannot_be_kept_is_explained(source, message):
    with pytest.raises(UsageError, match=message):
        run("init", "--from", source)
    assert not FILE.exists()
