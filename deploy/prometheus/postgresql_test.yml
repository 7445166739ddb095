# Each alert, with a case that must fire it and one that must not.
rule_files: [postgresql.yml]
tests:
  - name: "BtrlogBridgeNotStreaming: a bridge that has gone counts, and a failover does not"
    interval: 1m
    input_series:
      - {series: 'btrlog_pg_streaming{log="a",instance="one"}', values: 1x5 stale}
      - {series: 'btrlog_pg_streaming{log="b",instance="one"}', values: 1x5 stale}
      - {series: 'btrlog_pg_streaming{log="b",instance="two"}', values: 0x5 1x20}
    alert_rule_test:
      - {alertname: BtrlogBridgeNotStreaming, eval_time: 4m, exp_alerts: []}
      - alertname: BtrlogBridgeNotStreaming
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, log: a}
            exp_annotations:
              summary: No bridge streams to the log a, so its server's commits hang.
              next_step: Read the bridge's messages on the primary's machine. If the primary is lost, run `btrlog pg promote`.

  - name: "BtrlogBridgeStalled: a short wait is ignored"
    interval: 1m
    input_series:
      - {series: 'btrlog_pg_stall_seconds{log="a"}', values: 0 0 0 30+60x10}
      - {series: 'btrlog_pg_stall_seconds{log="b"}', values: 0 6 0x10}
    alert_rule_test:
      - {alertname: BtrlogBridgeStalled, eval_time: 2m, exp_alerts: []}
      - alertname: BtrlogBridgeStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, log: a}
            exp_annotations:
              summary: The log a does not commit, so its server's commits hang.
              next_step: Run `btrlog status`, and look at the store.

  - name: "BtrlogCommitsDoNotWait: a bridge that stands by is ignored"
    interval: 1m
    input_series:
      - {series: 'btrlog_pg_commits_wait{log="a"}', values: 1 1 1 0x10}
      - {series: 'btrlog_pg_streaming{log="a"}', values: 1x15}
      - {series: 'btrlog_pg_commits_wait{log="b"}', values: 0x15}
      - {series: 'btrlog_pg_streaming{log="b"}', values: 0x15}
    alert_rule_test:
      - {alertname: BtrlogCommitsDoNotWait, eval_time: 2m, exp_alerts: []}
      - alertname: BtrlogCommitsDoNotWait
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, log: a}
            exp_annotations:
              summary: Commits return before the log a has them.
              next_step: Run `btrlog pg check`, which names the setting. For a bridge with --asynchronous, remove this rule.

  - name: "BtrlogBridgeLagging: a burst is ignored"
    interval: 1m
    input_series:
      - {series: 'btrlog_pg_lag_bytes{log="a"}', values: 300000000x20}
      - {series: 'btrlog_pg_streaming{log="a"}', values: 1x20}
      - {series: 'btrlog_pg_lag_bytes{log="b"}', values: 300000000x5 0x15}
      - {series: 'btrlog_pg_streaming{log="b"}', values: 1x20}
    alert_rule_test:
      - {alertname: BtrlogBridgeLagging, eval_time: 8m, exp_alerts: []}
      - alertname: BtrlogBridgeLagging
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, log: a}
            exp_annotations:
              summary: The log a takes WAL more slowly than its server writes it.
              next_step: Run `btrlog pg check` for the slot's room, and `btrlog doctor` for the nodes and the store.

  - name: "BtrlogBackupOld: a fresh backup ends it"
    interval: 5m
    input_series:
      - {series: 'btrlog_pg_backup_time_seconds{log="a"}', values: 0x620}
      - {series: 'btrlog_pg_streaming{log="a"}', values: 1x620}
      - {series: 'btrlog_pg_backup_time_seconds{log="b"}', values: 0x500 150000x120}
      - {series: 'btrlog_pg_streaming{log="b"}', values: 1x620}
    alert_rule_test:
      - {alertname: BtrlogBackupOld, eval_time: 47h, exp_alerts: []}
      - alertname: BtrlogBackupOld
        eval_time: 50h
        exp_alerts:
          - exp_labels: {severity: warning, log: a}
            exp_annotations:
              summary: The log a has no backup from the last two days.
              next_step: Run `btrlog pg backup`, and look at its schedule.
