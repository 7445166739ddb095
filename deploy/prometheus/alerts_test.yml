# Each alert, with a case that must fire it and one that must not. Samples are a minute apart.
rule_files: [alerts.yml]
tests:
  - name: "BtrlogNodeDown: a short restart and other jobs are ignored"
    interval: 1m
    input_series:
      - {series: 'up{job="btrlog",instance="a"}', values: 0x30}
      - {series: 'up{job="btrlog",instance="b"}', values: 1 1 1 0 0 1x25}
      - {series: 'up{job="other",instance="c"}', values: 0x30}
    alert_rule_test:
      - {alertname: BtrlogNodeDown, eval_time: 1m, exp_alerts: []}
      - alertname: BtrlogNodeDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a}
            exp_annotations:
              summary: a does not answer scrapes.
              next_step: Restart it, and read its log. If it is gone for good, run `btrlog forget` and add another.

  - name: "BtrlogNoNodesScraped: only once the last target has gone"
    interval: 1m
    input_series:
      - {series: 'up{job="btrlog",instance="a"}', values: 1x5 stale}
      - {series: 'up{job="other",instance="c"}', values: 1x30}
    alert_rule_test:
      - {alertname: BtrlogNoNodesScraped, eval_time: 12m, exp_alerts: []}
      - alertname: BtrlogNoNodesScraped
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Prometheus knows of no btrlog node, so the other alerts cannot be relied on.
              next_step: Scrape each node's --metrics address, in a job with "btrlog" in its name.

  - name: "BtrlogNodeNotReady: a start may take a while"
    interval: 1m
    input_series:
      - {series: 'btrlog_ready{job="btrlog",instance="a"}', values: 0x30}
      - {series: 'btrlog_ready{job="btrlog",instance="b"}', values: 0x8 1x21}
    alert_rule_test:
      - {alertname: BtrlogNodeNotReady, eval_time: 8m, exp_alerts: []}
      - alertname: BtrlogNodeNotReady
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a}
            exp_annotations:
              summary: a runs, but does not serve.
              next_step: Its /readyz says what it is waiting for.

  - name: "BtrlogThreadStuck: silent, or waiting for its disk"
    interval: 1m
    input_series:
      - {series: 'btrlog_thread_up{job="btrlog",instance="a",thread="0"}', values: 0x9}
      - {series: 'btrlog_thread_up{job="btrlog",instance="a",thread="1"}', values: 1x9}
      - {series: 'btrlog_journal_write_age_seconds{job="btrlog",instance="a",thread="1"}', values: 0+60x9}
      - {series: 'btrlog_journal_write_age_seconds{job="btrlog",instance="b",thread="0"}', values: 0.01x9}
    alert_rule_test:
      - {alertname: BtrlogThreadStuck, eval_time: 0m, exp_alerts: []}
      - alertname: BtrlogThreadStuck
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: btrlog, instance: a, thread: "0"}
            exp_annotations:
              summary: Thread 0 of a commits nothing.
              next_step: Look for disk errors in the kernel's log, and for a lack of CPU. Then restart the node.
          - exp_labels: {severity: critical, job: btrlog, instance: a, thread: "1"}
            exp_annotations:
              summary: Thread 1 of a commits nothing.
              next_step: Look for disk errors in the kernel's log, and for a lack of CPU. Then restart the node.

  - name: "BtrlogQuorumAtRisk: once for a cluster, and not while writers move"
    interval: 1m
    input_series:
      - {series: 'btrlog_degraded_logs{job="btrlog",instance="a",thread="0"}', values: 0 3 0 0 2x9}
      - {series: 'btrlog_degraded_logs{job="btrlog",instance="b",thread="0"}', values: 0 3 0 0 2x9}
    alert_rule_test:
      - {alertname: BtrlogQuorumAtRisk, eval_time: 3m, exp_alerts: []}
      - alertname: BtrlogQuorumAtRisk
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: btrlog}
            exp_annotations:
              summary: In btrlog, some open logs can afford no further failure.
              next_step: Run `btrlog status`. Bring the missing node back or add one, and stop no other.

  - name: "BtrlogQuorumLost: with one node left, and with none"
    interval: 1m
    input_series:
      - {series: 'up{job="btrlog",instance="a"}', values: 1x9 0x9}
      - {series: 'btrlog_ready{job="btrlog",instance="a"}', values: 1x9 stale}
      - {series: 'btrlog_ready{job="btrlog",instance="b"}', values: 1x4 stale}
    alert_rule_test:
      - {alertname: BtrlogQuorumLost, eval_time: 4m, exp_alerts: []}
      - alertname: BtrlogQuorumLost
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: btrlog}
            exp_annotations:
              summary: In btrlog, fewer than two nodes serve.
              next_step: Run `btrlog status`, and restart the nodes that are down with their directories intact.
      - alertname: BtrlogQuorumLost
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: btrlog}
            exp_annotations:
              summary: In btrlog, fewer than two nodes serve.
              next_step: Run `btrlog status`, and restart the nodes that are down with their directories intact.

  - name: "BtrlogStoreDown: a blip is ignored"
    interval: 1m
    input_series:
      - {series: 'btrlog_store_up{job="btrlog",instance="a"}', values: 0x9}
      - {series: 'btrlog_store_up{job="btrlog",instance="b"}', values: 1 1 0 0 1x5}
    alert_rule_test:
      - {alertname: BtrlogStoreDown, eval_time: 1m, exp_alerts: []}
      - alertname: BtrlogStoreDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: btrlog, instance: a}
            exp_annotations:
              summary: a cannot use the store. Open logs commit only until its journal fills.
              next_step: The node's log has the store's error. Check the bucket, the network and the credentials.

  - name: "BtrlogStoreDeniesRequests: other failures do not count"
    interval: 1m
    input_series:
      - {series: 'btrlog_store_requests_total{job="btrlog",instance="a",outcome="denied"}', values: 0+5x30}
      - {series: 'btrlog_store_requests_total{job="btrlog",instance="b",outcome="denied"}', values: 0 0 9x28}
      - {series: 'btrlog_store_requests_total{job="btrlog",instance="b",outcome="failed"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: BtrlogStoreDeniesRequests, eval_time: 6m, exp_alerts: []}
      - alertname: BtrlogStoreDeniesRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a}
            exp_annotations:
              summary: The store denies requests from a.
              next_step: Let its credentials read, write, list and delete below the store's prefix.

  - name: "BtrlogArchivingBehind: against each node's own flush age"
    interval: 1m
    input_series:
      - {series: 'btrlog_unarchived_age_seconds{job="btrlog",instance="a",thread="0"}', values: 0+60x30}
      - {series: 'btrlog_unarchived_age_seconds{job="btrlog",instance="b",thread="0"}', values: 0+60x30}
      - {series: 'btrlog_flush_age_seconds{job="btrlog",instance="a"}', values: 600x30}
      - {series: 'btrlog_flush_age_seconds{job="btrlog",instance="b"}', values: 3600x30}
    alert_rule_test:
      - {alertname: BtrlogArchivingBehind, eval_time: 15m, exp_alerts: []}
      - alertname: BtrlogArchivingBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a}
            exp_annotations:
              summary: a holds records that should have been archived by now.
              next_step: Look for failed uploads in its log, and at the store's latency.

  - name: "BtrlogJournalFilling: sooner while the store is down"
    interval: 1m
    input_series:
      - {series: 'btrlog_unarchived_bytes{job="btrlog",instance="a",thread="0"}', values: 75x5 90x5}
      - {series: 'btrlog_unarchived_bytes{job="btrlog",instance="b",thread="0"}', values: 60x11}
      - {series: 'btrlog_unarchived_limit_bytes{job="btrlog",instance="a",thread="0"}', values: 100x11}
      - {series: 'btrlog_unarchived_limit_bytes{job="btrlog",instance="b",thread="0"}', values: 100x11}
      - {series: 'btrlog_store_up{job="btrlog",instance="a"}', values: 1x11}
      - {series: 'btrlog_store_up{job="btrlog",instance="b"}', values: 1x5 0x5}
    alert_rule_test:
      - {alertname: BtrlogJournalFilling, eval_time: 5m, exp_alerts: []}
      - alertname: BtrlogJournalFilling
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: btrlog, instance: a, thread: "0"}
            exp_annotations:
              summary: Thread 0 of a is running out of room for unarchived records.
              next_step: Restore the store if it is down. If it is only slow, restart the node with a larger --journal-size.
          - exp_labels: {severity: critical, job: btrlog, instance: b, thread: "0"}
            exp_annotations:
              summary: Thread 0 of b is running out of room for unarchived records.
              next_step: Restore the store if it is down. If it is only slow, restart the node with a larger --journal-size.

  - name: "BtrlogAppendsRefused: a burst is ignored"
    interval: 1m
    input_series:
      - {series: 'btrlog_busy_replies_total{job="btrlog",instance="a",thread="0"}', values: 0+5x30}
      - {series: 'btrlog_busy_replies_total{job="btrlog",instance="b",thread="0"}', values: 0 0 9x28}
    alert_rule_test:
      - {alertname: BtrlogAppendsRefused, eval_time: 6m, exp_alerts: []}
      - alertname: BtrlogAppendsRefused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a}
            exp_annotations:
              summary: a keeps telling writers to wait.
              next_step: If `btrlog status` names a throttled log, check the store. If not, the disk is too slow for the load.

  - name: "BtrlogSlowSyncs: 5% of slow writes count, and 0.5% do not"
    interval: 1m
    input_series:
      - {series: 'btrlog_journal_write_seconds_bucket{job="btrlog",instance="a",le="0.05"}', values: 0+950x30}
      - {series: 'btrlog_journal_write_seconds_bucket{job="btrlog",instance="a",le="0.1"}', values: 0+1000x30}
      - {series: 'btrlog_journal_write_seconds_bucket{job="btrlog",instance="a",le="+Inf"}', values: 0+1000x30}
      - {series: 'btrlog_journal_write_seconds_bucket{job="btrlog",instance="b",le="0.05"}', values: 0+995x30}
      - {series: 'btrlog_journal_write_seconds_bucket{job="btrlog",instance="b",le="0.1"}', values: 0+1000x30}
      - {series: 'btrlog_journal_write_seconds_bucket{job="btrlog",instance="b",le="+Inf"}', values: 0+1000x30}
    alert_rule_test:
      - {alertname: BtrlogSlowSyncs, eval_time: 6m, exp_alerts: []}
      - alertname: BtrlogSlowSyncs
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a}
            exp_annotations:
              summary: Over 1% of the journal writes of a take more than 50 ms.
              next_step: Give the journal a disk of its own, or replace the disk.

  - name: "BtrlogTooManyLogs: above 80%"
    interval: 1m
    input_series:
      - {series: 'btrlog_known_logs_fill_ratio{job="btrlog",instance="a",thread="0"}', values: 0.9x30}
      - {series: 'btrlog_known_logs_fill_ratio{job="btrlog",instance="b",thread="0"}', values: 0.7x30}
    alert_rule_test:
      - {alertname: BtrlogTooManyLogs, eval_time: 6m, exp_alerts: []}
      - alertname: BtrlogTooManyLogs
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a, thread: "0"}
            exp_annotations:
              summary: Thread 0 of a will soon join no more logs.
              next_step: Add nodes, or restart this one with a larger --journal-size.

  - name: "BtrlogHandshakesRefused: one wrong key is ignored"
    interval: 1m
    input_series:
      - {series: 'btrlog_handshakes_total{job="btrlog",instance="a",outcome="refused"}', values: 0+5x30}
      - {series: 'btrlog_handshakes_total{job="btrlog",instance="b",outcome="refused"}', values: 0 0 9x28}
      - {series: 'btrlog_handshakes_total{job="btrlog",instance="b",outcome="accepted"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: BtrlogHandshakesRefused, eval_time: 6m, exp_alerts: []}
      - alertname: BtrlogHandshakesRefused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a}
            exp_annotations:
              summary: a keeps refusing handshakes.
              next_step: Find the client or node with a revoked or foreign key, and give it a valid one.

  - name: "BtrlogHandshakesShed: a burst is ignored"
    interval: 1m
    input_series:
      - {series: 'btrlog_handshakes_total{job="btrlog",instance="a",outcome="shed"}', values: 0+5x30}
      - {series: 'btrlog_handshakes_total{job="btrlog",instance="b",outcome="shed"}', values: 0 0 9x28}
      - {series: 'btrlog_handshakes_total{job="btrlog",instance="b",outcome="refused"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: BtrlogHandshakesShed, eval_time: 6m, exp_alerts: []}
      - alertname: BtrlogHandshakesShed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a}
            exp_annotations:
              summary: a gets more handshakes than it will answer.
              next_step: Look for a client that reconnects in a loop, and keep strangers from the node's ports.

  - name: "BtrlogRequestsDenied: one mistake is ignored"
    interval: 1m
    input_series:
      - {series: 'btrlog_denied_requests_total{job="btrlog",instance="a"}', values: 0+5x30}
      - {series: 'btrlog_denied_requests_total{job="btrlog",instance="b"}', values: 0 0 9x28}
    alert_rule_test:
      - {alertname: BtrlogRequestsDenied, eval_time: 6m, exp_alerts: []}
      - alertname: BtrlogRequestsDenied
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a}
            exp_annotations:
              summary: a keeps getting requests that their key does not allow.
              next_step: Compare the clients' logs with the prefixes and rights of their keys.

  - name: "BtrlogTenantAtLimit: once for all nodes"
    interval: 1m
    input_series:
      - {series: 'btrlog_tenant_refusals_total{job="btrlog",instance="a",tenant="shop/",limit="rate"}', values: 0+5x30}
      - {series: 'btrlog_tenant_refusals_total{job="btrlog",instance="b",tenant="shop/",limit="rate"}', values: 0+5x30}
      - {series: 'btrlog_tenant_refusals_total{job="btrlog",instance="a",tenant="shop/",limit="logs"}', values: 7x30}
    alert_rule_test:
      - {alertname: BtrlogTenantAtLimit, eval_time: 6m, exp_alerts: []}
      - alertname: BtrlogTenantAtLimit
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, tenant: shop/, limit: rate}
            exp_annotations:
              summary: Tenant shop/ is at its limit on rate.
              next_step: Raise the tenant's limit, or lower its load.

  - name: "BtrlogNodeRestarting: an upgrade is ignored"
    interval: 1m
    input_series:
      - {series: 'btrlog_process_start_time_seconds{job="btrlog",instance="a"}', values: 1 2 3 4 4}
      - {series: 'btrlog_process_start_time_seconds{job="btrlog",instance="b"}', values: 1 2 2 2 2}
    alert_rule_test:
      - {alertname: BtrlogNodeRestarting, eval_time: 2m, exp_alerts: []}
      - alertname: BtrlogNodeRestarting
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a}
            exp_annotations:
              summary: a has restarted three times or more in half an hour.
              next_step: Read the last line of its previous log, and check whether it was killed for its memory.

  - name: "BtrlogThreadSaturated: above 90%"
    interval: 1m
    input_series:
      - {series: 'btrlog_thread_busy_seconds_total{job="btrlog",instance="a",thread="0"}', values: 0+58x30}
      - {series: 'btrlog_thread_busy_seconds_total{job="btrlog",instance="b",thread="0"}', values: 0+45x30}
    alert_rule_test:
      - {alertname: BtrlogThreadSaturated, eval_time: 10m, exp_alerts: []}
      - alertname: BtrlogThreadSaturated
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a, thread: "0"}
            exp_annotations:
              summary: Thread 0 of a is busy for over 90% of its time.
              next_step: If the other threads are idle, split the busiest log into shards. If not, add nodes.

  - name: "BtrlogFilesRunningOut: against its own limit"
    interval: 1m
    input_series:
      - {series: 'btrlog_process_open_fds{job="btrlog",instance="a"}', values: 900x9}
      - {series: 'btrlog_process_open_fds{job="btrlog",instance="b"}', values: 900x9}
      - {series: 'btrlog_process_max_fds{job="btrlog",instance="a"}', values: 1024x9}
      - {series: 'btrlog_process_max_fds{job="btrlog",instance="b"}', values: 4096x9}
    alert_rule_test:
      - {alertname: BtrlogFilesRunningOut, eval_time: 3m, exp_alerts: []}
      - alertname: BtrlogFilesRunningOut
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a}
            exp_annotations:
              summary: a is near its limit on open files.
              next_step: Raise the limit to 4096 or more.

  - name: "BtrlogLogLinesDropped: old losses are ignored"
    interval: 1m
    input_series:
      - {series: 'btrlog_dropped_log_lines_total{job="btrlog",instance="a"}', values: 0 0 0 4 4}
      - {series: 'btrlog_dropped_log_lines_total{job="btrlog",instance="b"}', values: 9x4}
    alert_rule_test:
      - {alertname: BtrlogLogLinesDropped, eval_time: 2m, exp_alerts: []}
      - alertname: BtrlogLogLinesDropped
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, job: btrlog, instance: a}
            exp_annotations:
              summary: a has dropped lines of its log.
              next_step: Check whatever reads its stderr, or raise --log-level.
