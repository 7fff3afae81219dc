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
        annotations: {summary: "{{ $labels.cluster }} could not fail over now; see regent status"}
      - alert: RegentFailedOver
        expr: time() - max by (cluster) (regent_last_failover_timestamp_seconds) < 900
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.cluster }} failed over; see regent history"}
      - alert: RegentReplicaBroken
        expr: max by (cluster, server) (regent_server_up) == 0 or max by (cluster, server) (regent_server_replicating) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.server }} is down or does not replicate"}
