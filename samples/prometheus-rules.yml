# For a scrape job named "regent". With several managers, the best view of each cluster counts.
groups:
  - name: regent
    rules:
      - alert: RegentDown
        expr: absent(up{job="regent"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: No Regent manager answers}
      - alert: RegentNoPrimary
        expr: max by (cluster) (regent_primary_healthy) == 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.cluster }} has no writable primary"}
      - alert: RegentCannotFailOver
        expr: max by (cluster) (regent_cluster_ok) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.cluster }} is not ready to fail over; see regent status"}
      - alert: RegentFailedOver
        expr: time() - max by (cluster) (regent_last_failover_timestamp_seconds) < 900
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.cluster }} failed over; see regent history"}
      - alert: RegentReplicaBroken
        expr: >-
          (max by (cluster, server) (regent_server_up) == 0 or max by (cluster, server) (regent_server_replicating) == 0)
          unless max by (cluster, server) (regent_server_drained) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.server }} is down or does not replicate; see regent status"}
      - alert: RegentSafeguardLost
        expr: >-
          (max by (cluster, name) (regent_guarantee) == 0 and max by (cluster, name) (max_over_time(regent_guarantee[1d])) == 1)
          unless on (cluster) max by (cluster) (regent_hold{kind=~"pause|drain"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.cluster }} has lost the safeguard {{ $labels.name }}; see regent check"}
      - alert: RegentOperationStuck
        expr: max by (cluster, kind) (regent_operation_step_seconds{kind=~"failover|switch|reopen"}) > 60
        labels: {severity: critical}
        annotations: {summary: "a {{ $labels.kind }} of {{ $labels.cluster }} is stuck; see regent status"}
      - alert: RegentHoldForgotten
        expr: max by (cluster, kind) (regent_hold{kind!="cooldown"}) == 1
        for: 4h
        labels: {severity: warning}
        annotations: {summary: "a {{ $labels.kind }} of {{ $labels.cluster }} has lasted four hours; see regent status"}
