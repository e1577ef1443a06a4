"""Checks a speculative config's method and keys, and the kernels that an engine asks for."""

from collections.abc import Iterator
from pathlib import Path

from engines.launch.catalog import BLOCK_METHODS, DRAFT_ATTENTION
from engines.launch.command import Launch
from engines.launch.flags import member, text
from engines.launch.preflight import ERROR, NOTE, WARNING, Finding, nearest
from engines.launch.preflight.machine import Installation, is_simulated, runs_vllm
from policies.settings import INFERRED, Setting

# From config/speculative.py of vLLM 0.32 and 0.35, for a machine without vLLM.
_METHODS = """
    ngram ngram_gpu suffix draft_model eagle eagle3 mtp dflash dspark dfly medusa mlp_speculator
    custom_class extract_hidden_states
"""
_KEYS = """
    method model subfolder num_speculative_tokens num_speculative_tokens_per_batch_size
    enforce_eager draft_tensor_parallel_size draft_decode_context_parallel_size draft_enable_eplb
    quantization moe_backend attention_backend kv_cache_dtype max_model_len revision code_revision
    index_share_for_mtp_iteration draft_lm_head_quantization use_local_argmax_reduction
    disable_padded_drafter_batch disable_eagle_block_drop use_heterogeneous_vocab prompt_lookup_max
    prompt_lookup_min parallel_drafting suffix_decoding_max_tree_depth suffix_decoding_corpus_tokens
    suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
    suffix_decoding_min_token_prob draft_load_config rejection_sample_method
    synthetic_acceptance_rates synthetic_acceptance_length enable_adaptive_verification
    prefill_context_kv_only draft_sample_method dspark_draft_topk xpress_topc speculator_options
    fly_window_size fly_entropy_threshold fly_entropy_top_k
"""
METHODS, KEYS = frozenset(_METHODS.split()), frozenset(_KEYS.split())

# Starts of names in vLLM 0.35's AttentionBackendEnum and InTreeMoEBackend.
_CUDA_ATTENTION = (
    *("FLASH_ATTN", "FLASHINFER", "TRITON_FLASHINFER", "FLASHMLA"),
    *("CUTLASS", "TOKENSPEED", "B12X"),
)
_CUDA_MOE = ("FLASHINFER", "DEEP_GEMM", "CUTLASS", "MARLIN", "B12X")
_NEED_TRITON = ("eagle3", *BLOCK_METHODS)


def check_names(engine: str, setting: Setting, vllm: Installation | None) -> Iterator[Finding]:
    config = setting.to_config() or {}
    if config and setting.method != INFERRED:
        yield from _check_method(engine, setting, vllm)
    for key in sorted(config.keys() - (vllm.keys if vllm else KEYS)):
        close = nearest(key, vllm.keys if vllm else KEYS)
        fix = f"did you mean `{close}`?" if close else "remove it, or change the version"
        if vllm:
            level, message = ERROR, f"vLLM {vllm.version} has no such key; {fix}"
        elif close:
            level, message = ERROR, f"unknown key; {fix}"
        else:
            level, message = NOTE, "draftgate doesn't know this key, and passes it to vLLM as it is"
        yield Finding(level, engine, ("speculative", key), message)
    if "tensor_parallel_size" in config and vllm:
        message = "vLLM refuses this key; did you mean `draft_tensor_parallel_size`?"
        yield Finding(ERROR, engine, ("speculative", "tensor_parallel_size"), message)


def _check_method(engine: str, setting: Setting, vllm: Installation | None) -> Iterator[Finding]:
    method, at = setting.method, ("speculative", "method")
    known = vllm.methods if vllm else METHODS
    # Each model family has an old name of its own for `mtp`.
    if method in known or (not vllm and method.endswith("_mtp")):
        return
    close = None if method in METHODS else nearest(method, known, cutoff=0.65)
    if vllm:
        usable = ", ".join(sorted(name for name in known if not name.endswith("_mtp")))
        fix = f"did you mean `{close}`?" if close else f"change the version, or use: {usable}"
        certain = close or method in METHODS or not vllm.has_plugins
        message = f"vLLM {vllm.version} has no method {method!r}; {fix}"
        yield Finding(ERROR if certain else WARNING, engine, at, message)
    elif close:
        yield Finding(ERROR, engine, at, f"unknown method {method!r}; did you mean `{close}`?")
    else:
        message = f"{method!r} is no method of vLLM 0.35; it needs a plugin or a later version"
        yield Finding(WARNING, engine, at, message)


def check_config_file(launch: Launch) -> Iterator[Finding]:
    if (path := text(launch.flags, "--config")) and not launch.config_file:
        if runs_vllm(launch) or is_simulated(launch):
            level, advice = ERROR, "vLLM looks for it from the working directory"
        else:
            level, advice = WARNING, "`launch.command` may see it, but its flags go unchecked"
        message = f"--config {Path(path).absolute()}: no such file; {advice}"
        yield Finding(level, launch.name, ("args", "--config"), message)


def check_backends(launch: Launch) -> Iterator[Finding]:
    """For an engine on ROCm."""
    config, flags = launch.setting.to_config() or {}, launch.flags
    attention = {
        ("speculative", "attention_backend"): config.get("attention_backend"),
        ("env", "VLLM_ATTENTION_BACKEND"): launch.env.get("VLLM_ATTENTION_BACKEND"),
        ("args", "--attention-backend"): text(flags, "--attention-backend"),
        ("args", "--attention-config"): member(flags, "--attention-config", "backend"),
    }
    moe = {
        ("speculative", "moe_backend"): config.get("moe_backend"),
        ("args", "--moe-backend"): text(flags, "--moe-backend"),
        ("args", "--kernel-config"): member(flags, "--kernel-config", "moe_backend"),
    }
    for chosen, cuda_only in ((attention, _CUDA_ATTENTION), (moe, _CUDA_MOE)):
        for key, name in chosen.items():
            if (upper := str(name).upper().replace("-", "_")).startswith(cuda_only):
                fix = "triton" if chosen is moe else f"TRITON_{'MLA' if 'MLA' in upper else 'ATTN'}"
                message = f"{name!r} needs CUDA and won't start on ROCm; use {fix}"
                yield Finding(ERROR, launch.name, key, message)
    latent = "mla" in (launch.setting.drafter or "").lower()  # TRITON_ATTN can't run those
    if launch.setting.method in _NEED_TRITON and "attention_backend" not in config and not latent:
        message = (
            "with ROCm's default attention, a drafter's acceptance is reported to collapse under "
            f"batching; add `attention_backend: {DRAFT_ATTENTION['attention_backend']}`"
        )
        yield Finding(WARNING, launch.name, ("speculative",), message)
