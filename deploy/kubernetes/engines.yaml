# Rendered from deploy/helm by scripts/render-manifests.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: vllm}
spec:
  podSelector: {matchLabels: {app: vllm}}
  ingress:
    - from:
        - podSelector: {matchLabels: {app: "draftgate"}}
        - {"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"monitoring"}},"podSelector":{"matchLabels":{"app.kubernetes.io/name":"prometheus"}}}
---
# For Prometheus, and for a policy file with `discover: true`.
apiVersion: v1
kind: Service
metadata:
  name: vllm-plain
  labels: {app: vllm}
spec:
  clusterIP: None
  selector: {"app":"vllm","setting":"plain"}
  ports: [{name: http, port: 8000}]
---
# For Prometheus, and for a policy file with `discover: true`.
apiVersion: v1
kind: Service
metadata:
  name: vllm-eagle3
  labels: {app: vllm}
spec:
  clusterIP: None
  selector: {"app":"vllm","setting":"eagle3"}
  ports: [{name: http, port: 8000}]
---
# For Prometheus, and for a policy file with `discover: true`.
apiVersion: v1
kind: Service
metadata:
  name: vllm-dflash
  labels: {app: vllm}
spec:
  clusterIP: None
  selector: {"app":"vllm","setting":"dflash"}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-plain
  annotations: {draftgate/tune: "false"}
spec:
  replicas: 1
  strategy: {"rollingUpdate":{"maxSurge":0,"maxUnavailable":1}}
  minReadySeconds: 10
  progressDeadlineSeconds: 3600
  selector: {matchLabels: {"app":"vllm","setting":"plain"}}
  template:
    metadata:
      labels: {"app":"vllm","setting":"plain"}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: "vllm/vllm-openai-rocm:v0.35.0"
          command: [vllm, serve]
          args:
            - "Qwen/Qwen3-8B"
            - --port=8000
            - --enable-per-request-metrics
            - "--reasoning-parser=qwen3"
            - "--enable-auto-tool-choice"
            - "--tool-call-parser=hermes"
            - --max-num-seqs=256
          env:
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: "draftgate", key: ENGINE_KEY}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: "draftgate", key: HF_TOKEN, optional: true}}}
            - {name: "VLLM_ROCM_USE_AITER", value: "1"}
          ports: [{name: http, containerPort: 8000}]
          resources: {"limits":{"amd.com/gpu":"1"}}
          startupProbe: {httpGet: {path: /health, port: http}, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health_generate, port: http}, timeoutSeconds: 25, periodSeconds: 30}
          lifecycle:
            preStop: {exec: {command: [sleep, "120"]}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-eagle3
  annotations: {draftgate/tune: "false"}
spec:
  replicas: 1
  strategy: {"rollingUpdate":{"maxSurge":0,"maxUnavailable":1}}
  minReadySeconds: 10
  progressDeadlineSeconds: 3600
  selector: {matchLabels: {"app":"vllm","setting":"eagle3"}}
  template:
    metadata:
      labels: {"app":"vllm","setting":"eagle3"}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: "vllm/vllm-openai-rocm:v0.35.0"
          command: [vllm, serve]
          args:
            - "Qwen/Qwen3-8B"
            - --port=8000
            - --enable-per-request-metrics
            - "--reasoning-parser=qwen3"
            - "--enable-auto-tool-choice"
            - "--tool-call-parser=hermes"
            - --max-num-seqs=256
            - --per-request-spec-decode-metrics=summary
            - --speculative-config
            - "{\"attention_backend\":\"TRITON_ATTN\",\"method\":\"eagle3\",\"model\":\"RedHatAI/Qwen3-8B-Thinking-speculator.eagle3\",\"num_speculative_tokens\":3}"
          env:
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: "draftgate", key: ENGINE_KEY}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: "draftgate", key: HF_TOKEN, optional: true}}}
            - {name: "VLLM_ROCM_USE_AITER", value: "1"}
          ports: [{name: http, containerPort: 8000}]
          resources: {"limits":{"amd.com/gpu":"1"}}
          startupProbe: {httpGet: {path: /health, port: http}, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health_generate, port: http}, timeoutSeconds: 25, periodSeconds: 30}
          lifecycle:
            preStop: {exec: {command: [sleep, "120"]}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-dflash
  annotations: {draftgate/tune: "false"}
spec:
  replicas: 6
  strategy: {"rollingUpdate":{"maxSurge":0,"maxUnavailable":1}}
  minReadySeconds: 10
  progressDeadlineSeconds: 3600
  selector: {matchLabels: {"app":"vllm","setting":"dflash"}}
  template:
    metadata:
      labels: {"app":"vllm","setting":"dflash"}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: "vllm/vllm-openai-rocm:v0.35.0"
          command: [vllm, serve]
          args:
            - "Qwen/Qwen3-8B"
            - --port=8000
            - --enable-per-request-metrics
            - "--reasoning-parser=qwen3"
            - "--enable-auto-tool-choice"
            - "--tool-call-parser=hermes"
            - --max-num-seqs=256
            - --per-request-spec-decode-metrics=summary
            - --speculative-config
            - "{\"attention_backend\":\"TRITON_ATTN\",\"method\":\"dflash\",\"model\":\"z-lab/Qwen3-8B-DFlash-b16\",\"num_speculative_tokens\":7}"
          env:
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: "draftgate", key: ENGINE_KEY}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: "draftgate", key: HF_TOKEN, optional: true}}}
            - {name: "VLLM_ROCM_USE_AITER", value: "1"}
          ports: [{name: http, containerPort: 8000}]
          resources: {"limits":{"amd.com/gpu":"1"}}
          startupProbe: {httpGet: {path: /health, port: http}, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health_generate, port: http}, timeoutSeconds: 25, periodSeconds: 30}
          lifecycle:
            preStop: {exec: {command: [sleep, "120"]}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
