# A job stands for one pool. Its replicas all report the same engines, so rules merge them.
# Test a change with: promtool test rules deploy/prometheus/alerts.test.yml
groups:
  - name: draftgate-service
    rules:
      - alert: DraftgateDown
        # A gateway is any target that has exported draftgate's metrics, whatever its job is called.
        # The second term adds a target of prometheus.yml that has never answered.
        expr: |
          up == 0 and on (job, instance) last_over_time(draftgate_info[1w])
            or up{job="draftgate"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway at {{ $labels.instance }} does not answer."

      - alert: DraftgateNoEngine
        # The second term stands in where discovery finds no engine, and there is no series to sum.
        expr: (sum by (job, instance) (draftgate_engine_up) or 0 * sum by (job, instance) (draftgate_info)) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway at {{ $labels.instance }} has no engine in service."

      - alert: DraftgateEngineDown
        # Draining and retuning are meant. Loading is not left out, since a crash loop looks like it.
        expr: max by (job, engine) (draftgate_engine_info{status=~"down|failing|loading"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Engine {{ $labels.engine }} has been out of service for 15 minutes."

      - alert: DraftgateRequestsFailing
        expr: |
          sum by (job) (rate(draftgate_requests_total{result=~"failed|cut"}[5m]))
            / sum by (job) (rate(draftgate_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail or are cut short."

      - alert: DraftgateOverloaded
        # With an SLO, batch requests are meant to wait, and DraftgateSloMissed takes over.
        expr: sum by (job) (draftgate_queued_requests) > 0 unless on (job) draftgate_slo_target_ratio
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Every engine is full, and {{ $value }} requests wait in the gateway."

      - alert: DraftgateSlowFirstToken
        # For pools without an SLO.
        expr: |
          histogram_quantile(0.95, sum by (job, le) (rate(draftgate_time_to_first_token_seconds_bucket[5m]))) > 5
            unless on (job) draftgate_slo_target_ratio
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty waits over 5 s for its first token."

      - alert: DraftgateSloMissed
        expr: |
          sum by (job, slo) (rate(draftgate_slo_requests_total{result="met"}[5m]))
            / sum by (job, slo) (rate(draftgate_slo_requests_total[5m]))
            < max by (job, slo) (draftgate_slo_target_ratio)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of requests are within the SLO {{ $labels.slo }}."

      - alert: DraftgateKeyTurnedAway
        expr: |
          sum by (job, key) (rate(draftgate_tenant_requests_total{key!="", result=~"refused|failed"}[5m]))
            / sum by (job, key) (rate(draftgate_tenant_requests_total[5m])) > 0.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Most requests of the key {{ $labels.key }} are refused, shed or fail."

      - alert: DraftgateKvCacheFull
        expr: max by (job, engine) (draftgate_engine_kv_cache_usage_ratio) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of engine {{ $labels.engine }} is full, so requests wait or are preempted."

      - alert: DraftgateWarning
        expr: draftgate_warnings > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The gateway at {{ $labels.instance }} has a warning. `draftgate status` shows it."

  - name: draftgate-speculation
    rules:
      - alert: DraftgateEngineDegraded
        expr: max by (job, engine) (draftgate_engine_warnings) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Engine {{ $labels.engine }} accepts too few drafts, is slow, or is not set up as declared."

      - alert: DraftgatePluginStandsAside
        expr: max by (job, engine) (draftgate_engine_plugin_standing_aside) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The draft length of engine {{ $labels.engine }} does not adapt. `draftgate status` says why."

      - alert: DraftgateLengthPinned
        # A pin lives in the engine, and outlasts the gateway and whoever set it.
        expr: max by (job, engine) (draftgate_engine_length_info{mode="pinned"})
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "The draft length of engine {{ $labels.engine }} has been pinned for 6 hours."

      - alert: DraftgateSpeculationLoses
        # A workload's speedup stays while others are served, so it must have traffic too.
        expr: |
          max by (job, workload) (draftgate_workload_speedup_ratio) < 0.95
            and sum by (job, workload) (rate(draftgate_output_tokens_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Speculation makes {{ $labels.workload }} slower than plain decoding. Run `draftgate advise`."

      - alert: DraftgateBetterPool
        expr: max by (job) (draftgate_advice_speedup_ratio and draftgate_advice_confident == 1) > 1.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Other settings would make this pool over 10% faster. Run `draftgate advise`."

      - alert: DraftgateTunerRollsBack
        expr: sum by (job) (increase(draftgate_tuner_decisions_total{action="roll_back"}[6h])) > 3.5
        labels: {severity: info}
        annotations:
          summary: "The tuner has rolled back four trials or more in 6 hours. The dashboard says why."
