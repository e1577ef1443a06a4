"""vLLM's flags in a policy file. tests/real/test_recipes.py holds them against vLLM's parser."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from engines.launch.preflight.options import check_config_file
from gateway.config import load_config
from gateway.errors import UsageError


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(args, vllm_yaml="", more=""):
        Path("vllm.yaml").write_text(vllm_yaml)
        path = Path("policy.yaml")
        path.write_text(
            f"version: 1\nengines: [{{name: a, model: m{more}}}]\nlaunch:\n  args: {args}"
        )
        return load_config(path).launches[0]

    return read


@pytest.mark.parametrize("style", ["|", ">-", ""])
@pytest.mark.parametrize("end", [" \\\n", " \\ \n", " \\\r\n", "\n", "\xa0\\\n"])
def test_arguments_pasted_over_several_lines_read_as_one_line(launch, style, end):
    lines = ["--dtype half", "  --chat-template 'a \\ b'", "--enforce-eager"]
    pasted = launch(style + "\n" + "".join(f"    {line}{end}" for line in lines))
    assert pasted.args == ("--dtype", "half", "--chat-template", "a \\ b", "--enforce-eager")


@pytest.mark.parametrize(
    ("args", "file", "message"),
    [
        ("--model other", "", "`model` key"),
        ("--por=9", "", "`port` key"),
        ("--uds /tmp/socket", "", "plain HTTP"),
        ("--ssl_keyfile=k.pem", "", "plain HTTP"),
        ("--headless", "", "plain HTTP"),
        ("--config vllm.yaml", "grpc: true", "plain HTTP"),
        ("--spec 3", "", "could mean"),
        ("--config=vllm.yaml", "", "written as `--config FILE`"),
        ("--conf vllm.yaml", "", "written as `--config FILE`"),
        ("--config vllm.yaml", "[", "not valid YAML"),
        ("--config vllm.yaml", "", "expected keys and values"),
        ("vllm serve m --dtype half", "", "start with a flag"),
        ("[--dtype half]", "", "list each word by itself"),
        ("[--dtype, half, '\\']", "", "meant for a shell"),
        ("--dtype half > log", "", "meant for a shell"),
        ("|\n    --dtype half  # smaller", "", "meant for a shell"),
        ("--enforce-eager —dtype half", "", "typographic dash"),
        ("--chat-template 'a", "", "No closing quotation"),
    ],
)
def test_what_could_not_work_is_refused_with_its_cause(launch, args, file, message):
    with pytest.raises(UsageError, match=r"policy\.yaml:4: launch\.args: ") as raised:
        launch(args, file)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("args", "file"),
    [
        ("-pcp 2", ""),
        ("--pipeline_par=2", ""),
        ("--config vllm.yaml", "tensor_parallel_size: 2\nuds: null\nheadless: false"),
        ("--config vllm.yaml", "data-parallel-size: 2\nport: 8000\nmodel: m"),
    ],
)
def test_parallelism_is_not_added_to_the_users_own(launch, args, file):
    assert "--tensor-parallel-size" not in launch(args, file, ", gpus: [0, 1]").argv(1)


@pytest.mark.parametrize(
    ("args", "file", "more", "slots"),
    [
        ("-dp 4 --max-num-seqs 64", "", "", 256),
        ("--data_parallel_size=4", "", ", max_num_seqs: 64", 256),
        ("--config vllm.yaml -dp 2", "max-num-seqs: 64\ndata-parallel-size: 4", "", 128),
        ("-dp 4 -dpl 2 -dph --max-num-seqs 64", "", "", 128),
        ("-dp 4 -dpn 1 --max-num-seqs 64", "", "", 64),
        ("-tp 4 --max-num-seqs 64", "", "", 64),
        ("-dp 4", "", "", None),
    ],
)
def test_the_batch_limit_counts_every_rank_behind_the_port(launch, args, file, more, slots):
    assert launch(args, file, more).batch_limit == slots


def test_an_abbreviated_secret_is_hidden_too(launch):
    assert "hf_abc" not in launch("--hf_tok hf_abc").display()


NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


@pytest.mark.parametrize(
    ("args", "file", "more"),
    [
        (f"|\n    -sc '{json.dumps(NGRAM)}' --dtype half", "", ""),
        ("-sc.method=ngram --dtype half -sc.num-speculative-tokens 3", "", ""),
        ("--speculative_config.method ngram --dtype half --spec_tok 3", "", ""),
        ("--spec-model ngram --spec-tokens 3 --dtype half", "", ""),
        ("--spec-tokens=3 --dtype half", "", ", speculative: ngram, live_length: true"),
        ("--dtype half", "", ", args: --spec-method ngram --spec-tokens 3"),
        ("--config vllm.yaml", f"speculative_config: {NGRAM}\ndtype: half", ""),
        ("--config vllm.yaml", "spec-method: ngram\ndtype: half\nspec_tokens: 3", ""),
        ("--config vllm.yaml --dtype half", "speculative-config: {}", f", speculative: {NGRAM}"),
    ],
)
def test_speculation_in_any_spelling_is_the_engines_setting(launch, args, file, more):
    found = launch(args, file, more)
    assert found.setting.to_config() == NGRAM
    assert found.flags.keys() - {"--config"} == {"--dtype"}  # so another setting replaces it whole


def test_a_drafter_and_nested_keys_are_understood(launch):
    setting = launch("--spec-model org/drafter -sc.draft_load_config.load_format=auto").setting
    assert setting.to_config() == {
        "model": "org/drafter",
        "draft_load_config": {"load_format": "auto"},
    }


@pytest.mark.parametrize(
    ("args", "more", "message"),
    [
        ("-sc.method mtp", ", speculative: ngram", "keep one"),
        ("--spec-method mtp", ", speculative: ngram", "both set `method`"),
        ("-sc ngram", "", "takes a JSON object"),
        ("--spec-tokens 3", "", "add a `method`"),
        ("--spec-model x --spec-tokens many", "", "`num_speculative_tokens`: .*integer"),
        ("--spec-method mtp", ", live_length: true", "longest draft length"),
    ],
)
def test_speculation_that_vllm_would_not_take_is_refused(launch, args, more, message):
    with pytest.raises(UsageError, match=rf"policy\.yaml:2: engines\[0\].*{message}"):
        launch(args, "", more)


def test_the_key_in_a_config_file_is_the_one_that_the_gateway_sends(launch):
    assert launch("--config vllm.yaml", "api_key: [sk-one, sk-two]").api_key == "sk-one"


def test_a_missing_config_file_is_an_error_unless_a_container_may_have_it(launch):
    found = launch("--config absent.yaml")
    inside = replace(found, command=("docker", "run", "vllm"))
    levels = [finding.level for each in (found, inside) for finding in check_config_file(each)]
    assert levels == ["error", "warning"]
