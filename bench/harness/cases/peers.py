"""Other systems that sync a write on two of three servers."""

from collections.abc import Callable, Sequence
from functools import partial

from ..cluster import cluster
from ..etcd import etcd
from ..nats import nats
from ..postgres import replicated
from ..rig import Rig, Sample, fastest
from ..table import Result, Row

DEPTHS = (64, 256, 1024, 4096)
# Its rate is level well before these, and a deeper queue takes seconds to drain.
NATS_DEPTHS = (16, 64, 256, 1024)
CONNECTIONS = (16, 64, 128, 256)


def _measure(append: Callable[[int], Sample], depths: Sequence[int]) -> Sample:
    single, best = append(1), fastest(map(append, depths))
    return {**single, "ops_per_s": best["ops_per_s"], "in_flight": best["in_flight"]}


def peers(rig: Rig) -> Result:
    """Against three members of etcd and of NATS JetStream, and PostgreSQL with `ANY 1` of two standbys."""
    with etcd(rig) as members, nats(rig) as stream, replicated(rig) as servers, cluster(rig) as nodes:
        ours, *others = rig.in_turn(
            {
                "btrlog": partial(_measure, lambda depth: nodes.append("--in-flight", depth), DEPTHS),
                "etcd": partial(_measure, members.append, DEPTHS),
                "NATS": partial(_measure, stream.append, NATS_DEPTHS),
                "PostgreSQL": partial(_measure, servers.append, CONNECTIONS),
            }
        )
    named = {
        f"{name} {runs.samples[0]['version'].split()[0]}": runs
        for name, runs in zip(("etcd", "NATS", "PostgreSQL"), others, strict=True)
    }
    rows = []
    for name, runs in named.items():
        rows += [
            Row("p50 at 1 in flight, µs", ours["p50_us"], name, runs["p50_us"]).at_most(0.6),
            Row("p99 at 1 in flight, µs", ours["p99_us"], name, runs["p99_us"]),
            Row("best appends/s", ours["ops_per_s"], name, runs["ops_per_s"]).at_least(15),
        ]
    best = ", ".join(f"{runs.typical('ops_per_s')['in_flight']} for {name}" for name, runs in named.items())
    note = (
        "etcd takes gRPC puts at its leader from h2load, and PostgreSQL takes prepared one-row inserts from pgbench. "
        "NATS has one stream with three replicas and `sync_interval: always`, and takes acknowledged publishes at its "
        "leader from bench/publish.c. "
        "Each has the best of four numbers in flight: "
        f"{ours.typical('ops_per_s')['in_flight']} for btrlog, {best}."
    )
    return Result(rows, note)
