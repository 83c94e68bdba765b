# Prometheus alert rules for `safeserve --safe-metrics`. docs/operations.md says what to do about each.
groups:
  - name: safeserve
    rules:
      - alert: SafeserveRestarted
        expr: increase(safeserve_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "vLLM on {{ $labels.instance }} failed while serving, and was restarted"
          description: "Requests in flight were lost. `safeserve status` shows the cause and the remedy."

      - alert: SafeserveDegraded
        expr: safeserve_degraded == 1
        labels: {severity: warning}
        annotations:
          summary: "vLLM on {{ $labels.instance }} does not run the settings that were asked for or tested"
          description: "`safeserve status` shows what differs. `safeserve tune` pins settings that hold."

      # These two look at a range, because in a crash loop the metrics are gone between one safeserve and the next.
      - alert: SafeserveDown
        # The downtime grows only after a failure while serving, so a slow first start does not count here.
        expr: max_over_time(safeserve_up[5m]) == 0 and max_over_time(safeserve_downtime_seconds_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "vLLM on {{ $labels.instance }} has been down for over 5 minutes"
          description: "It failed or hung while serving, and is not back. `safeserve status` shows the attempts."

      - alert: SafeserveNotStarted
        # A file of metrics stays behind when a server is stopped on purpose.
        expr: >-
          max_over_time(safeserve_up[10m]) == 0 and max_over_time(safeserve_downtime_seconds_total[10m]) == 0
          unless safeserve_stopped == 1
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "vLLM on {{ $labels.instance }} has not come up in 30 minutes"
          description: "It is in a crash loop, or still downloading. `safeserve status` shows the attempts."

      - alert: SafeserveGone
        # A target that had safeserve's metrics no longer answers, or a file of them is no longer rewritten.
        expr: >-
          (up == 0 and on (job, instance) count_over_time(safeserve_up[1d]))
          or (time() - node_textfile_mtime_seconds{file=~".*safeserve.*"} > 60)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "safeserve on {{ $labels.instance }} has exited or was killed"
          description: "`safeserve status` shows how its last run ended."
