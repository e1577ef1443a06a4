"""`init`, `check` and `sweep` on models that are not among the measured ones."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from engines.launch import catalog, memory
from engines.launch.checkpoints import Checkpoint
from engines.launch.preflight import machine, pool
from engines.launch.recipes import base_of
from gateway.config import load_config
from gateway.errors import UsageError
from tests.support.checking import bare_machine, run  # noqa: F401

FILE = Path("draftgate.yaml")
DENSE_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
LATENT_671B = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "n_routed_experts": 256,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 163840,
}


def model(name, config, gb=None, tensors=("model.layers.61.w",), card=None):
    (folder := Path(name).absolute()).mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    if gb:
        shards = dict.fromkeys(tensors, "model-1.safetensors")
        index = {"metadata": {"total_size": gb * 10**9}, "weight_map": shards}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if card:
        (folder / "README.md").write_bytes(card)
    return str(folder)


def launches():
    return load_config(FILE).launches


def shapes():
    return [(len(each.gpus), each.setting.label) for each in launches()]


def checked(name, gpus, args=""):
    engine = {"name": "a", "model": name, "gpus": list(range(gpus)), "args": args}
    FILE.write_text(yaml.safe_dump({"version": 1, "engines": [engine]}))
    return run("check", FILE).stderr


@pytest.mark.parametrize("target", catalog.UNMEASURED.values(), ids=catalog.UNMEASURED)
def test_each_unmeasured_target_drafts_fits_and_says_that_it_is_unmeasured(target):
    run("init", "--target", target.model)
    assert launches()[0].setting.method == target.methods[0].name
    assert "Not measured" in FILE.read_text()
    assert "warning" not in run("check", FILE).stderr


@pytest.mark.parametrize("more", [[], ["--method", "mtp"]])
def test_a_large_model_with_mtp_layers_takes_the_host_and_uses_them(more):
    said = run("init", "--target", model("big", LATENT_671B, 689), *more).stderr
    assert shapes() == [(8, "mtp-live")]
    assert launches()[0].flags["--tool-call-parser"] == ["deepseek_v3"]
    assert "attention_backend" not in FILE.read_text() and "689 GB" in said
    assert "warning" not in run("check", FILE).stderr


def test_mtp_layers_that_a_quantizer_dropped_are_not_used():
    name = model("big", LATENT_671B, 350, tensors=["model.layers.60.w"])
    with pytest.raises(UsageError, match="has no MTP layers"):
        run("init", "--target", name, "--method", "mtp")


def test_gpus_leave_room_for_the_kv_cache():
    run("init", "--target", model("my-llama-3-70b", DENSE_70B, 141))
    assert shapes() == [(2, "plain"), (2, "ngram-live")] * 2
    assert launches()[0].flags["--tool-call-parser"] == ["llama3_json"]


@pytest.mark.parametrize(
    ("config", "gpus", "per_token"),
    [
        (DENSE_70B, 1, 80 * 2 * 8 * 128 * 2),
        (DENSE_70B, 16, 80 * 2 * 128 * 2),
        ({"text_config": DENSE_70B | {"full_attention_interval": 4}}, 2, 20 * 2 * 4 * 128 * 2),
        (DENSE_70B | {"layer_types": ["sliding_attention", "full_attention"]}, 1, 2 * 8 * 128 * 2),
        (LATENT_671B, 8, 61 * 576 * 2),
        ({"num_hidden_layers": "many", "hidden_size": -1}, 1, 0),
    ],
)
def test_the_kv_cache_follows_the_attention(config, gpus, per_token):
    assert memory.Footprint(Checkpoint(config), 0).kv_per_token(gpus) == per_token


def test_the_files_sizes_count_before_the_indexs_figure():
    name = model("big", LATENT_671B, 1370)
    with Path(name, "model-1.safetensors").open("wb") as file:
        file.truncate(2 * 10**9)
    assert "take 2.0 GB" in run("init", "--target", name).stderr


def test_a_model_beyond_one_host_points_to_kubernetes():
    with pytest.raises(UsageError, match=r"2,000 GB, more than 8 GPUs.*kubernetes\.md"):
        run("init", "--target", model("huge", LATENT_671B, 2000))


def test_what_cannot_be_read_is_said_on_the_terminal_in_the_file_and_by_check():
    said = run("init", "--target", "me/mine", "--method", "mtp").stderr
    assert "size of me/mine is unknown" in said and "MTP layers was not checked" in said
    assert "# Note: the size of me/mine is unknown" in FILE.read_text()
    assert run("check", FILE).stderr.count("fits was not checked") == 1


def test_check_refuses_what_cannot_fit():
    with pytest.raises(UsageError, match="weights take 671 GB"):
        checked("deepseek-ai/DeepSeek-V3", 1)
    with pytest.raises(UsageError, match="give it 8 GPUs"):
        checked(model("big", LATENT_671B, 689), 2)


def test_what_fits_only_a_larger_gpu_is_an_error_where_the_gpus_are_seen(monkeypatch):
    name = model("m", DENSE_70B, 230)
    assert "warning" in checked(name, 1)
    seen = machine.Machine(True, False, frozenset({0}), memory.MI300X)
    monkeypatch.setattr(pool, "this_machine", lambda: seen)
    with pytest.raises(UsageError, match="weights take 230 GB"):
        checked(name, 1)


@pytest.mark.parametrize(
    ("gpus", "args", "warns"),
    [
        (1, "", True),
        (2, "-dp 2", True),
        (2, "", False),
        (1, "--max-model-len 32k", False),
        (1, "--max-model-len auto", False),
        (1, "--kv-cache-dtype fp8", False),
        (1, "--quantization fp8", False),
    ],
)
def test_check_warns_when_the_longest_request_has_no_room(gpus, args, warns):
    assert ("one request of 131,072" in checked(model("m", DENSE_70B, 160), gpus, args)) == warns


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("Qwen/Qwen3.5-27B-FP8", "Qwen/Qwen3.5-27B"),
        ("/models/qwen3-8b_sft", "Qwen/Qwen3-8B"),
        ("x/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", "meta-llama/Llama-3.1-8B-Instruct"),
        ("Qwen/Qwen3-235B-A22B-Instruct-2507-FP8", "Qwen/Qwen3-235B-A22B-Instruct-2507"),
        ("deepseek-ai/DeepSeek-R1-0528", "deepseek-ai/DeepSeek-R1"),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", None),
        ("deepseek-ai/DeepSeek-V3.2", None),
        ("Qwen/Qwen3-8B-Base", None),
    ],
)
def test_a_variant_is_known_by_its_name(name, base):
    assert base_of(name, Checkpoint()) is (catalog.listed(base) if base else None)


def test_a_quantized_model_keeps_its_bases_recipe():
    run("init", "--target", "Qwen/Qwen3.5-27B-FP8")
    assert shapes() == [(2, "mtp-live")] * 2 + [(2, "dflash-live"), (2, "plain")]
    assert {each.model for each in launches()} == {"Qwen/Qwen3.5-27B-FP8"}
    assert "warning" not in run("check", FILE).stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_fine_tuned_model_is_known_by_its_card(encoding):
    card = "---\r\nbase_model:\r\n- Qwen/Qwen3-8B\r\n---\r\nOurs".encode(encoding)
    run("init", "--target", model("support-bot", {}, 16, card=card))
    assert launches()[0].setting.label == "dspark-live"
    assert "warning" not in run("check", FILE).stderr


def test_a_variant_is_not_trusted_to_run_code():
    assert "--trust-remote-code" in run("init", "--target", "stranger/Kimi-K2.5-FP4").stderr
    assert "--trust-remote-code" not in launches()[0].args


def test_a_drafter_gives_its_method_and_its_block_and_must_suit_the_target():
    target = model("m", DENSE_70B, 141)
    config = {"architectures": ["DFlashDraftModel"], "block_size": 8, "hidden_size": 8192}
    run("init", "--target", target, "--draft-model", drafter := model("d", config))
    settings = {(e.setting.method, e.setting.drafter, e.setting.length) for e in launches()}
    assert settings == {("dflash", drafter, 7)}
    assert "warning" not in run("check", FILE).stderr

    Path("p.jsonl").write_text('{"prompt": "Hi"}\n')
    options = ("--target", target, "--draft-model", drafter, "--launch-each-length", "--dry-run")
    plan = run("sweep", "--prompts", "p.jsonl", *options).stdout
    assert (plan.count(drafter), plan.count("--tensor-parallel-size 2")) == (2, 3)

    other = model("other", config | {"hidden_size": 4096})
    with pytest.raises(UsageError, match="hidden size of 4096"):
        run("init", "--target", target, "--draft-model", other)


def test_published_figures_are_not_claimed_for_your_own_drafter():
    run("init", "--target", "Qwen3-8B", "--draft-model", "me/mine", "--method", "eagle3")
    assert {each.setting.drafter for each in launches()} == {"me/mine"}
    assert "eagle3 not measured" in FILE.read_text()


def test_the_ngram_rule_works_once_it_is_uncommented():
    run("init", "--target", "me/mine", "--gpus", 4)
    FILE.write_text(FILE.read_text().replace("# rules:", "rules:").replace("#   - {w", "  - {w"))
    [rule] = load_config(FILE).routing.rules
    assert (rule.workloads, rule.bar) == (("tool_use",), ("engine-2", "engine-4"))


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        sizes = {"model-1.safetensors": 4e11, "model-2.safetensors": 289e9, "x.safetensors": 1e12}
        listing = {"siblings": [{"rfilename": name, "size": size} for name, size in sizes.items()]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(listing if "/api/" in self.path else LATENT_671B).encode())

    def log_message(self, *_):
        pass


def test_a_model_that_is_not_here_is_read_from_the_hub(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", "none")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert "689 GB" in run("init", "--target", "me/big").stderr
            assert shapes() == [(8, "mtp-live")]
            checked("me/big", 1)
            with pytest.raises(UsageError, match="689 GB"):
                run("check", FILE, "--online")
        finally:
            hub.shutdown()
