"""The key-value engine's speed: beside RocksDB and redb, and on each kind of redo log."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from ..cluster import DATAGRAM_SIZE, cluster
from ..process import Argument, BenchError, run
from ..rig import ROOT, Rig, Runs, Sample, cargo_build
from ..servers import simulated
from ..table import MIB, Result, Row

RECORD_SIZE = 128
RECORDS = 1_000_000
CACHED_MIB = 512
UNCACHED_MIB = 8
YCSB_RECORDS = 200_000
YCSB_RUNS_MAX = 3
PEERS = {"rocksdb": "RocksDB", "redb": "redb"}
WORKLOADS = {"update": "commits/s", "read": "point reads/s", "scan": "scans of 100 rows/s"}

# By workload, threads and engine.
PeerRuns = Mapping[tuple[str, int, str], Runs]


def _peers(rig: Rig, records: int, cache_mib: int, *arguments: Argument) -> PeerRuns:
    problem = "bench/peers does not build: it needs RocksDB, on Debian from the package librocksdb-dev"
    program = rig.peers or cargo_build(["--manifest-path", ROOT / "bench/peers/Cargo.toml"], problem) / "btrlog-peers"
    sizes: list[Argument] = ["--records", records, "--record-size", RECORD_SIZE, "--cache-mib", cache_mib]
    command = [program, "--dir", rig.work, "--runs", rig.runs, "--seconds", rig.seconds, *sizes, *arguments]
    runs: dict[tuple[str, int, str], Runs] = {}
    for sample in map(json.loads, run(command).splitlines()):
        runs.setdefault((sample["workload"], sample["threads"], sample["engine"]), Runs([])).samples.append(sample)
        rig.history.setdefault(sample["engine"], []).append(sample)
    return runs


def against_peers(runs: PeerRuns) -> Iterator[tuple[tuple[str, int, str], Row]]:
    for (workload, threads, engine), theirs in runs.items():
        if engine in PEERS:
            measure = f"{WORKLOADS[workload]}, {threads} thread{'s' * (threads > 1)}"
            ours = runs[workload, threads, "btrlog"]["ops_per_s"]
            yield (workload, threads, engine), Row(measure, ours, PEERS[engine], theirs["ops_per_s"])


def _note(rig: Rig, records: int, cache_mib: int) -> str:
    return (
        f"{records:,} records of {RECORD_SIZE} bytes, loaded in a random order and chosen uniformly, and a cache of "
        f"{cache_mib} MiB for each engine. Each operation is a transaction of its own. RocksDB has bloom filters, "
        "blocks of 8 KiB, no compression, and its index and filters in its cache. Before each run its memtable is "
        f"flushed and no compaction is due. At the end: {rig.history['rocksdb'][-1]['state']}."
    )


def commits(rig: Rig) -> Result:
    """Durable single-row commits to a local log, against RocksDB and redb."""
    runs = _peers(rig, RECORDS, CACHED_MIB, "--workload", "update", "--threads", "1,8")
    least = {"rocksdb": 1, "redb": 3}
    rows = [row.at_least(least[engine]) if threads == 8 else row for (_, threads, engine), row in against_peers(runs)]
    return Result(rows, _note(rig, RECORDS, CACHED_MIB))


def cached(rig: Rig) -> Result:
    """Point reads and scans from the cache, against RocksDB and redb."""
    runs = _peers(rig, RECORDS, CACHED_MIB, "--workload", "read,scan", "--threads", "1,8")
    least = {"rocksdb": 1, "redb": 0.7}
    rows = [row.at_least(least[engine]) for (_, _, engine), row in against_peers(runs)]
    return Result(rows, _note(rig, RECORDS, CACHED_MIB))


def uncached(rig: Rig) -> Result:
    """The same with data 100 times the cache and direct I/O, against RocksDB."""
    records = 100 * UNCACHED_MIB * MIB // RECORD_SIZE
    arguments = ["--workload", "read,scan", "--threads", "1,8", "--engines", "btrlog,rocksdb"]
    rows = [
        row.at_least(0.8) if workload == "read" else row.aim("ratio above 1", (row.ratio or 0) > 1)
        for (workload, _, _), row in against_peers(_peers(rig, records, UNCACHED_MIB, *arguments))
    ]
    return Result(rows, f"{_note(rig, records, UNCACHED_MIB)} redb has no direct I/O.")


def _ycsb(rig: Rig, variables: Mapping[str, str], *arguments: Argument) -> Sample:
    """Its lines, by workload."""
    lines = run([rig.binary, "--json", "bench", "ycsb", "--dir", rig.work, *arguments], variables).splitlines()
    return {sample["workload"]: sample for sample in map(json.loads, lines)}


def _of(runs: Runs, workload: str) -> Runs:
    return Runs([sample[workload] for sample in runs.samples])


def ycsb(rig: Rig) -> Result:
    """YCSB from 64 threads, on a local log, on three nodes, and on a bucket with S3's latency (simulated)."""
    rig = dataclasses.replace(rig, runs=min(rig.runs, YCSB_RUNS_MAX))
    workloads = "abcef"
    common: list[Argument] = ["--workload", ",".join(workloads), "--threads", 64, "--records", YCSB_RECORDS]
    common += ["--duration", f"{rig.seconds:f}"]
    with cluster(rig) as nodes, simulated(rig, "s3", 1) as bucket:
        logs: dict[str, tuple[Mapping[str, str], Sequence[Argument]]] = {
            "local": ({}, []),
            "quorum": (nodes.variables, ["--max-datagram", DATAGRAM_SIZE]),
            "bucket": (bucket, []),
        }
        local, quorum, on_bucket = rig.in_turn(
            {
                name: partial(_ycsb, rig, variables, "--redo", name, *common, *own)
                for name, (variables, own) in logs.items()
            }
        )
        nodes.check()
    rows = []
    for workload in workloads:
        measures = {"operations/s": "ops_per_s"}
        if workload == "a":
            measures |= {"commit p50, µs": "commit_p50_us", "commit p99, µs": "commit_p99_us"}
        for measure, field in measures.items():
            for name, runs in (("quorum", quorum), ("bucket (simulated S3)", on_bucket)):
                value, baseline = (_of(each, workload)[field] for each in (runs, local))
                row = Row(f"{workload.upper()}, {name}, {measure}", value, "local log", baseline)
                rows.append(row.at_least(0.5) if (workload, name, field) == ("a", "quorum", "ops_per_s") else row)
    note = (
        f"{YCSB_RECORDS:,} records of {RECORD_SIZE} bytes, all cached, with scrambled zipfian keys. The nodes share "
        "the cores and the disk with the engine. The bucket is a mock on loopback that delays each answer, with a p50 "
        f"and p99 of 55 and 127 ms, and has the default limits on PUTs. Runs for each median: {rig.runs}."
    )
    return Result(rows, note)


def checkpoints(rig: Rig) -> Result:
    """The tail of commits from 8 threads during checkpoints, against that between them."""
    # With the default size, a short run would see few checkpoints, and a small cache's are over in a few commits.
    sizes = {"all cached": (CACHED_MIB * MIB, 32), "data 100 times the cache": (RECORDS * RECORD_SIZE // 100, 1)}
    common: list[Argument] = ["--workload", "update", "--records", RECORDS, "--duration", f"{4 * rig.seconds:f}"]
    rig = dataclasses.replace(rig, runs=min(rig.runs, YCSB_RUNS_MAX))
    contenders = {
        name: partial(_ycsb, rig, {}, *common, "--cache-size", cache, "--checkpoint-size", log_mib * MIB)
        for name, (cache, log_mib) in sizes.items()
    }
    rows, counts = [], []
    for (name, (_, log_mib)), each in zip(sizes.items(), rig.in_turn(contenders), strict=True):
        runs = _of(each, "update")
        if not all(sample["commits_during"] and sample["commits_between"] for sample in runs.samples):
            raise BenchError("a run had no commits during a checkpoint, or none between two: raise --seconds")
        row = Row(f"{name}: p99.9 during, µs", runs["during_p999_us"], "between", runs["between_p999_us"])
        has_enough = min(runs["commits_during"], runs["commits_between"]) >= 1000
        rows.append(row.at_most(10) if has_enough else dataclasses.replace(row, target="too few commits to judge"))
        counts.append(
            f"{name}, {runs['commits_during']:,.0f} commits during {runs['checkpoints']:.0f} checkpoints "
            f"(one for each {log_mib} MiB of log) and {runs['commits_between']:,.0f} between"
        )
    note = (
        f"Uniform overwrites of {RECORDS:,} records. A commit that overlaps a checkpoint counts as during it. "
        f"Medians of {rig.runs} runs of {4 * rig.seconds:g} s: {'; '.join(counts)}."
    )
    return Result(rows, note)


def replica_lag(rig: Rig) -> Result:
    """From a commit's return until a replica in another process has read it, at half the primary's peak."""
    with cluster(rig) as nodes:
        lag = partial(nodes.bench, "lag", "--duration", rig.seconds, "--dir", nodes.directory, "--threads")
        loads = {f"{threads} threads": partial(lag, threads) for threads in (8, 64)}
        rows = []
        for name, runs in zip(loads, rig.in_turn(loads), strict=True):
            p99 = runs["p99_us"] / 1000
            rows += [
                Row(f"{name}: commits/s", runs["ops_per_s"], "their peak", runs["peak_per_s"]),
                Row(f"{name}: lag p50, ms", runs["p50_us"] / 1000),
                Row(f"{name}: lag p99, ms", p99).aim("at most 10", p99 <= 10),
                Row(f"{name}: longest lag of any run, ms", runs.worst("max_us") / 1000),
            ]
    note = (
        "Single-row commits of 128 bytes. The peak is that of a closed loop, with the replica following. One commit in "
        "8 is timed, and the replica hears of it through a pipe, whose delay is part of the lag."
    )
    return Result(rows, note)
