{{- if .Values.engines.enabled }}
{{- $app := .Values.engines.name }}
{{- $cache := .Values.modelCache }}
{{- range .Values.engines.deployments }}
{{- $engine := deepCopy $.Values.engines.defaults }}
{{- range $key, $value := . }}{{ $_ := set $engine $key $value }}{{ end }}
{{- $extra := dig "tuning" "extra_gpu" false ($.Values.policy | default dict) | ternary 1 0 }}
{{- $rolling := dict "rollingUpdate" (dict "maxSurge" $extra "maxUnavailable" (sub 1 $extra)) }}
{{- $live := and $engine.speculative $engine.liveLength }}
{{- $labels := dict "app" $app "setting" (toString .name) | toJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $app }}-{{ .name }}
  annotations: {draftgate/tune: {{ $engine.tune | quote }}}
spec:
  {{- if not (kindIs "invalid" $engine.replicas) }}
  replicas: {{ int $engine.replicas }}
  {{- end }}
  strategy: {{ $engine.strategy | default $rolling | toJson }}
  minReadySeconds: {{ int $engine.minReadySeconds }}
  progressDeadlineSeconds: {{ int $engine.startupTimeout }}
  selector: {matchLabels: {{ $labels }}}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $engine.drainTimeout 30 }}
      {{- include "draftgate.placement" (list $engine $) | indent 6 }}
      {{- if $live }}
      initContainers:
        - name: plugin
          image: {{ $.Values.image | quote }}
          args: [plugin, --out, /plugin]
          volumeMounts: [{name: plugin, mountPath: /plugin}]
      {{- end }}
      containers:
        - name: vllm
          image: {{ $engine.image | quote }}
          command: [vllm, serve]
          args:
            - {{ $engine.model | quote }}
            - --port={{ int $engine.port }}
            {{- if gt (int $engine.gpus) 1 }}
            - --tensor-parallel-size={{ int $engine.gpus }}
            {{- end }}
            - --enable-per-request-metrics
            {{- range $engine.args }}
            - {{ include "draftgate.text" . }}
            {{- end }}
            {{- include "draftgate.speculation" $engine | indent 12 }}
          env:
            {{- if $live }}
            - {name: PYTHONPATH, value: /plugin/draftgate-plugin.zip}
            {{- end }}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: {{ $.Values.secret | quote }}, key: ENGINE_KEY}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ $.Values.secret | quote }}, key: HF_TOKEN, optional: true}}}
            {{- range $name, $value := $engine.env }}
            - {name: {{ quote $name }}, value: {{ include "draftgate.text" $value }}}
            {{- end }}
          ports: [{name: http, containerPort: {{ int $engine.port }}}]
          resources: {{ merge (dict "limits" (dict $engine.gpuResource (toString $engine.gpus))) $engine.resources | toJson }}
          startupProbe: {httpGet: {path: /health, port: http}, failureThreshold: {{ div (add $engine.startupTimeout 9) 10 }}}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: {{ $engine.livenessPath }}, port: http}, timeoutSeconds: 25, periodSeconds: 30}
          lifecycle:
            preStop: {exec: {command: [sleep, {{ int $engine.drainTimeout | quote }}]}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            {{- if $live }}
            - {name: plugin, mountPath: /plugin, readOnly: true}
            {{- end }}
            {{- if $cache.enabled }}
            - {name: cache, mountPath: /root/.cache}
            {{- end }}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
        {{- if $live }}
        - {name: plugin, emptyDir: {}}
        {{- end }}
        {{- if $cache.enabled }}
        - {name: cache, persistentVolumeClaim: {claimName: {{ $cache.existingClaim | default (printf "%s-cache" $app) }}}}
        {{- end }}
---
# For Prometheus, and for a policy file with `discover: true`.
apiVersion: v1
kind: Service
metadata:
  name: {{ $app }}-{{ .name }}
  labels: {app: {{ $app }}}
spec:
  clusterIP: None
  selector: {{ $labels }}
  ports: [{name: http, port: {{ int $engine.port }}}]
{{- end }}
{{- if and $cache.enabled (not $cache.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $app }}-cache
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ $cache.accessMode }}]
  resources: {requests: {storage: {{ $cache.storage }}}}
  {{- with $cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $app }}}
spec:
  podSelector: {matchLabels: {app: {{ $app }}}}
  ingress:
    - from:
        - podSelector: {matchLabels: {app: {{ .Release.Name | quote }}}}
        {{- range concat (.Values.networkPolicy.prometheus | default list) (.Values.networkPolicy.others | default list) }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
