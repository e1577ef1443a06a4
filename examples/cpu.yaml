# Three real vLLM engines on a CPU: one plain, and two that speculate by n-gram lookup.
# `scripts/quickstart` installs that vLLM and serves this file. The engines take 9 GB together.
version: 1

engines:
  - name: plain
    model: HuggingFaceTB/SmolLM2-135M-Instruct
  - name: ngram-3
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    speculative: {method: ngram, num_speculative_tokens: 3, prompt_lookup_min: 2, prompt_lookup_max: 4}
  - name: ngram-8
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    speculative: {method: ngram, num_speculative_tokens: 8, prompt_lookup_min: 2, prompt_lookup_max: 4}

launch:
  args: >-
    --dtype float32 --enforce-eager --max-model-len 2048 --max-num-seqs 8
    --max-num-batched-tokens 512 --kv-cache-memory-bytes 536870912
    --enable-auto-tool-choice --tool-call-parser hermes
  env:
    # No telemetry, and nothing but loopback.
    VLLM_NO_USAGE_STATS: 1
    DO_NOT_TRACK: 1
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
    # One thread and one process each, so that three engines can share a small machine.
    VLLM_CPU_OMP_THREADS_BIND: nobind
    OMP_NUM_THREADS: 1
    NUMBA_NUM_THREADS: 1
    VLLM_ENABLE_V1_MULTIPROCESSING: 0

limits:
  stall_timeout: 120  # a busy CPU can take this long over an engine's first request
