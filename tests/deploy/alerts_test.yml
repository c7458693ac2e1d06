rule_files: [../../config/monitoring/alerts.yml]
tests:
  - name: waiting beside an idle backend fires, and waiting for a busy fleet does not
    interval: 15s
    input_series:
      - {series: 'taichi_idle_backends{fleet="stuck"}', values: 1x40}
      - {series: 'taichi_fleet_queued_requests{fleet="stuck"}', values: 9x40}
      - {series: 'taichi_idle_backends{fleet="busy"}', values: 0x40}
      - {series: 'taichi_fleet_queued_requests{fleet="busy"}', values: 9x40}
      - {series: 'taichi_idle_backends{fleet="quiet"}', values: 4x40}
      - {series: 'taichi_fleet_queued_requests{fleet="quiet"}', values: 0x40}
    promql_expr_test:
      - expr: count by (fleet) (ALERTS{alertname="RequestsWaitWhileBackendsIdle", alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{fleet="stuck"}', value: 1}
  - name: a class that never meets its SLO fires too
    interval: 1m
    input_series:
      - {series: 'taichi_slo_requests_total{slo_class="bad", outcome="missed"}', values: 0+5x30}
      - {series: 'taichi_slo_requests_total{slo_class="good", outcome="missed"}', values: 0+5x30}
      - {series: 'taichi_slo_requests_total{slo_class="good", outcome="met"}', values: 0+95x30}
    promql_expr_test:
      - expr: count by (slo_class) (ALERTS{alertname="SloAttainmentLow", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{slo_class="bad"}', value: 1}
  - name: one call with a revoked key fires, and a valid or unused one does not
    interval: 1m
    input_series:
      - {series: 'taichi_key_calls_total{tenant="t", key="old", status="revoked"}', values: 0x9 1x9}
      - {series: 'taichi_key_calls_total{tenant="t", key="unused", status="revoked"}', values: 0x19}
      - {series: 'taichi_key_calls_total{tenant="t", key="new", status="valid"}', values: 0+9x19}
    promql_expr_test:
      - expr: count by (key) (ALERTS{alertname="RevokedKeyInUse", alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{key="old"}', value: 1}
