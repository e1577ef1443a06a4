# Rendered from deploy/helm by scripts/render-manifests.
apiVersion: v1
kind: Service
metadata: {name: draftgate-redis}
spec:
  selector: {app: draftgate-redis}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: draftgate-redis}
spec:
  strategy: {type: Recreate}  # two at once would split the replicas
  selector: {matchLabels: {app: draftgate-redis}}
  template:
    metadata:
      labels: {app: draftgate-redis}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: redis
          image: "redis:7-alpine"
          args: [--save, "", --appendonly, "no", --requirepass, $(REDIS_PASSWORD)]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: "draftgate", key: REDIS_PASSWORD}}
          ports: [{name: redis, containerPort: 6379}]
          resources: {"limits":{"memory":"1Gi"},"requests":{"cpu":"100m","memory":"256Mi"}}
          readinessProbe: {tcpSocket: {port: redis}}
          livenessProbe: {exec: {command: [redis-cli, ping]}, timeoutSeconds: 5}  # NOAUTH is an answer too
