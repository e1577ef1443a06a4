{{- $name := .Release.Name }}
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name | quote }}}
spec:
  replicas: {{ int .Values.gateway.replicas }}
  selector: {matchLabels: {app: {{ $name | quote }}}}
  template:
    metadata:
      labels: {app: {{ $name | quote }}}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      serviceAccountName: {{ $name | quote }}
      automountServiceAccountToken: true
      enableServiceLinks: false  # they would arrive as DRAFTGATE_* variables
      terminationGracePeriodSeconds: {{ add .Values.gateway.drainTimeout 15 }}  # with preStop, and 10 s to spare
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      {{- include "draftgate.placement" (list .Values.gateway .) | indent 6 }}
      containers:
        - name: gateway
          image: {{ .Values.image | quote }}
          ports: [{name: http, containerPort: 8000}]
          env: [{name: DRAFTGATE_SERVER__DRAIN_TIMEOUT, value: {{ .Values.gateway.drainTimeout | quote }}}]
          envFrom: [{secretRef: {name: {{ .Values.secret | quote }}}}]
          resources: {{ toJson .Values.gateway.resources }}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 1, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}  # until the Service stops sending here
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: policy, mountPath: /etc/draftgate, readOnly: true}
            - {name: state, mountPath: /var/lib/draftgate}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: policy, configMap: {name: {{ $name | quote }}}}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name | quote }}
  labels: {app: {{ $name | quote }}}
spec:
  selector: {app: {{ $name | quote }}}
  ports: [{name: http, port: 8000}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: {{ $name | quote }}}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: {{ $name | quote }}}}
