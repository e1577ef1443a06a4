{{- $policy := include "draftgate.policy" . | fromYaml }}
{{- $controls := printf "draftgate-tuning-%s" (regexReplaceAll "[._]" (lower $policy.state.namespace) "-") }}
{{- $namespaces := list }}
{{- range $policy.engines }}
  {{- with .kubernetes }}{{ $namespaces = append $namespaces (.namespace | default $.Release.Namespace) }}{{ end }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ .Release.Name | quote }}}
{{- range $index, $namespace := uniq $namespaces }}
{{- /* The release's own namespace is left unnamed, so that the output can be applied in any. */}}
{{- $abroad := ne $namespace $.Release.Namespace }}
{{- $where := ternary (printf ", namespace: %q" $namespace) "" $abroad }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $.Release.Name | quote }}{{ $where }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
  {{- if eq $index 0 }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $controls }}], verbs: [get, patch]}
  {{- end }}
  {{- if $.Values.rbac.tune }}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}  # canaries
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}  # their readiness gate
  - {apiGroups: [apps], resources: [deployments], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $.Release.Name | quote }}{{ $where }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $.Release.Name | quote }}}
subjects: [{kind: ServiceAccount, name: {{ $.Release.Name | quote }}{{ if $abroad }}, namespace: {{ $.Release.Namespace | quote }}{{ end }}}]
{{- if eq $index 0 }}
---
# The gateway keeps the tuner's pauses, pins and proposals here. An upgrade leaves its data alone.
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $controls }}{{ $where }}}
{{- end }}
{{- end }}
