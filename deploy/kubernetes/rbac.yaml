# Rendered from deploy/helm by scripts/render-manifests.
apiVersion: v1
kind: ServiceAccount
metadata: {name: "draftgate"}
---
# The gateway keeps the tuner's pauses, pins and proposals here. An upgrade leaves its data alone.
apiVersion: v1
kind: ConfigMap
metadata: {name: draftgate-tuning-default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "draftgate"}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [draftgate-tuning-default], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "draftgate"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "draftgate"}
subjects: [{kind: ServiceAccount, name: "draftgate"}]
