# Takes over what `kubectl apply -k deploy/kubernetes` of release 0.1.0 made, under the same names.
# Set the replicas and settings to those that you run. docs/guides/kubernetes.md has the steps.
engines:
  defaults: {liveLength: false}
  deployments:
    - {name: plain, replicas: 1}
    - name: eagle3
      replicas: 1
      speculative:
        method: eagle3
        model: RedHatAI/Qwen3-8B-Thinking-speculator.eagle3
        num_speculative_tokens: 3
        attention_backend: TRITON_ATTN
    - name: dflash
      replicas: 6
      speculative:
        method: dflash
        model: z-lab/Qwen3-8B-DFlash-b16
        num_speculative_tokens: 7
        attention_backend: TRITON_ATTN
# Those manifests needed no storage class.
modelCache: {enabled: false}
redis: {storage: ""}
