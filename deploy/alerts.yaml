# Prometheus alert rules, for servers that are scraped as the job `lrn`.
# Test them with: promtool test rules tests/deploy/alerts_test.yaml
groups:
  - name: lrn
    rules:
      # A start from an empty cache and a drain both take less than this.
      - alert: LrnNotReady
        expr: up{job="lrn"} == 0 or lrn_ready{job="lrn"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped, or is not ready"

      # A pod that is gone has no `up` at all.
      - alert: LrnAbsent
        expr: absent(up{job="lrn"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Prometheus knows of no LRN server

      # Probes and scrapes are left out of both shares, or they would dilute a quiet server's.
      - record: job:lrn_calls:rate5m
        expr: sum by (job) (rate(lrn_requests_total{route!~".*/health/.*|/metrics"}[5m]))

      - alert: LrnSheddingLoad
        expr: |
          sum by (job) (rate(lrn_refusals_total{code=~"overloaded|gpu_out_of_memory"}[5m]))
            / job:lrn_calls:rate5m > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls are refused for lack of capacity"

      # A caller's own mistakes, which get a 4xx, do not count.
      - alert: LrnErrors
        expr: |
          sum by (job) (rate(lrn_refusals_total{code="internal_error"}[5m]))
            / job:lrn_calls:rate5m > 0.001
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail with an internal error"

      # The time includes the transfers, so raise the bound for large tensors or slow links.
      - alert: LrnSlow
        expr: |
          histogram_quantile(0.99, sum by (job, le) (
            rate(lrn_request_seconds_bucket{route=~"/lrn(/grad)?(/binary|/npy)?|/v2/.*/infer"}[5m])
          )) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: More than 1% of calls take over a second
