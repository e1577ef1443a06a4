# Beside llm-d, which keeps the traffic and the engines. The gateway learns from their /metrics.
gateway: {replicas: 1}
engines: {enabled: false}
policy:
  engines:
    - name: llm-d
      kubernetes:
        # Add `namespace` if the engines are not in the release's.
        selector: llm-d.ai/role=decode
        port: 8000  # vLLM's own, which is 8200 behind llm-d's routing sidecar
  tuning: {mode: advise}
