# For `promtool test rules`.
rule_files: [../../deploy/alerts.yaml]
tests:
  - name: a healthy server with a short start, a caller's mistakes and slow scrapes
    interval: 1m
    input_series:
      - { series: 'up{job="lrn", instance="a"}', values: 0 0 1x30 }
      - { series: 'lrn_ready{job="lrn", instance="a"}', values: _ _ 0 0 1x28 }
      - { series: 'lrn_requests_total{job="lrn", route="/lrn", status="200"}', values: 0+1000x30 }
      - { series: 'lrn_refusals_total{job="lrn", code="invalid_tensor"}', values: 0+500x30 }
      - { series: 'lrn_refusals_total{job="lrn", code="overloaded"}', values: 0+5x30 }
      - { series: 'lrn_request_seconds_bucket{job="lrn", route="/lrn", le="1.0"}', values: 0+995x30 }
      - { series: 'lrn_request_seconds_bucket{job="lrn", route="/lrn", le="5.0"}', values: 0+1000x30 }
      - { series: 'lrn_request_seconds_bucket{job="lrn", route="/lrn", le="+Inf"}', values: 0+1000x30 }
      - { series: 'lrn_request_seconds_bucket{job="lrn", route="/metrics", le="5.0"}', values: 0+99x30 }
      - { series: 'lrn_request_seconds_bucket{job="lrn", route="/metrics", le="+Inf"}', values: 0+99x30 }
    alert_rule_test:
      - { eval_time: 3m, alertname: LrnNotReady }
      - { eval_time: 20m, alertname: LrnNotReady }
      - { eval_time: 20m, alertname: LrnAbsent }
      - { eval_time: 20m, alertname: LrnSheddingLoad }
      - { eval_time: 20m, alertname: LrnErrors }
      - { eval_time: 20m, alertname: LrnSlow }

  - name: one server is down and another never becomes ready
    interval: 1m
    input_series:
      - { series: 'up{job="lrn", instance="a"}', values: 0x10 }
      - { series: 'up{job="lrn", instance="b"}', values: 1x10 }
      - { series: 'lrn_ready{job="lrn", instance="b"}', values: 0x10 }
    alert_rule_test:
      - eval_time: 6m
        alertname: LrnNotReady
        exp_alerts:
          - exp_labels: { severity: critical, job: lrn, instance: a }
            exp_annotations: { summary: "a cannot be scraped, or is not ready" }
          - exp_labels: { severity: critical, job: lrn, instance: b }
            exp_annotations: { summary: "b cannot be scraped, or is not ready" }

  - name: no server at all
    interval: 1m
    input_series:
      - { series: 'up{job="other"}', values: 1x10 }
    alert_rule_test:
      - eval_time: 6m
        alertname: LrnAbsent
        exp_alerts:
          - exp_labels: { severity: critical, job: lrn }
            exp_annotations: { summary: Prometheus knows of no LRN server }

  - name: refusals, errors and slow calls, among many probes
    interval: 1m
    input_series:
      - { series: 'lrn_requests_total{job="lrn", route="/lrn", status="200"}', values: 0+100x30 }
      - { series: 'lrn_requests_total{job="lrn", route="/health/live", status="200"}', values: 0+90000x30 }
      - { series: 'lrn_refusals_total{job="lrn", code="overloaded"}', values: 0+4x30 }
      - { series: 'lrn_refusals_total{job="lrn", code="gpu_out_of_memory"}', values: 0+1x30 }
      - { series: 'lrn_refusals_total{job="lrn", code="internal_error"}', values: 0+2x30 }
      - { series: 'lrn_request_seconds_bucket{job="lrn", route="/v2/models/{model}/infer", le="1.0"}', values: 0+95x30 }
      - { series: 'lrn_request_seconds_bucket{job="lrn", route="/v2/models/{model}/infer", le="5.0"}', values: 0+100x30 }
      - { series: 'lrn_request_seconds_bucket{job="lrn", route="/v2/models/{model}/infer", le="+Inf"}', values: 0+100x30 }
    alert_rule_test:
      - { eval_time: 5m, alertname: LrnSheddingLoad }
      - eval_time: 20m
        alertname: LrnSheddingLoad
        exp_alerts:
          - exp_labels: { severity: warning, job: lrn }
            exp_annotations: { summary: 5% of calls are refused for lack of capacity }
      - eval_time: 20m
        alertname: LrnErrors
        exp_alerts:
          - exp_labels: { severity: critical, job: lrn }
            exp_annotations: { summary: 2% of calls fail with an internal error }
      - eval_time: 20m
        alertname: LrnSlow
        exp_alerts:
          - exp_labels: { severity: warning, job: lrn }
            exp_annotations: { summary: More than 1% of calls take over a second }
