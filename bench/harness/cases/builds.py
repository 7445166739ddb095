"""This btrlog against another, each with nodes of its own. The other gets no --payload, which it may lack."""

import statistics
from dataclasses import replace
from functools import partial

from ..cluster import cluster
from ..process import BenchError
from ..rig import Rig, Runs, Sample
from ..servers import minio
from ..table import Result, Row, compare
from .variants import PAIRS_PER_RUN

OTHER = "the other binary"
SCAN_SIZE = "512MiB"
PAYLOADS_NOTE = (
    "The other binary has random records of 128 bytes, the mean size of a JSON row. The rows are made beforehand."
)


def _other(rig: Rig) -> Rig:
    if rig.against is None:
        raise BenchError("it compares two binaries: give the other one with --against")
    return replace(rig, binary=rig.against)


def latency(rig: Rig) -> Result:
    """One record in flight, against the binary of --against."""

    def measure(side: Rig) -> Sample:
        with cluster(side, [["--journal-size", "64M"]] * 3) as nodes:
            return nodes.bench("append", "--duration", f"{rig.seconds / 3:f}")

    often = replace(rig, runs=PAIRS_PER_RUN * rig.runs)
    ours, other = often.in_turn({"this binary": partial(measure, rig), OTHER: partial(measure, _other(rig))})
    ratio = statistics.median(a["p50_us"] / b["p50_us"] for a, b in zip(ours.samples, other.samples, strict=True))
    _, p50, p99 = compare(ours, OTHER, other)
    paired = Row("median of each pair's ratio of p50s", ratio).aim("at most 1.03", ratio <= 1.03)
    note = "A disk's latency drifts by more than the target allows. So this takes many short pairs, each on new nodes."
    return Result([p50, p99, paired], note)


def throughput(rig: Rig) -> Result:
    """256 JSON rows or random records in flight, against the binary of --against."""
    load = ("--in-flight", 256)
    with cluster(_other(rig)) as theirs, cluster(rig) as ours:
        rows, other, random = rig.in_turn(
            {
                "JSON rows": partial(ours.append, *load, "--payload", "json"),
                OTHER: partial(theirs.append, *load),
                "random records": partial(ours.append, *load),
            }
        )
    table = []
    for name, runs in (("JSON rows", rows), ("random records", random)):
        rate, *latencies = compare(runs, OTHER, other, f"{name}: ")
        table += [rate.at_least(0.9), *latencies]
    return Result(table, PAYLOADS_NOTE)


def _records_per_s(runs: Runs) -> float:
    return float(statistics.median(it["verified"] / it["scan_ms"] * 1000 for it in runs.samples))


def scan(rig: Rig) -> Result:
    """A cold scan of JSON rows from MinIO, against the binary of --against."""
    other_rig = _other(rig)
    command = ("scan", "--total", SCAN_SIZE, "--parallel", 4)
    with minio(rig) as variables:
        this, that = ({**variables, "BTRLOG_STORE": f"{variables['BTRLOG_STORE']}/{it}"} for it in ("this", "other"))
        with cluster(other_rig, variables=that) as theirs, cluster(rig, variables=this) as ours:
            rows, other, random = rig.in_turn(
                {
                    "JSON rows": partial(ours.bench, *command, "--payload", "json"),
                    OTHER: partial(theirs.bench, *command),
                    "random records": partial(ours.bench, *command),
                }
            )
    baseline = _records_per_s(other)
    table = [
        Row("JSON rows: records/s", _records_per_s(rows), OTHER, baseline).at_least(1),
        Row("random records: records/s", _records_per_s(random), OTHER, baseline),
    ]
    return Result(table, f"Each log has {SCAN_SIZE} before compression, and MinIO's cache is warm. {PAYLOADS_NOTE}")
