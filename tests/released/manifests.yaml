apiVersion: v1
data:
  policy.yaml: |
    # Each entry stands for all ready pods of one Deployment in engines.yaml, and declares its setting.
    version: 1
    engines:
      - {name: plain, url: "http://vllm-plain:8000", discover: true, speculative: null}
      - name: eagle3
        url: http://vllm-eagle3:8000
        discover: true
        speculative: {method: eagle3, model: RedHatAI/Qwen3-8B-Thinking-speculator.eagle3, num_speculative_tokens: 3, attention_backend: TRITON_ATTN}
      - name: dflash
        url: http://vllm-dflash:8000
        discover: true
        speculative: {method: dflash, model: z-lab/Qwen3-8B-DFlash-b16, num_speculative_tokens: 7, attention_backend: TRITON_ATTN}
    tuning: {mode: advise}  # Kubernetes owns the engines, so the gateway restarts none
    state: {redis_url: "redis://:${REDIS_PASSWORD}@draftgate-redis:6379"}
    auth:
      api_keys: [{name: app, key: "${APP_KEY}"}]
      admin_key: ${ADMIN_KEY}
      engine_key: ${ENGINE_KEY}
kind: ConfigMap
metadata:
  name: draftgate
---
apiVersion: v1
kind: Service
metadata:
  name: draftgate
spec:
  ports:
  - name: http
    port: 8000
  selector:
    app: draftgate
---
apiVersion: v1
kind: Service
metadata:
  name: draftgate-redis
spec:
  ports:
  - name: redis
    port: 6379
  selector:
    app: draftgate-redis
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-dflash
spec:
  clusterIP: None
  ports:
  - name: http
    port: 8000
  selector:
    app: vllm
    setting: dflash
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-eagle3
spec:
  clusterIP: None
  ports:
  - name: http
    port: 8000
  selector:
    app: vllm
    setting: eagle3
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-plain
spec:
  clusterIP: None
  ports:
  - name: http
    port: 8000
  selector:
    app: vllm
    setting: plain
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftgate
spec:
  replicas: 3
  selector:
    matchLabels:
      app: draftgate
  template:
    metadata:
      annotations:
        prometheus.io/port: "8000"
        prometheus.io/scrape: "true"
      labels:
        app: draftgate
    spec:
      automountServiceAccountToken: false
      containers:
      - env:
        - name: DRAFTGATE_SERVER__DRAIN_TIMEOUT
          value: "120"
        envFrom:
        - secretRef:
            name: draftgate
        image: draftgate:0.1.0
        lifecycle:
          preStop:
            exec:
              command:
              - sleep
              - "5"
        livenessProbe:
          httpGet:
            path: /health
            port: http
          timeoutSeconds: 5
        name: gateway
        ports:
        - containerPort: 8000
          name: http
        readinessProbe:
          httpGet:
            path: /ready
            port: http
          periodSeconds: 2
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: "1"
            memory: 512Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        startupProbe:
          failureThreshold: 60
          httpGet:
            path: /health
            port: http
          periodSeconds: 1
        volumeMounts:
        - mountPath: /etc/draftgate
          name: policy
          readOnly: true
        - mountPath: /var/lib/draftgate
          name: state
        - mountPath: /tmp
          name: tmp
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      terminationGracePeriodSeconds: 135
      volumes:
      - configMap:
          name: draftgate
        name: policy
      - emptyDir: {}
        name: state
      - emptyDir: {}
        name: tmp
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftgate-redis
spec:
  selector:
    matchLabels:
      app: draftgate-redis
  strategy:
    type: Recreate
  template:
    metadata:
      labels:
        app: draftgate-redis
    spec:
      automountServiceAccountToken: false
      containers:
      - args:
        - --save
        - ""
        - --requirepass
        - $(REDIS_PASSWORD)
        env:
        - name: REDIS_PASSWORD
          valueFrom:
            secretKeyRef:
              key: REDIS_PASSWORD
              name: draftgate
        image: redis:7-alpine
        name: redis
        ports:
        - containerPort: 6379
          name: redis
        readinessProbe:
          tcpSocket:
            port: redis
        resources:
          limits:
            memory: 1Gi
          requests:
            cpu: 100m
            memory: 256Mi
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-dflash
spec:
  progressDeadlineSeconds: 3600
  replicas: 6
  selector:
    matchLabels:
      app: vllm
      setting: dflash
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app: vllm
        setting: dflash
    spec:
      automountServiceAccountToken: false
      containers:
      - args:
        - Qwen/Qwen3-8B
        - --reasoning-parser=qwen3
        - --enable-auto-tool-choice
        - --tool-call-parser=hermes
        - --enable-per-request-metrics
        - --per-request-spec-decode-metrics=summary
        - --speculative-config
        - '{"method": "dflash", "model": "z-lab/Qwen3-8B-DFlash-b16", "num_speculative_tokens":
          7, "attention_backend": "TRITON_ATTN"}'
        command:
        - vllm
        - serve
        env:
        - name: VLLM_ROCM_USE_AITER
          value: "1"
        - name: VLLM_NO_USAGE_STATS
          value: "1"
        - name: VLLM_API_KEY
          valueFrom:
            secretKeyRef:
              key: ENGINE_KEY
              name: draftgate
        image: vllm/vllm-openai-rocm:v0.35.0
        lifecycle:
          preStop:
            exec:
              command:
              - sleep
              - "120"
        name: vllm
        ports:
        - containerPort: 8000
          name: http
        readinessProbe:
          httpGet:
            path: /health
            port: http
          timeoutSeconds: 5
        resources:
          limits:
            amd.com/gpu: "1"
        startupProbe:
          failureThreshold: 360
          httpGet:
            path: /health
            port: http
        volumeMounts:
        - mountPath: /dev/shm
          name: shm
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      volumes:
      - emptyDir:
          medium: Memory
          sizeLimit: 8Gi
        name: shm
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-eagle3
spec:
  progressDeadlineSeconds: 3600
  replicas: 1
  selector:
    matchLabels:
      app: vllm
      setting: eagle3
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app: vllm
        setting: eagle3
    spec:
      automountServiceAccountToken: false
      containers:
      - args:
        - Qwen/Qwen3-8B
        - --reasoning-parser=qwen3
        - --enable-auto-tool-choice
        - --tool-call-parser=hermes
        - --enable-per-request-metrics
        - --per-request-spec-decode-metrics=summary
        - --speculative-config
        - '{"method": "eagle3", "model": "RedHatAI/Qwen3-8B-Thinking-speculator.eagle3",
          "num_speculative_tokens": 3, "attention_backend": "TRITON_ATTN"}'
        command:
        - vllm
        - serve
        env:
        - name: VLLM_ROCM_USE_AITER
          value: "1"
        - name: VLLM_NO_USAGE_STATS
          value: "1"
        - name: VLLM_API_KEY
          valueFrom:
            secretKeyRef:
              key: ENGINE_KEY
              name: draftgate
        image: vllm/vllm-openai-rocm:v0.35.0
        lifecycle:
          preStop:
            exec:
              command:
              - sleep
              - "120"
        name: vllm
        ports:
        - containerPort: 8000
          name: http
        readinessProbe:
          httpGet:
            path: /health
            port: http
          timeoutSeconds: 5
        resources:
          limits:
            amd.com/gpu: "1"
        startupProbe:
          failureThreshold: 360
          httpGet:
            path: /health
            port: http
        volumeMounts:
        - mountPath: /dev/shm
          name: shm
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      volumes:
      - emptyDir:
          medium: Memory
          sizeLimit: 8Gi
        name: shm
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-plain
spec:
  progressDeadlineSeconds: 3600
  replicas: 1
  selector:
    matchLabels:
      app: vllm
      setting: plain
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app: vllm
        setting: plain
    spec:
      automountServiceAccountToken: false
      containers:
      - args:
        - Qwen/Qwen3-8B
        - --reasoning-parser=qwen3
        - --enable-auto-tool-choice
        - --tool-call-parser=hermes
        - --enable-per-request-metrics
        command:
        - vllm
        - serve
        env:
        - name: VLLM_ROCM_USE_AITER
          value: "1"
        - name: VLLM_NO_USAGE_STATS
          value: "1"
        - name: VLLM_API_KEY
          valueFrom:
            secretKeyRef:
              key: ENGINE_KEY
              name: draftgate
        image: vllm/vllm-openai-rocm:v0.35.0
        lifecycle:
          preStop:
            exec:
              command:
              - sleep
              - "120"
        name: vllm
        ports:
        - containerPort: 8000
          name: http
        readinessProbe:
          httpGet:
            path: /health
            port: http
          timeoutSeconds: 5
        resources:
          limits:
            amd.com/gpu: "1"
        startupProbe:
          failureThreshold: 360
          httpGet:
            path: /health
            port: http
        volumeMounts:
        - mountPath: /dev/shm
          name: shm
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      volumes:
      - emptyDir:
          medium: Memory
          sizeLimit: 8Gi
        name: shm
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: draftgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: draftgate
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app: draftgate
  podSelector:
    matchLabels:
      app: vllm
