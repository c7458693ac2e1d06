# Backend gauges describe the whole fleet on every replica, so they take max. Counters take sum.
groups:
  - name: taichi-gateway
    rules:
      - alert: GatewayDown
        expr: up{job="taichi-gateway"} == 0 or absent(up{job="taichi-gateway"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A gateway does not answer.
          action: Read its log. A bad config exits with status 2 and one line that names the key.
      - alert: SloAttainmentLow
        expr: |
          sum by (slo_class) (rate(taichi_slo_requests_total{outcome!="met"}[5m]))
            / sum by (slo_class) (rate(taichi_slo_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of class {{ $labels.slo_class }} misses its SLOs.
          action: Open /dashboard, which says what limits goodput, or see the causes in taichi_slo_misses_total.
      - alert: RequestsWaitWhileBackendsIdle
        expr: |
          min by (fleet) (min_over_time(taichi_idle_backends[1m])) > 0
            and on (fleet) max by (fleet) (min_over_time(taichi_fleet_queued_requests[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Requests for {{ $labels.fleet }} wait at the gateway while a backend has no work.
          action: >-
            Look in /admin/status for an adapter that only the busy backends serve, or a backend that
            takes no new sessions. Batch work can also wait for sessions' cached contexts to age.
            Otherwise set policy to aggregated, which holds nothing back and reloads live, and report it.
      - alert: RequestsFail
        expr: sum(rate(taichi_requests_total{code=~"5.."}[5m])) / sum(rate(taichi_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests end in an error.
          action: Find the backend in taichi_leg_faults_total, drain it, and read its log.
      - alert: BackendDown
        expr: min by (backend) (taichi_backend_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} fails its probes."
          action: Its problem field in /admin/status says why. Restart it, or remove it from the fleet.
      - alert: FleetTooSmall
        expr: max by (fleet) (taichi_backends_needed) > max by (fleet) (taichi_backends_usable)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.fleet }} has fewer backends than its load needs."
          action: Add backends until there are as many as taichi_backends_needed.
      - alert: SloUnmeetable
        expr: max by (fleet, slo_class, slo) (taichi_slo_unmeetable)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Even an idle backend misses the {{ $labels.slo }} of class {{ $labels.slo_class }}.
          action: Loosen it to over {{ $value }} s, or use faster GPUs. More backends will not help.
      - alert: KvLinkBroken
        expr: max by (source, target) (max_over_time(taichi_link_broken[2m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: KV transfers from {{ $labels.source }} to {{ $labels.target }} fail.
          action: Run taichi-gateway doctor, and check VLLM_NIXL_SIDE_CHANNEL_HOST and its port.
      - alert: RedisDegraded
        expr: taichi_state_degraded == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A gateway cannot use Redis, so it schedules alone and keeps to its share of each limit.
          action: Restore Redis, and run taichi-gateway doctor if it seems well. The gateways recover by themselves.
      - alert: ConfigRejected
        expr: increase(taichi_config_reloads_total{outcome="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A new config was refused. The old one is in force, but a restart would fail.
          action: Fix the key that the gateway's log names.
      - alert: ConfigNotInForce
        expr: taichi_config_behind > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A gateway process has not reached the latest config, so a removed key may still work.
          action: Its log says why. It tries again every 3 s.
      - alert: RevokedKeyInUse
        expr: sum by (tenant, key) (increase(taichi_key_calls_total{status="revoked"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A revoked key is still being used, and gets 401. With a metrics key, the labels name it.
          action: Give its holder the new key. If it was leaked, somebody is trying it.
      - alert: RequestLogLosesLines
        expr: increase(taichi_request_log_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Lines of the request log are being dropped, so billing is short.
          action: Free space on its disk, or move it to a faster one.
      - alert: BatchStoreFailing
        expr: taichi_batch_store_failing > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The batch store is full or cannot be used, so batches wait and their windows run on.
          action: The gateway's log has the cause. They go on by themselves once it is fixed.
