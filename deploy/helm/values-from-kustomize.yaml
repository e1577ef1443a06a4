# The values behind deploy/kubernetes. With them, Helm takes over what `kubectl apply -k` made.
# Set the replicas and settings to those that you run. docs/guides/kubernetes.md has the steps.
policy: {state: {namespace: default}}
rbac: {tune: false}
engines:
  defaults: {liveLength: false, tune: "false"}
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
# These two would need a storage class.
modelCache: {enabled: false}
redis: {storage: ""}
