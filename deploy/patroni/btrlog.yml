# Put this beside your own file in a directory, and start Patroni with that directory: it merges the two.
# Patroni's environment needs BTRLOG_STORE, the store's credentials, and what btrlog-patroni names.
# For a cluster that is running, enter the part under `dcs` with `patronictl edit-config`.
bootstrap:
  dcs:
    # The log is the one synchronous copy, so Patroni must not choose another.
    synchronous_mode: false
    # Whatever a replica lacks, it gets from the log before it is promoted.
    maximum_lag_on_failover: 1099511627776
    ignore_slots:
      - {name: btrlog, type: physical}
    postgresql:
      use_pg_rewind: true
      parameters:
        synchronous_standby_names: btrlog
        max_slot_wal_keep_size: 20GB

postgresql:
  pre_promote: btrlog-patroni promote
  callbacks:
    on_start: btrlog-patroni bridge
    on_restart: btrlog-patroni bridge
    on_role_change: btrlog-patroni bridge
    on_stop: btrlog-patroni bridge
  # The second is for as long as the log has no backup.
  create_replica_methods: [btrlog, basebackup]
  btrlog:
    command: btrlog-patroni replica
    no_leader: true
  # For WAL that the leader has removed, and for pg_rewind.
  recovery_conf:
    restore_command: btrlog-patroni fetch %f %p
