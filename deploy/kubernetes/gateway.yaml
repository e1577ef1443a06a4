# Rendered from deploy/helm by scripts/render-manifests.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: "draftgate"}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: "draftgate"}}
---
apiVersion: v1
kind: Service
metadata:
  name: "draftgate"
  labels: {app: "draftgate"}
spec:
  selector: {app: "draftgate"}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: "draftgate"}
spec:
  replicas: 3
  selector: {matchLabels: {app: "draftgate"}}
  template:
    metadata:
      labels: {app: "draftgate"}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      serviceAccountName: "draftgate"
      automountServiceAccountToken: true
      enableServiceLinks: false  # they would arrive as DRAFTGATE_* variables
      terminationGracePeriodSeconds: 135  # with preStop, and 10 s to spare
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: gateway
          image: "draftgate:0.1.0"
          ports: [{name: http, containerPort: 8000}]
          env: [{name: DRAFTGATE_SERVER__DRAIN_TIMEOUT, value: "120"}]
          envFrom: [{secretRef: {name: "draftgate"}}]
          resources: {"limits":{"memory":"2Gi"},"requests":{"cpu":"1","memory":"512Mi"}}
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
        - {name: policy, configMap: {name: "draftgate"}}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
