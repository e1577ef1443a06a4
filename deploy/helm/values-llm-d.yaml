# Beside llm-d, which keeps the traffic and the engines. The gateway learns from their /metrics.
gateway: {replicas: 1}
engines: {enabled: false}
policy:
  engines:
    - name: llm-d
      kubernetes:
        # Add `namespace` if the engines are not in the release's.
        selector: llm-d.ai/role=decode
        port: 8200  # vLLM's own; it is 8000 where llm-d has no routing sidecar
  tuning: {mode: advise}
