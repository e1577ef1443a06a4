{{/* The policy file, as YAML. */}}
{{- define "draftgate.policy" -}}
{{- $own := deepCopy (.Values.policy | default dict) }}
{{- $engines := list }}
{{- $auth := dict "api_keys" (list (dict "name" "app" "key" "${APP_KEY}")) "admin_key" "${ADMIN_KEY}" }}
{{- if .Values.engines.enabled }}
  {{- $_ := set $auth "engine_key" "${ENGINE_KEY}" }}
  {{- range .Values.engines.deployments }}
    {{- $selector := printf "app=%s,setting=%s" $.Values.engines.name .name }}
    {{- $engines = append $engines (dict "name" .name "kubernetes" (dict "selector" $selector "port" "http")) }}
  {{- end }}
{{- end }}
{{- $engines = concat $engines ($own.engines | default list) }}
{{- if not $engines }}
  {{- fail "There are no engines: set engines.enabled, or list yours under policy.engines." }}
{{- end }}
{{- $state := dict "namespace" .Release.Name }}
{{- if .Values.redis.enabled }}
  {{- $_ := set $state "redis_url" (printf "redis://%s-redis:6379" .Release.Name) }}
  {{- $_ := set $state "redis_password" "${REDIS_PASSWORD}" }}
{{- end }}
{{- $policy := mergeOverwrite (dict "version" 1 "auth" $auth "state" $state) $own }}
{{- $_ := set $policy "engines" $engines }}
{{- if kindIs "bool" (dig "tuning" "mode" "" $policy) }}{{/* Helm reads `off` as false */}}
  {{- if $policy.tuning.mode }}{{ fail "policy.tuning.mode is off, advise, approve or auto." }}{{ end }}
  {{- $_ := set $policy.tuning "mode" "off" }}
{{- end }}
{{- if and (has (dig "tuning" "mode" "" $policy) (list "auto" "approve")) (not .Values.rbac.tune) }}
  {{- fail "This policy.tuning.mode changes Deployments, so it needs rbac.tune." }}
{{- end }}
{{- if and (gt (int .Values.gateway.replicas) 1) (not $policy.state.redis_url) }}
  {{- fail "Several replicas need Redis: set redis.enabled or policy.state.redis_url, or gateway.replicas to 1." }}
{{- end }}
{{- toYaml $policy }}
{{- end }}

{{/* An engine's speculative config and batch flags, as `draftgate plugin` prints them. */}}
{{- define "draftgate.speculation" -}}
{{- $batch := int .maxNumSeqs }}
{{- $config := deepCopy (.speculative | default dict) }}
{{- if and $config .liveLength }}
- --scheduler-cls=engines.plugin.scheduler.LiveLengthScheduler
- --middleware=engines.plugin.routes.LiveLengthRoutes
  {{- if not (or (has "--enforce-eager" .args) $config.num_speculative_tokens_per_batch_size) }}
    {{- $longest := int (required "liveLength needs speculative.num_speculative_tokens." $config.num_speculative_tokens) }}
- --max-num-active-seqs={{ $batch }}
    {{- $schedule := list (list 1 $batch $longest) }}
    {{- range $length := untilStep (int (sub $longest 1)) -1 -1 }}
      {{- if or (le $length 7) (eq (mod $length 2) 1) }}
        {{- $batch = add1 $batch }}
        {{- $schedule = append $schedule (list $batch $batch $length) }}
      {{- end }}
    {{- end }}
    {{- $_ := set $config "num_speculative_tokens_per_batch_size" $schedule }}
  {{- end }}
{{- end }}
- --max-num-seqs={{ $batch }}
{{- if $config }}
- --per-request-spec-decode-metrics=summary
- --speculative-config
- {{ toJson $config | quote }}
{{- end }}
{{- end }}

{{/* A value as a quoted string. `quote` alone writes 1000000 as 1e+06. */}}
{{- define "draftgate.text" -}}
{{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}

{{/* Where a pod may run. Takes the values that have its nodeSelector, and the chart's root. */}}
{{- define "draftgate.placement" -}}
{{- $fields := merge (pick (first .) "nodeSelector" "tolerations") (pick (last .).Values "imagePullSecrets") }}
{{- range $key, $value := $fields }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}
