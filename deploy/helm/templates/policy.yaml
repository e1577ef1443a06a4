apiVersion: v1
kind: ConfigMap
metadata: {name: {{ .Release.Name | quote }}}
data:
  policy.yaml: |
    {{- include "draftgate.policy" . | nindent 4 }}
