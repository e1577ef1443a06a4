# Qwen3-8B on eight MI300X, one engine a GPU. This has not run on that hardware.
# For another model, replace `engines`, `launch` and `tuning` with what `draftgate init` writes.
version: 1
engines:
  - {name: gpu0, model: Qwen/Qwen3-8B, gpus: [0]}  # plain, to measure the others against
  - name: gpu1
    model: Qwen/Qwen3-8B
    gpus: [1]
    speculative: {method: eagle3, model: RedHatAI/Qwen3-8B-Thinking-speculator.eagle3, num_speculative_tokens: 3, attention_backend: TRITON_ATTN}
  - &dflash
    name: gpu2
    model: Qwen/Qwen3-8B
    gpus: [2]
    speculative: {method: dflash, model: z-lab/Qwen3-8B-DFlash-b16, num_speculative_tokens: 7, attention_backend: TRITON_ATTN}
  - {<<: *dflash, name: gpu3, gpus: [3]}
  - {<<: *dflash, name: gpu4, gpus: [4]}
  - &dspark
    name: gpu5
    model: Qwen/Qwen3-8B
    gpus: [5]
    speculative: {method: dspark, model: deepseek-ai/dspark_qwen3_8b_block7, num_speculative_tokens: 7, attention_backend: TRITON_ATTN}
  - {<<: *dspark, name: gpu6, gpus: [6]}
  - {<<: *dspark, name: gpu7, gpus: [7]}
launch:
  args: --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser hermes
  env: {VLLM_ROCM_USE_AITER: 1}
tuning:
  mode: auto
  candidates:
    - {method: eagle3, model: RedHatAI/Qwen3-8B-Thinking-speculator.eagle3, attention_backend: TRITON_ATTN}
    - {method: dflash, model: z-lab/Qwen3-8B-DFlash-b16, attention_backend: TRITON_ATTN}
    - {method: dspark, model: deepseek-ai/dspark_qwen3_8b_block7, attention_backend: TRITON_ATTN}
auth:
  api_keys: [{name: app, key: "${APP_KEY}"}]
  admin_key: ${ADMIN_KEY}
