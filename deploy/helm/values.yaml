# docs/guides/kubernetes.md shows how to install this chart.

image: draftgate:0.1.0  # built from the Dockerfile; name your registry
imagePullSecrets: []

# An existing Secret with APP_KEY and ADMIN_KEY; with ENGINE_KEY and REDIS_PASSWORD if the chart
# installs engines and Redis; and with HF_TOKEN if a model needs one.
secret: draftgate

gateway:
  replicas: 3  # more than one need Redis
  drainTimeout: 120  # seconds that a stopping replica gives its requests
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []

# Any keys of docs/reference/policy.md. They are laid over those that the chart writes, and its
# `engines` are added to the chart's. Replicas take up a change without a restart.
policy:
  tuning: {mode: advise}

rbac:
  tune: true  # false leaves the gateway no right to change a pod or a Deployment

redis:
  enabled: true  # for one of your own, set policy.state.redis_url
  image: redis:7-alpine
  storage: 2Gi  # for the history behind `draftgate report`; "" keeps nothing on disk
  storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

engines:
  enabled: true
  name: vllm  # the Deployments are NAME-main and so on, and their pods have the label app=NAME
  deployments:
    # Each may also override any key under `defaults`.
    - name: main
      replicas: 2  # leave it out where an autoscaler sets it
      speculative:  # leave it out for plain engines
        method: dflash
        model: z-lab/Qwen3-8B-DFlash-b16
        num_speculative_tokens: 15  # with liveLength, the longest
        attention_backend: TRITON_ATTN
  defaults:
    image: vllm/vllm-openai-rocm:v0.35.0
    model: Qwen/Qwen3-8B
    args: [--reasoning-parser=qwen3, --enable-auto-tool-choice, --tool-call-parser=hermes]
    env: {VLLM_ROCM_USE_AITER: "1"}
    port: 8000
    gpus: 1
    gpuResource: amd.com/gpu
    maxNumSeqs: 256
    liveLength: true  # loads draftgate's plugin into the engines that speculate
    tune: "true"  # the annotation draftgate/tune: "true", "hand-over" or "false"
    strategy: {}  # by default, pods are replaced one at a time: in place, or first on policy.tuning.extra_gpu
    minReadySeconds: 10  # for every balancer to find a new pod, before a rollout ends an old one
    startupTimeout: 3600  # seconds for a pod, or a canary, to download and load its model
    drainTimeout: 120  # seconds that a stopping pod gives its streams, which SIGTERM would cut
    livenessPath: /health_generate  # /health stays 200 on a wedged engine; this needs vLLM 0.35
    resources: {}
    nodeSelector: {}
    tolerations: []

# Holds checkpoints and compiled kernels, so that a new pod or a canary downloads nothing.
modelCache:
  enabled: true
  existingClaim: ""
  storage: 500Gi
  storageClass: ""
  accessMode: ReadWriteMany  # ReadWriteOnce will do if all the engines are on one node

# vLLM's key guards only /v1, and the same port can put an engine to sleep or replace its weights.
# So only the gateway and these may reach the chart's engines.
networkPolicy:
  enabled: true
  prometheus:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
      podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}
  others: []  # such as another balancer

# ServiceMonitors and the alerts. They need the Prometheus Operator.
monitoring:
  enabled: false
  labels: {}  # by which your Prometheus selects them, such as {release: kube-prometheus-stack}
  interval: 15s
