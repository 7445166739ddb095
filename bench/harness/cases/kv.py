"""The key-value engine's speed: beside RocksDB and redb, and on each kind of redo log."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from .. import engines
from ..cluster import DATAGRAM_SIZE, cluster
from ..process import Argument, BenchError, run
from ..rig import Rig, Runs, Sample
from ..servers import simulated
from ..table import MIB, Result, Row

RECORD_SIZE = 128
RECORDS = 1_000_000
CACHED_MIB = 512
UNCACHED_MIB = 2
YCSB_RECORDS = 200_000
LARGE_COMMIT_RECORDS = 500_000
TAIL_RECORDS = 819_200
TAIL_RUNS_DROPPED = 2
RUNS_MAX = 3
PEERS = {"rocksdb": "RocksDB", "redb": "redb"}
WORKLOADS = {"update": "commits/s", "read": "point reads/s", "scan": "scans of 100 rows/s"}

# By workload, threads and engine.
PeerRuns = Mapping[tuple[str, int, str], Runs]


def _scaled(rig: Rig, size: int) -> int:
    return max(1, round(size * rig.kv_scale))


def _peers(rig: Rig, records: int, cache_mib: int, *arguments: Argument) -> PeerRuns:
    sizes: list[Argument] = ["--records", records, "--record-size", RECORD_SIZE, "--cache-mib", cache_mib]
    common: list[Argument] = ["--runs", min(rig.runs, RUNS_MAX), "--seconds", rig.seconds, "--threads", "1,8"]
    runs: dict[tuple[str, int, str], Runs] = {}
    for engine, each in engines.by_engine(rig, "speed", *common, *sizes, *arguments).items():
        for sample in each.samples:
            runs.setdefault((sample["workload"], sample["threads"], engine), Runs([])).samples.append(sample)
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
        "blocks of 8 KiB, LZ4, and its index and filters in its cache. Before each run its memtable is flushed and no "
        f"compaction is due. At the end: {rig.history['rocksdb'][-1]['state']}. "
        f"Runs for each median: {min(rig.runs, RUNS_MAX)}."
    )


def commits(rig: Rig) -> Result:
    """Durable single-row commits to a local log, against RocksDB and redb."""
    sizes = _scaled(rig, RECORDS), _scaled(rig, CACHED_MIB)
    runs = _peers(rig, *sizes, "--workload", "update")
    least = {"rocksdb": 1.7, "redb": 3}
    rows = [row.at_least(least[engine]) if threads == 8 else row for (_, threads, engine), row in against_peers(runs)]
    return Result(rows, _note(rig, *sizes))


def cached(rig: Rig) -> Result:
    """Point reads and scans from the cache, against RocksDB and redb."""
    sizes = _scaled(rig, RECORDS), _scaled(rig, CACHED_MIB)
    least = {"read": {"rocksdb": 2.9, "redb": 0.7}, "scan": {"rocksdb": 6, "redb": 0.7}}
    runs = _peers(rig, *sizes, "--workload", "read,scan")
    rows = [row.at_least(least[workload][engine]) for (workload, _, engine), row in against_peers(runs)]
    return Result(rows, _note(rig, *sizes))


def uncached(rig: Rig) -> Result:
    """The same with data 100 times the cache and direct I/O, against RocksDB."""
    sizes = _scaled(rig, 100 * UNCACHED_MIB * MIB // RECORD_SIZE), _scaled(rig, UNCACHED_MIB)
    runs = _peers(rig, *sizes, "--workload", "read,scan", "--engines", "btrlog,rocksdb", "--aged")
    note = (
        "Each record has been overwritten once. RocksDB's memtables, files and levels are scaled down with its cache. "
        "redb has no direct I/O."
    )
    return Result([row.at_least(0.8) for _, row in against_peers(runs)], f"{_note(rig, *sizes)} {note}")


def _ycsb_lines(rig: Rig, variables: Mapping[str, str], *arguments: Argument) -> list[Sample]:
    lines = run([rig.binary, "--json", "bench", "ycsb", "--dir", rig.work, *arguments], variables).splitlines()
    return list(map(json.loads, lines))


def _ycsb(rig: Rig, variables: Mapping[str, str], *arguments: Argument) -> Sample:
    """Its lines, by workload."""
    return {sample["workload"]: sample for sample in _ycsb_lines(rig, variables, *arguments)}


def _of(runs: Runs, workload: str) -> Runs:
    return Runs([sample[workload] for sample in runs.samples])


def ycsb(rig: Rig) -> Result:
    """YCSB from 64 threads, on a local log, on three nodes, and on a bucket with S3's latency (simulated)."""
    rig = dataclasses.replace(rig, runs=min(rig.runs, RUNS_MAX))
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
    """The tail of commits from 8 threads during cleaning and checkpoints, against that between them."""
    records, runs_kept, seconds = _scaled(rig, TAIL_RECORDS), min(rig.runs, RUNS_MAX), 3 * rig.seconds
    # With the default size, a short run would see few checkpoints.
    common: list[Argument] = ["--records", records, "--duration", f"{seconds:f}", "--checkpoint-size", "32M"]
    common += ["--workload", ",".join(["update"] * (TAIL_RUNS_DROPPED + runs_kept))]
    caches = {"all cached": CACHED_MIB * MIB, "data 100 times the cache": max(MIB, records * RECORD_SIZE // 100)}
    rows, counts = [], []
    for name, cache in caches.items():
        rig.history[name] = _ycsb_lines(rig, {}, *common, "--cache-size", cache)[TAIL_RUNS_DROPPED:]
        runs = Runs(rig.history[name])
        if not all(sample["commits_during"] and sample["commits_between"] for sample in runs.samples):
            raise BenchError("a run had no commits during a checkpoint, or none between two: raise --seconds")
        row = Row(f"{name}: p99.9 during, µs", runs["during_p999_us"], "between", runs["between_p999_us"])
        has_enough = min(runs["commits_during"], runs["commits_between"]) >= 1000
        rows.append(row.at_most(5) if has_enough else dataclasses.replace(row, target="too few commits to judge"))
        counts.append(
            f"{name}, {runs['commits_during']:,.0f} commits during {runs['checkpoints']:.0f} of them and "
            f"{runs['commits_between']:,.0f} between"
        )
    note = (
        f"Uniform overwrites of {records:,} records, with a checkpoint for each 32 MiB of log. A commit that overlaps "
        f"cleaning or a checkpoint counts as during it. Medians of {runs_kept} runs of {seconds:g} s, after "
        f"{TAIL_RUNS_DROPPED} that get cleaning under way: {'; '.join(counts)}."
    )
    return Result(rows, note)


def large_commit(rig: Rig) -> Result:
    """The slowest read beside a commit of 500,000 keys, against that without one."""
    records, count = _scaled(rig, LARGE_COMMIT_RECORDS), min(rig.runs, RUNS_MAX)
    runs = engines.by_engine(rig, "beside", "--records", records, "--runs", count)["btrlog"]
    rows = [
        Row("the commit, ms", runs["commit_ms"]),
        Row("the slowest read, ms", runs["slowest_ms"], "no commit", runs["alone_ms"]),
        Row("the slowest of any run, ms", runs.worst("slowest_ms"), "no commit", runs.worst("alone_ms")),
    ]
    note = (
        f"One transaction overwrites all {records:,} records of {RECORD_SIZE} bytes, with the default settings. A "
        f"thread reads uniformly meanwhile, and then for as long again. Runs for each median: {count}."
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
