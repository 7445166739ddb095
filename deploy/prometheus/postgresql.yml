# Alerts for PostgreSQL's bridges. Scrape those in a job without "btrlog" in its name, which is for nodes.
# After a change: promtool test rules deploy/prometheus/postgresql_test.yml
groups:
  - name: btrlog-postgresql
    rules:
      # A bridge may move between machines, so this goes by the log. One that has gone is remembered for a day.
      - alert: BtrlogBridgeNotStreaming
        expr: count by (log) (last_over_time(btrlog_pg_streaming[1d])) unless on (log) btrlog_pg_streaming == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No bridge streams to the log {{ $labels.log }}, so its server's commits hang."
          next_step: Read the bridge's messages on the primary's machine. If the primary is lost, run `btrlog pg promote`.

      - alert: BtrlogBridgeStalled
        expr: btrlog_pg_stall_seconds > 5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The log {{ $labels.log }} does not commit, so its server's commits hang."
          next_step: Run `btrlog status`, and look at the store.

      - alert: BtrlogCommitsDoNotWait
        expr: btrlog_pg_commits_wait == 0 and btrlog_pg_streaming == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Commits return before the log {{ $labels.log }} has them."
          next_step: Run `btrlog pg check`, which names the setting. For a bridge with --asynchronous, remove this rule.

      - alert: BtrlogBridgeLagging
        expr: btrlog_pg_lag_bytes > 256 * 1024 * 1024 and btrlog_pg_streaming == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The log {{ $labels.log }} takes WAL more slowly than its server writes it."
          next_step: Run `btrlog pg check` for the slot's room, and `btrlog doctor` for the nodes and the store.

      - alert: BtrlogBackupOld
        expr: time() - btrlog_pg_backup_time_seconds > 2 * 86400 and btrlog_pg_streaming == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The log {{ $labels.log }} has no backup from the last two days."
          next_step: Run `btrlog pg backup`, and look at its schedule.
