"""The cases, by name. The first line of each one's docstring is its description for users."""

from collections.abc import Callable

from ..rig import Rig
from ..table import Result
from . import (
    amplification,
    archive,
    backups,
    builds,
    callers,
    commit,
    failover,
    footprint,
    gateway,
    growth,
    history,
    kv,
    leases,
    loss,
    peers,
    pgbench,
    sqlite,
    standbys,
    stores,
    stress,
    variants,
    zones,
)

Case = Callable[[Rig], Result]

LOG_CASES: dict[str, Case] = {
    "latency": commit.latency,
    "throughput": commit.throughput,
    "threads": callers.threads,
    "threads-c": callers.threads_in_c,
    "latency-c": callers.latency_in_c,
    "tasks": callers.tasks,
    "logs": commit.logs,
    "large": commit.large,
    "takeover": history.takeover,
    "quiet": stress.quiet,
    "overload": stress.overload,
    "kill": stress.kill,
    "loss": loss.loss,
    "idle": growth.idle,
    "store-threads": growth.store_threads,
    "chain-memory": growth.chain_memory,
    "scan": history.scan,
    "compression": archive.compression,
    "cold-read": archive.cold_read,
    "peers": peers.peers,
    "pgbench": pgbench.pgbench,
    "pg-backup": backups.backup,
    "pg-recovery": backups.recovery,
    "pg-promote": standbys.promotion,
    "pg-standby-lag": standbys.lag,
    "sweep": commit.sweep,
    "quorum": variants.quorum,
    "memory-only": variants.memory_only,
    "encryption": variants.encryption,
    "zones": zones.zones,
    "cross-zone": zones.cross_zone,
    "drivers": variants.drivers,
    "scaling": growth.scaling,
    "stores": stores.stores,
}
KV_DISK: dict[str, Case] = {
    "kv-write-amp": footprint.steady,
    "kv-growth": footprint.growth,
    "kv-import": footprint.imports,
    "kv-space": footprint.space,
    "kv-commits": kv.commits,
    "kv-cached": kv.cached,
    "kv-uncached": kv.uncached,
    "kv-checkpoints": kv.checkpoints,
    "kv-large-commit": kv.large_commit,
}
KV_TARGETS: dict[str, Case] = KV_DISK | {"kv-ycsb": kv.ycsb, "kv-policies": amplification.policies}
KV_SWEEPS: dict[str, Case] = {
    "kv-records": amplification.records,
    "kv-threshold": amplification.threshold,
    "kv-segments": amplification.segments,
    "kv-threads": amplification.threads,
    "kv-release": amplification.release,
}
LEASES: dict[str, Case] = {
    "failover-kill": failover.killed,
    "failover-close": failover.closed,
    "endurance": failover.endurance,
    "lease-traffic": leases.traffic,
    "replica-lag": kv.replica_lag,
}
SQLITE: dict[str, Case] = {
    "sqlite-commits": sqlite.commits,
    "sqlite-reads": sqlite.reads,
    "sqlite-lag": sqlite.lag,
    "sqlite-loss": sqlite.loss,
    "sqlite-restore": sqlite.restore,
}
GATEWAY: dict[str, Case] = {
    "gateway-appends": gateway.appends,
    "gateway-idle": gateway.idle,
    "gateway-failover": gateway.failover,
}
COMPARISONS: dict[str, Case] = {
    "compare-latency": builds.latency,
    "compare-throughput": builds.throughput,
    "compare-scan": builds.scan,
}
CASES = LOG_CASES | LEASES | SQLITE | GATEWAY | COMPARISONS | KV_TARGETS | KV_SWEEPS
GROUPS = {
    "all": LOG_CASES,
    "leases": LEASES,
    "sqlite": SQLITE,
    "gateway": GATEWAY,
    "compare": COMPARISONS,
    "kv": KV_TARGETS | KV_SWEEPS,
    "kv-disk": KV_DISK,
    "kv-targets": KV_TARGETS,
    "kv-sweeps": KV_SWEEPS,
}
