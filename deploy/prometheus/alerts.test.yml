# Each case has a series that must raise its alert, and one beside it that must not.
rule_files: [alerts.yml]

tests:
  - name: a gateway that is away
    interval: 1m
    input_series:
      - {series: 'up{job="draftgate", instance="a"}', values: 0x9}
      - {series: 'up{job="draftgate", instance="restarted"}', values: 1x7 0 0}
      - {series: 'up{job="pods", instance="b"}', values: 1 0x8}
      - {series: 'draftgate_info{job="pods", instance="b"}', values: 1 stale}
      - {series: 'up{job="pods", instance="c"}', values: 0x9}
      - {series: 'up{job="draftgate-redis", instance="d"}', values: 0x9}
    alert_rule_test:
      - eval_time: 9m
        alertname: DraftgateDown
        exp_alerts:
          - exp_labels: {severity: critical, job: draftgate, instance: a}
            exp_annotations: {summary: The gateway at a does not answer.}
          - exp_labels: {severity: critical, job: pods, instance: b}
            exp_annotations: {summary: The gateway at b does not answer.}

  - name: every engine is out, or none was found
    interval: 1m
    input_series:
      - {series: 'draftgate_info{instance="out"}', values: 1x5}
      - {series: 'draftgate_info{instance="empty"}', values: 1x5}
      - {series: 'draftgate_info{instance="well"}', values: 1x5}
      - {series: 'draftgate_engine_up{instance="out", engine="a"}', values: 0x5}
      - {series: 'draftgate_engine_up{instance="well", engine="a"}', values: 0x5}
      - {series: 'draftgate_engine_up{instance="well", engine="b"}', values: 1x5}
    alert_rule_test:
      - eval_time: 5m
        alertname: DraftgateNoEngine
        exp_alerts:
          - exp_labels: {severity: critical, instance: out}
            exp_annotations: {summary: The gateway at out has no engine in service.}
          - exp_labels: {severity: critical, instance: empty}
            exp_annotations: {summary: The gateway at empty has no engine in service.}

  - name: a crash loop, seen by two replicas, and a drain
    interval: 1m
    input_series:
      - {series: 'draftgate_engine_info{instance="1", engine="a", status="down"}', values: 1x9 stale}
      - {series: 'draftgate_engine_info{instance="1", engine="a", status="loading"}', values: _x10 1x10}
      - {series: 'draftgate_engine_info{instance="2", engine="a", status="down"}', values: _x12 1x8}
      - {series: 'draftgate_engine_info{instance="1", engine="b", status="drained"}', values: 1x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: DraftgateEngineDown
        exp_alerts:
          - exp_labels: {severity: warning, engine: a}
            exp_annotations: {summary: Engine a has been out of service for 15 minutes.}

  - name: failures count, and refusals do not
    interval: 1m
    input_series:
      - {series: 'draftgate_requests_total{job="bad", result="ok"}', values: 0+90x15}
      - {series: 'draftgate_requests_total{job="bad", result="cut"}', values: 0+10x15}
      - {series: 'draftgate_requests_total{job="well", result="refused"}', values: 0+99x15}
      - {series: 'draftgate_requests_total{job="well", result="failed"}', values: 0+1x15}
      - {series: 'draftgate_requests_total{job="idle", result="failed"}', values: 7x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: DraftgateRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, job: bad}
            exp_annotations: {summary: 10% of requests fail or are cut short.}

  - name: a lasting queue, and a burst
    interval: 1m
    input_series:
      - {series: 'draftgate_queued_requests{job="full"}', values: 12x9}
      - {series: 'draftgate_queued_requests{job="burst"}', values: 0x7 40 40}
    alert_rule_test:
      - eval_time: 9m
        alertname: DraftgateOverloaded
        exp_alerts:
          - exp_labels: {severity: warning, job: full}
            exp_annotations: {summary: "Every engine is full, and 12 requests wait in the gateway."}

  - name: slow first tokens
    interval: 1m
    input_series:
      - {series: 'draftgate_time_to_first_token_seconds_bucket{job="slow", le="5.0"}', values: 0+90x20}
      - {series: 'draftgate_time_to_first_token_seconds_bucket{job="slow", le="10.0"}', values: 0+100x20}
      - {series: 'draftgate_time_to_first_token_seconds_bucket{job="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'draftgate_time_to_first_token_seconds_bucket{job="well", le="5.0"}', values: 0+99x20}
      - {series: 'draftgate_time_to_first_token_seconds_bucket{job="well", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: DraftgateSlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning, job: slow}
            exp_annotations: {summary: One request in twenty waits over 5 s for its first token.}

  - name: full caches and warnings
    interval: 1m
    input_series:
      - {series: 'draftgate_engine_kv_cache_usage_ratio{engine="a"}', values: 0.99x20}
      - {series: 'draftgate_engine_kv_cache_usage_ratio{engine="b"}', values: 0.8x20}
      - {series: 'draftgate_engine_warnings{engine="a"}', values: 0x20}
      - {series: 'draftgate_engine_warnings{engine="b"}', values: 1x20}
      - {series: 'draftgate_warnings{instance="1"}', values: 1x20}
      - {series: 'draftgate_warnings{instance="2"}', values: 0x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: DraftgateKvCacheFull
        exp_alerts:
          - exp_labels: {severity: warning, engine: a}
            exp_annotations: {summary: "The KV cache of engine a is full, so requests wait or are preempted."}
      - eval_time: 20m
        alertname: DraftgateEngineDegraded
        exp_alerts:
          - exp_labels: {severity: warning, engine: b}
            exp_annotations: {summary: "Engine b accepts too few drafts, is slow, or is not set up as declared."}
      - eval_time: 20m
        alertname: DraftgateWarning
        exp_alerts:
          - exp_labels: {severity: warning, instance: "1"}
            exp_annotations: {summary: The gateway at 1 has a warning. `draftgate status` shows it.}

  - name: speculation loses on a workload that is being served
    interval: 1m
    input_series:
      - {series: 'draftgate_workload_speedup_ratio{workload="chat", basis="measured"}', values: 0.8x40}
      - {series: 'draftgate_workload_speedup_ratio{workload="code", basis="measured"}', values: 1.7x40}
      - {series: 'draftgate_workload_speedup_ratio{workload="math", basis="measured"}', values: 0.8x40}
      - {series: 'draftgate_output_tokens_total{workload="chat"}', values: 0+500x40}
      - {series: 'draftgate_output_tokens_total{workload="code"}', values: 0+500x40}
      - {series: 'draftgate_output_tokens_total{workload="math"}', values: 500x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: DraftgateSpeculationLoses
        exp_alerts:
          - exp_labels: {severity: warning, workload: chat}
            exp_annotations: {summary: Speculation makes chat slower than plain decoding. Run `draftgate advise`.}

  - name: only confident advice, and only repeated rollbacks
    interval: 1m
    input_series:
      - {series: 'draftgate_advice_speedup_ratio{job="sure"}', values: 1.2x70}
      - {series: 'draftgate_advice_confident{job="sure"}', values: 1x70}
      - {series: 'draftgate_advice_speedup_ratio{job="unsure"}', values: 1.2x70}
      - {series: 'draftgate_advice_confident{job="unsure"}', values: 0x70}
      - {series: 'draftgate_tuner_decisions_total{job="sure", action="roll_back"}', values: 0x30 3x40}
      - {series: 'draftgate_tuner_decisions_total{job="unsure", action="roll_back"}', values: 0x30 4x40}
    alert_rule_test:
      - eval_time: 70m
        alertname: DraftgateBetterPool
        exp_alerts:
          - exp_labels: {severity: info, job: sure}
            exp_annotations: {summary: Other settings would make this pool over 10% faster. Run `draftgate advise`.}
      - eval_time: 70m
        alertname: DraftgateTunerRollsBack
        exp_alerts:
          - exp_labels: {severity: info, job: unsure}
            exp_annotations: {summary: The tuner has rolled back four trials or more in 6 hours. The dashboard says why.}

  - name: a plugin that stands aside, and a pin that is forgotten
    interval: 1m
    input_series:
      - {series: 'draftgate_engine_plugin_standing_aside{engine="aside"}', values: 1x400}
      - {series: 'draftgate_engine_plugin_standing_aside{engine="live"}', values: 0x400}
      - {series: 'draftgate_engine_length_info{engine="live", mode="live"}', values: 1x400}
      - {series: 'draftgate_engine_length_info{engine="forgotten", mode="pinned"}', values: 1x400}
      - {series: 'draftgate_engine_length_info{engine="new", mode="pinned"}', values: _x300 1x100}
    alert_rule_test:
      - eval_time: 400m
        alertname: DraftgatePluginStandsAside
        exp_alerts:
          - exp_labels: {severity: warning, engine: aside}
            exp_annotations: {summary: The draft length of engine aside does not adapt. `draftgate status` says why.}
      - eval_time: 400m
        alertname: DraftgateLengthPinned
        exp_alerts:
          - exp_labels: {severity: info, engine: forgotten}
            exp_annotations: {summary: The draft length of engine forgotten has been pinned for 6 hours.}

  - name: an SLO that is missed, one that is met, and a batch key that is shed
    interval: 1m
    input_series:
      - {series: 'draftgate_slo_target_ratio{job="p", slo="chat"}', values: 0.95x40}
      - {series: 'draftgate_slo_target_ratio{job="p", slo="loose"}', values: 0.5x40}
      - {series: 'draftgate_slo_requests_total{job="p", slo="chat", result="met"}', values: 0+90x40}
      - {series: 'draftgate_slo_requests_total{job="p", slo="chat", result="missed"}', values: 0+10x40}
      - {series: 'draftgate_slo_requests_total{job="p", slo="loose", result="met"}', values: 0+90x40}
      - {series: 'draftgate_slo_requests_total{job="p", slo="loose", result="missed"}', values: 0+10x40}
      - {series: 'draftgate_queued_requests{job="p"}', values: 500x40}
      - {series: 'draftgate_tenant_requests_total{job="p", key="batch", result="failed"}', values: 0+60x40}
      - {series: 'draftgate_tenant_requests_total{job="p", key="batch", result="ok"}', values: 0+40x40}
      - {series: 'draftgate_tenant_requests_total{job="p", key="chat", result="refused"}', values: 0+5x40}
      - {series: 'draftgate_tenant_requests_total{job="p", key="chat", result="ok"}', values: 0+95x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: DraftgateSloMissed
        exp_alerts:
          - exp_labels: {severity: warning, job: p, slo: chat}
            exp_annotations: {summary: Only 90% of requests are within the SLO chat.}
      - eval_time: 40m
        alertname: DraftgateKeyTurnedAway
        exp_alerts:
          - exp_labels: {severity: info, job: p, key: batch}
            exp_annotations: {summary: "Most requests of the key batch are refused, shed or fail."}
      - {eval_time: 40m, alertname: DraftgateOverloaded, exp_alerts: []}
