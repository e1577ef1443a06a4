import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from engines.launch import checkpoints
from engines.launch.preflight import machine, pool
from gateway.errors import UsageError
from tests.support.checking import bare_machine, run  # noqa: F401

FILE = Path("pool.yaml")
QWEN, GEMMA = "Qwen/Qwen3-8B", "google/gemma-4-31B-it"
DFLASH, DSPARK = "z-lab/Qwen3-8B-DFlash-b16", "deepseek-ai/dspark_qwen3_8b_block7"


def drafting(method, model=None, length=3, **more):
    config = {"method": method, "model": model, "num_speculative_tokens": length}
    return {"speculative": config | {"attention_backend": "TRITON_ATTN"} | more}


def write(*engines, **sections):
    entries = [
        {"name": "abc"[at], "model": QWEN, "gpus": [at]} | engine
        for at, engine in enumerate(engines)
    ]
    FILE.write_text(yaml.safe_dump({"version": 1, "engines": entries, **sections}))


def errors(*flags):
    with pytest.raises(UsageError) as caught:
        run("check", FILE, *flags)
    return str(caught.value)


def remarks(*flags):
    return run("check", FILE, *flags).stderr


def checkpoint(folder, **config):
    Path(folder).mkdir(parents=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(Path(folder).absolute())


def share(fraction):
    return {"gpus": [0], "args": f"--gpu-memory-utilization {fraction}"}


LIVE = drafting("ngram", length=8) | {"live_length": True}
MISTAKES = [
    ([{"live_length": True}], "engines[0].live_length", "needs `speculative`"),
    ([LIVE | {"speculative": "mtp"}], "engines[0].live_length", "longest draft length"),
    ([LIVE | {"gpus": [0, 1], "args": "-dp 2"}], "engines[0].live_length", "could deadlock"),
    ([LIVE | {"gpus": [0, 1], "args": "-pp=2"}], "engines[0].live_length", "pipeline"),
    ([LIVE | {"args": "--scheduler_cls my.Own"}], "live_length", "remove --scheduler-cls"),
    ([LIVE | {"args": "-dc.canvas_length 8"}], "live_length", "diffusion"),
    ([{"gpus": [0, 1]}, {"gpus": [1, 2]}], "engines[1].gpus", "GPU 1 is taken by a and b"),
    ([share(0.6), share(0.6)], "engines[1].gpus", "add up to 1 or less"),
    ([share(0.1), {"gpus": [0]}], "engines[1].gpus", "GPU 0 is taken"),
    ([{}, {"gpus": [], "env": {"HIP_VISIBLE_DEVICES": 0}}], "gpus", "GPU 0 is taken"),
    ([{"gpus": [1, 1]}], "engines[0].gpus", "listed twice"),
    ([{"args": "-tp 2"}], "engines[0].args", "has 1 GPU(s) and its flags ask for 2"),
    ([{"env": {"CUDA_VISIBLE_DEVICES": 3}}], "env.CUDA_VISIBLE_DEVICES", "contradicts `gpus`"),
    ([drafting("dflash")], "speculative.model", f"use `model: {DFLASH}`"),
    ([drafting("dspark")], "speculative.model", f"use `model: {DSPARK}`"),
    ([drafting("mtp") | {"model": GEMMA}], "speculative.model", f"{GEMMA}-assistant"),
    ([drafting("mtp")], "speculative.method", "has no MTP layers"),
    ([drafting("eagle3", "./absent")], "speculative.model", "there is no folder"),
    ([{"model": "/absent/model"}], "engines[0].model", "there is no folder"),
    ([drafting("eagle3", "a/b") | {"env": {"HF_HUB_OFFLINE": 1}}], "model", "not downloaded"),
    ([drafting("dflash", DFLASH) | {"model": GEMMA}], "speculative.model", f"drafts for {QWEN}"),
    ([drafting("eagle3", DFLASH)], "speculative.model", "set `method: dflash`"),
    ([drafting("dflash", DFLASH, 16)], "num_speculative_tokens", "at most 15"),
    ([drafting("dflash", "me/mine-b8", 8)], "num_speculative_tokens", "at most 7"),
    ([{"speculative": "ngram"}], "num_speculative_tokens", "missing"),
    ([drafting("dflsh", DFLASH)], "speculative.method", "did you mean `dflash`?"),
    ([drafting("ngram", prompt_lookup_mx=4)], "prompt_lookup_mx", "mean `prompt_lookup_max`?"),
    ([drafting("mtp", attention_backend="flash_attn")], "attention_backend", "use TRITON_ATTN"),
    ([drafting("ngram", moe_backend="deep_gemm")], "moe_backend", "needs CUDA"),
    ([{"args": "--attention_backend=FLASHINFER"}], "engines[0].args", "needs CUDA"),
    ([{"args": "--attention-config.backend FLASHMLA"}], "args", "use TRITON_MLA"),
    ([{"args": ["-ac", '{"backend": "FLASHINFER"}']}], "args", "needs CUDA"),
    ([{"args": "-q fp8"}, {}], "engines[0].args", "--quantization is left out on b and fp8 on a"),
    ([{}, {"args": "--kv-cache-dtype fp8"}], "engines[1].args", "output would differ"),
    ([{"args": "--dtype half"}, {"args": "--dtype bfloat16"}], "args", "output would differ"),
    ([{}, {"model": GEMMA, "args": f"--served-model-name {QWEN}"}], "model", "would differ"),
    ([{}, drafting("ngram", rejection_sample_method="fly")], "sample_method", "differ from a's"),
]


@pytest.mark.parametrize(("engines", "key", "message"), MISTAKES)
def test_a_certain_mistake_is_an_error_with_its_key(engines, key, message):
    write(*engines)
    assert any(f"{key}: " in line and message in line for line in errors().splitlines())


@pytest.mark.parametrize(
    "engines",
    [
        [share(0.1), share(0.2), share(0.7)],
        [drafting("dflash", DFLASH, 15), drafting("dspark", DSPARK, 7)],
        [drafting("dflash", DFLASH) | {"model": f"{QWEN}-FP8"}],
        [drafting("eagle3", subfolder="eagle3"), drafting("ngram", some_future_key=1)],
        [{"args": "--kv-cache-dtype auto --dtype half"}, {"args": "--dtype=float16"}],
        [{}, {"model": GEMMA, "args": "-q fp8"}],
        [{}, {"args": "-q fp8 --served-model-name fast"}],
        [{"gpus": [0, 1, 2, 3], "args": "-tp 2 -dp 2"}],
        [{"gpus": []}, {"gpus": []}],
    ],
)
def test_what_is_meant_draws_no_warning(engines):
    write(*engines)
    assert "warning" not in remarks()


@pytest.mark.parametrize(
    ("engines", "message"),
    [
        ([drafting("dspark", DSPARK, 11)], "beyond the block size, which holds 7"),
        ([{"speculative": {"method": "dflash", "model": DFLASH}}], "collapse under batching"),
        ([drafting("dflash", DFLASH.replace("lab", "lap"))], f"did you mean `{DFLASH}`?"),
        ([drafting("dflash", DFLASH) | {"model": "me/other"}], "unless yours derives from it"),
        (
            [LIVE | drafting("ngram", num_speculative_tokens_per_batch_size=[[1, 9, 3]])],
            "overrides",
        ),
        ([LIVE | {"env": {"VLLM_USE_V2_MODEL_RUNNER": 0}}], "its full graphs"),
        ([{}, {"args": "--dtype bfloat16"}], "output may differ"),
        ([{"url": "127.0.0.1:8001", "speculative": "dsprak"}], "did you mean `dspark`?"),
        ([drafting("ngram", rejection_sample_method="synthetic")], "changes the model's output"),
    ],
)
def test_a_likely_mistake_is_a_warning(engines, message):
    write(*engines)
    assert any(each.startswith("warning") and message in each for each in remarks().splitlines())


def test_every_error_names_its_line_and_a_shared_one_is_said_once():
    FILE.write_text(
        f"""version: 1
launch:
  args: --attention-backend FLASHINFER
engines:
  - {{name: a, model: {QWEN}, gpus: [0]}}
  - name: b
    model: {QWEN}
    gpus: [0]
"""
    )
    first, second = errors().splitlines()
    assert first.startswith("pool.yaml:3: launch.args: 'FLASHINFER' needs CUDA")
    assert second.startswith("error: pool.yaml:8: engines[1].gpus: GPU 0")


def test_serve_refuses_before_it_launches_unless_told_to_skip_the_checks():
    write({"gpus": [0]}, {"gpus": [0]})
    with pytest.raises(UsageError, match=r"(?s)GPU 0 is taken.*--skip-checks"):
        run("serve", "--config", FILE)
    with pytest.raises(UsageError, match="`vllm` is not installed"):
        run("serve", "--config", FILE, "--skip-checks")


def test_the_tuners_candidates_are_checked_too():
    write({}, tuning={"candidates": [{"method": "dflash", "model": DFLASH, "lengths": [3, 19]}]})
    assert "tuning.candidates[0].lengths: 19 is beyond the block size" in errors()


@pytest.mark.parametrize(
    ("rule", "stranded"),
    [
        ({"workloads": ["tool_use"], "pin": ["a"]}, True),
        ({"models": [GEMMA], "bar": ["b", "c"]}, True),
        ({"models": [QWEN], "pin": ["a"]}, False),
        ({"pin": ["a", "b"]}, False),
        ({"bar": ["b"]}, False),  # the attached engine may serve it
    ],
)
def test_a_rule_that_leaves_a_model_no_engine_is_a_warning(rule, stranded):
    attached = {"url": "http://127.0.0.1:8001", "model": None, "gpus": []}
    write({}, {"model": GEMMA}, attached, routing={"rules": [rule]})
    said = remarks()
    assert (f"routing.rules[0]: it allows no engine of {GEMMA}" in said) == stranded
    assert f"no engine of {QWEN}" not in said


def test_on_gpus_engines_that_name_none_collide_unless_they_are_simulated(monkeypatch):
    monkeypatch.setattr(pool, "this_machine", lambda: machine.Machine(amd=True))
    engines = [{"gpus": []}, {"gpus": []} | drafting("eagle3")]
    write(*engines)
    assert "GPU 0 is taken by a and b" in errors()
    write(*engines, launch={"command": "python -m engines.emulator"})
    assert remarks() == ""


def test_a_cuda_backend_is_fine_on_nvidia(monkeypatch):
    monkeypatch.setattr(pool, "this_machine", lambda: machine.Machine(nvidia=True))
    write({"args": "--attention-backend FLASHINFER"})
    assert remarks() == ""


def test_a_hybrid_model_is_live_only_on_the_v2_runner():
    hybrid = {"model": checkpoint("m", text_config={"layer_types": ["linear_attention"]})}
    write(LIVE | hybrid)
    assert "warning" not in remarks()
    write(LIVE | hybrid | {"env": {"VLLM_USE_V2_MODEL_RUNNER": 0}})
    assert "can corrupt a hybrid model" in errors()


def test_a_hybrid_model_is_never_live_on_a_cpu(monkeypatch):
    vllm = machine.Installation("0.32.0+cpu", frozenset({"ngram"}), frozenset(LIVE["speculative"]))
    monkeypatch.setattr(pool, "find_installation", lambda launch: vllm)
    hybrid = {"model": checkpoint("m", text_config={"layer_types": ["linear_attention"]})}
    write(LIVE | hybrid | {"env": {"VLLM_USE_V2_MODEL_RUNNER": 1}})
    assert "on a CPU, a shorter draft can corrupt" in errors()


def test_a_container_needs_the_plugin_mounted():
    write(LIVE, launch={"command": "docker run image"})
    assert "PYTHONPATH will not reach the engine" in remarks()


def test_a_container_may_have_files_that_this_machine_lacks():
    write(drafting("eagle3", "/models/drafter"), launch={"command": "docker run image"})
    assert "unless `launch.command` sees other files" in remarks()


@pytest.mark.parametrize(
    ("method", "config", "message"),
    [
        ("eagle3", {"transformer_layer_config": {"hidden_size": 5376}}, "hidden size of 5376"),
        ("dflash", {"hidden_size": 4096, "num_target_layers": 64}, "layer count of 64"),
        ("dflash", {"architectures": ["LlamaForCausalLMEagle3"]}, "set `method: eagle3`"),
        ("draft_model", {"hidden_size": 512, "vocab_size": 32000}, "vocabulary of 32000"),
        ("dflash", {"dflash_config": {"block_size": 4}}, "at most 3"),
        ("dspark", {"speculators_model_type": "dspark", "block_size": 4}, "at most 3"),
        ("eagle3", {"speculators_config": {"verifier": {"name_or_path": GEMMA}}}, "trained for"),
        ("dspark", {"block_size": 4}, None),
        ("eagle3", {"hidden_size": 1024, "target_hidden_size": 4096}, None),
    ],
)
def test_a_drafters_own_config_is_held_against_the_downloaded_target(method, config, message):
    target = {"hidden_size": 4096, "num_hidden_layers": 36, "vocab_size": 151936}
    checkpoint("hub/models--Qwen--Qwen3-8B/snapshots/abc", text_config=target)
    Path("hub/models--Qwen--Qwen3-8B/refs").mkdir()
    Path("hub/models--Qwen--Qwen3-8B/refs/main").write_text("abc")
    write(drafting(method, checkpoint("drafter", **config), 4))
    assert message in errors() if message else "speculative" not in remarks()


def test_methods_and_keys_are_those_of_the_installed_vllm(tmp_path, monkeypatch):
    source = """
Eagles = Literal["eagle", "eagle3"]
SpeculativeMethod = Literal["ngram", Eagles]
class SpeculativeConfig:
    method: str
    model: str
    num_speculative_tokens: int
    attention_backend: str
"""
    for name, text in {
        "bin/vllm": f"#!{sys.executable}\n",
        "site/vllm/__init__.py": "raise SystemExit('importing vLLM takes too long')",
        "site/vllm/config/speculative.py": source,
        "site/vllm-0.11.0.dist-info/METADATA": "Name: vllm\nVersion: 0.11.0\n",
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("bin/vllm").chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    write(drafting("dflash", DFLASH), drafting("ngram", moe_backend="triton"))
    method, key = errors().splitlines()
    assert "vLLM 0.11.0 has no method 'dflash'" in method
    assert method.endswith("use: eagle, eagle3, ngram")
    assert "moe_backend: vLLM 0.11.0 has no such key" in key


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        found = self.path == "/me/short/resolve/main/config.json"
        self.send_response(200 if found else 404)
        if "absent" in self.path:
            self.send_header("x-error-code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(b'{"block_size": 3}')

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", "none")
    return lambda port: monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port}")


def test_the_hub_is_asked_only_with_online(hub_at):
    write(drafting("dflash", "me/short"), drafting("dflash", "me/absent"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.asked = []
        hub_at(hub.server_port)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert "note: pool.yaml" in remarks()
            assert hub.asked == []
            short, absent = errors("--online").splitlines()
        finally:
            hub.shutdown()
    assert "at most 2" in short
    assert "the hub has no such checkpoint" in absent


def test_a_hub_that_never_answers_gives_a_note(hub_at, monkeypatch):
    monkeypatch.setattr(checkpoints, "HUB_TIMEOUT", 0.2)
    write(drafting("dflash", "me/mine"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub_at(silent.getsockname()[1])
        assert "'me/mine' was not checked: the hub" in remarks("--online")


@pytest.mark.parametrize(
    ("rule", "models", "warns"),
    [
        ({"keys": ["batch"], "pin": ["b"]}, [], True),
        ({"keys": ["batch"], "pin": ["b"]}, [QWEN], False),
        ({"keys": ["batch"], "models": [QWEN], "pin": ["b"]}, [], False),
        ({"keys": ["batch"], "pin": ["a", "b"]}, [], False),
    ],
)
def test_a_pin_for_every_model_of_attached_engines_is_a_warning(rule, models, warns):
    attached = [{"url": f"http://127.0.0.1:{port}", "model": None, "gpus": []} for port in (1, 2)]
    auth = {"api_keys": [{"name": "batch", "key": "secret", "models": models}]}
    write(*attached, routing={"rules": [rule]}, auth=auth)
    assert ("routing.rules[0]: it pins requests for every model" in remarks()) == warns
