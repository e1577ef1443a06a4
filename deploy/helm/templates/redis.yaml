{{- if .Values.redis.enabled }}
{{- $name := printf "%s-redis" .Release.Name }}
{{- $storage := .Values.redis.storage }}
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}}
spec:
  strategy: {type: Recreate}  # two at once would split the replicas
  selector: {matchLabels: {app: {{ $name }}}}
  template:
    metadata:
      labels: {app: {{ $name }}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      {{- include "draftgate.placement" (list .Values.gateway .) | indent 6 }}
      containers:
        - name: redis
          image: {{ .Values.redis.image | quote }}
          args: [--save, "", --appendonly, {{ if $storage }}"yes"{{ else }}"no"{{ end }}, --requirepass, $(REDIS_PASSWORD)]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ .Values.secret | quote }}, key: REDIS_PASSWORD}}
          ports: [{name: redis, containerPort: 6379}]
          resources: {{ toJson .Values.redis.resources }}
          readinessProbe: {tcpSocket: {port: redis}}
          livenessProbe: {exec: {command: [redis-cli, ping]}, timeoutSeconds: 5}  # NOAUTH is an answer too
          {{- if $storage }}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: {{ $name }}}}]
          {{- end }}
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}}
spec:
  selector: {app: {{ $name }}}
  ports: [{name: redis, port: 6379}]
{{- if $storage }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ $storage }}}}
  {{- with .Values.redis.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
