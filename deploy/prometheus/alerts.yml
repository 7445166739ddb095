# Alerts for btrlog nodes. They take one scrape job for each cluster, with "btrlog" in its name.
# After a change: promtool test rules deploy/prometheus/alerts_test.yml
groups:
  - name: btrlog-availability
    rules:
      - alert: BtrlogNodeDown
        expr: up{job=~".*btrlog.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          next_step: Restart it, and read its log. If it is gone for good, run `btrlog forget` and add another.

      - alert: BtrlogNoNodesScraped
        expr: absent(up{job=~".*btrlog.*"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Prometheus knows of no btrlog node, so the other alerts cannot be relied on.
          next_step: Scrape each node's --metrics address, in a job with "btrlog" in its name.

      - alert: BtrlogNodeNotReady
        expr: btrlog_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs, but does not serve."
          next_step: Its /readyz says what it is waiting for.

      - alert: BtrlogThreadStuck
        expr: btrlog_thread_up == 0 or btrlog_journal_write_age_seconds > 5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Thread {{ $labels.thread }} of {{ $labels.instance }} commits nothing."
          next_step: Look for disk errors in the kernel's log, and for a lack of CPU. Then restart the node.

      - alert: BtrlogQuorumAtRisk
        expr: sum by (job) (btrlog_degraded_logs) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "In {{ $labels.job }}, some open logs can afford no further failure."
          next_step: Run `btrlog status`. Bring the missing node back or add one, and stop no other.

      # 2 is the default write quorum.
      - alert: BtrlogQuorumLost
        expr: (sum by (job) (btrlog_ready) or 0 * count by (job) (up{job=~".*btrlog.*"})) < 2
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "In {{ $labels.job }}, fewer than two nodes serve."
          next_step: Run `btrlog status`, and restart the nodes that are down with their directories intact.

  - name: btrlog-storage
    rules:
      - alert: BtrlogStoreDown
        expr: btrlog_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use the store. Open logs commit only until its journal fills."
          next_step: The node's log has the store's error. Check the bucket, the network and the credentials.

      # Credentials that may read and not write leave btrlog_store_up at 1 for much of the time.
      - alert: BtrlogStoreDeniesRequests
        expr: sum by (job, instance) (rate(btrlog_store_requests_total{outcome="denied"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The store denies requests from {{ $labels.instance }}."
          next_step: Let its credentials read, write, list and delete below the store's prefix.

      - alert: BtrlogArchivingBehind
        expr: max by (job, instance) (btrlog_unarchived_age_seconds) > on (job, instance) (btrlog_flush_age_seconds + 120)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds records that should have been archived by now."
          next_step: Look for failed uploads in its log, and at the store's latency.

      # A healthy node makes room at three quarters of the limit.
      - alert: BtrlogJournalFilling
        expr: |
          btrlog_unarchived_bytes / btrlog_unarchived_limit_bytes > 0.85
          or (btrlog_unarchived_bytes / btrlog_unarchived_limit_bytes > 0.5 and on (job, instance) btrlog_store_up == 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Thread {{ $labels.thread }} of {{ $labels.instance }} is running out of room for unarchived records."
          next_step: Restore the store if it is down. If it is only slow, restart the node with a larger --journal-size.

      - alert: BtrlogAppendsRefused
        expr: sum by (job, instance) (rate(btrlog_busy_replies_total[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps telling writers to wait."
          next_step: If `btrlog status` names a throttled log, check the store. If not, the disk is too slow for the load.

      - alert: BtrlogSlowSyncs
        expr: histogram_quantile(0.99, sum by (job, instance, le) (rate(btrlog_journal_write_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the journal writes of {{ $labels.instance }} take more than 50 ms."
          next_step: Give the journal a disk of its own, or replace the disk.

      - alert: BtrlogTooManyLogs
        expr: btrlog_known_logs_fill_ratio > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Thread {{ $labels.thread }} of {{ $labels.instance }} will soon join no more logs."
          next_step: Add nodes, or restart this one with a larger --journal-size.

  - name: btrlog-access
    rules:
      - alert: BtrlogHandshakesRefused
        expr: sum by (job, instance) (rate(btrlog_handshakes_total{outcome="refused"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing handshakes."
          next_step: Find the client or node with a revoked or foreign key, and give it a valid one.

      - alert: BtrlogHandshakesShed
        expr: sum by (job, instance) (rate(btrlog_handshakes_total{outcome="shed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets more handshakes than it will answer."
          next_step: Look for a client that reconnects in a loop, and keep strangers from the node's ports.

      - alert: BtrlogRequestsDenied
        expr: sum by (job, instance) (rate(btrlog_denied_requests_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps getting requests that their key does not allow."
          next_step: Compare the clients' logs with the prefixes and rights of their keys.

      - alert: BtrlogTenantAtLimit
        expr: sum by (job, tenant, limit) (rate(btrlog_tenant_refusals_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Tenant {{ $labels.tenant }} is at its limit on {{ $labels.limit }}."
          next_step: Raise the tenant's limit, or lower its load.

  - name: btrlog-process
    rules:
      - alert: BtrlogNodeRestarting
        expr: changes(btrlog_process_start_time_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted three times or more in half an hour."
          next_step: Read the last line of its previous log, and check whether it was killed for its memory.

      - alert: BtrlogThreadSaturated
        expr: rate(btrlog_thread_busy_seconds_total[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Thread {{ $labels.thread }} of {{ $labels.instance }} is busy for over 90% of its time."
          next_step: If the other threads are idle, split the busiest log into shards. If not, add nodes.

      - alert: BtrlogFilesRunningOut
        expr: btrlog_process_open_fds / btrlog_process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near its limit on open files."
          next_step: Raise the limit to 4096 or more.

      - alert: BtrlogLogLinesDropped
        expr: increase(btrlog_dropped_log_lines_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has dropped lines of its log."
          next_step: Check whatever reads its stderr, or raise --log-level.
