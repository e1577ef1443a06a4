"""The MI300X recipes against the real vLLM, as far as a machine without GPUs can take them."""

import json
import os
import subprocess
from dataclasses import replace

import pytest

from engines.launch import catalog, flags
from engines.launch.preflight import options
from engines.launch.preflight.machine import find_installation
from engines.launch.recipes import PARSERS
from gateway.cli.init.policy_file import render
from gateway.cli.init.pools import starting_pool
from gateway.config import load_config
from policies.settings import Setting
from tests.support.gateways import ROOT
from tests.support.programs import CPU_VLLM, require


def recipes(folder):
    """What each example launches, and each target's file with each of its candidates."""
    for name in ("native-mtp", "gemma4-mtp", "eagle3", "dflash", "dspark"):
        yield from load_config(ROOT / f"examples/{name}.yaml").launches
    parsers = [catalog.parser_args(*names) for _, *names in PARSERS]
    others = [replace(catalog.generic("me/mine"), args=args) for args in dict.fromkeys(parsers)]
    others.append(replace(others[0], args=("--max-model-len", "auto")))
    for target in [*catalog.TARGETS.values(), *catalog.UNMEASURED.values(), *others]:
        path = folder / "draftgate.yaml"
        path.write_text(render(target, starting_pool(target, 1), path.name))
        config = load_config(path)
        settings = [Setting(), *(each.settings[-1] for each in config.tuning.candidates)]
        yield from (replace(config.launches[0], setting=each) for each in settings)
    live = replace(settings[-1], live=True)
    yield replace(config.launches[0], setting=live, args=("--max-num-seqs", "64"))


def spellings(folder):
    """Arguments, each with a flag that they set."""
    file = folder / "vllm.yaml"
    file.write_text("tensor_parallel_size: 2\nmax-num-seqs: 8\nserved-model-name: [x, y]\nport: 9")
    for line, flag in [
        *((f"{each} 2", "--tensor-parallel-size") for each in ("-tp", "-t", "--tensor_par")),
        ("-tp 4 --tensor-parallel-size=2", "--tensor-parallel-size"),
        ("--tensor-parallel-size 4 -tp=2", "--tensor-parallel-size"),
        ("--max-num-seqs 8 --max-model-len -1", "--max-num-seqs"),
        *((each, "--quantization") for each in ("-qfp8", "-q=fp8", "-q fp8")),
        ("-sc.method ngram -sc.num_speculative_tokens=3", "--speculative-config"),
        ('-sc.model a.b -sc \'{"method": "mtp"}\'', "--speculative-config"),
        ("--speculative_config.prompt_lookup_max 4", "--speculative-config"),
        ("--trust-remote-code --no-trust-remote-c --dtype half", "--trust-remote-code"),
        (f"--config {file}", "--tensor-parallel-size"),
        (f"--config {file}", "--served-model-name"),
        (f"--max-num-se 16 --config {file}", "--max-num-seqs"),
    ]:
        yield flags.split(line), flag


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    """What vLLM's parser made of everything below. Importing it takes most of the time."""
    folder = tmp_path_factory.mktemp("parser")
    good = list(recipes(folder))
    bad = [
        replace(good[0], args=("--language-model-onyl",)),
        replace(good[0], args=("--enable-auto-tool-choice", "--tool-call-parser", "qwen9")),
        replace(good[0], env={"VLLM_ROCM_USE_AITRE": "1"}),
        replace(good[0], setting=Setting("dflsh", 3)),
        replace(good[0], setting=Setting("mtp", 3, None, '{"attention_backend": "TRITON"}')),
    ]
    spelled = list(spellings(folder))
    launches = [{"argv": each.argv(8001)[1:], "env": each.env} for each in good + bad]
    done = subprocess.run(
        [require(CPU_VLLM / "bin/python"), "-P", ROOT / "tests/support/vllm_parser.py"],
        input=json.dumps({"launches": launches, "spellings": [args for args, _ in spelled]}),
        env=os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]) | {"good": len(good), "spelled": spelled}


def test_vllms_own_parser_takes_every_generated_command_line(parsed):
    complaints, good = parsed["complaints"], parsed["good"]
    assert complaints[:good] == [None] * good
    assert all(complaints[good:])


def test_each_spelling_means_to_draftgate_what_it_means_to_vllm(parsed):
    for (args, flag), values in zip(parsed["spelled"], parsed["values"], strict=True):
        assert values is not None, args
        theirs = values.get(parsed["flags"][flag])
        theirs = [json.dumps(theirs)] if isinstance(theirs, dict) else theirs
        theirs = theirs if theirs is None or isinstance(theirs, list) else [str(theirs)]
        assert flags.parse(args, flags.read_config_file(args)).get(flag) == theirs, args


def test_every_name_and_abbreviation_that_vllm_takes_is_resolved_alike(parsed):
    real = parsed["flags"]
    read = {real[flag] for flag in flags.KNOWN}
    for typed in {flag[:end] for flag in real for end in range(2, len(flag) + 1)} - {"--"}:
        meant = [typed] if typed in real else [flag for flag in real if flag.startswith(typed)]
        if len(meant) == 1 and not typed.startswith("--no-"):
            (ours,) = flags.parse([typed])
            if real[meant[0]] in read or ours in flags.KNOWN:
                assert (ours[:2], real.get(ours)) == ("--", real[meant[0]]), typed
            else:
                flags.check([typed])


def test_check_reads_the_methods_and_keys_of_the_installed_vllm(tmp_path):
    launch = replace(next(recipes(tmp_path)), command=(require(CPU_VLLM / "bin/vllm"),))
    vllm = find_installation(launch)
    assert vllm.on_cpu
    assert {"ngram", "mtp", "eagle3", "dflash", "dspark"} <= vllm.methods
    assert {name for name in vllm.methods if not name.endswith("_mtp")} <= options.METHODS
    (finding,) = options.check_names("a", Setting("dfly", 3), vllm)
    assert f"vLLM {vllm.version} has no method 'dfly'" in finding.message
