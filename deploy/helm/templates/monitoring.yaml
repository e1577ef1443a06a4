{{- if .Values.monitoring.enabled }}
{{- $apps := list .Release.Name }}
{{- if .Values.engines.enabled }}{{ $apps = append $apps .Values.engines.name }}{{ end }}
{{- range $apps }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ quote . }}
  labels: {{ toJson $.Values.monitoring.labels }}
spec:
  selector: {matchLabels: {app: {{ quote . }}}}
  endpoints: [{port: http, path: /metrics, interval: {{ $.Values.monitoring.interval }}}]
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- .Files.Get "alerts.yml" | nindent 2 }}
{{- end }}
