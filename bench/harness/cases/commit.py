"""Latency and throughput of commits, beside bench/floor.c."""

import json

from .. import plot
from ..cluster import cluster
from ..process import Argument
from ..rig import Rig, Runs, Sample
from ..table import MIB, Result, Row, compare

PACKED = (256, 128, 1400)


def _beside_floor(rig: Rig, floor: tuple[int, ...], *arguments: Argument) -> list[Runs]:
    with cluster(rig) as nodes:
        return rig.in_turn({"floor": lambda: rig.floor(*floor), "btrlog": lambda: nodes.append(*arguments)})


def latency(rig: Rig) -> Result:
    """One record in flight."""
    floor, ours = _beside_floor(rig, (1,))
    _, p50, p99 = compare(ours, "floor", floor)
    return Result([p50.at_most(1.1), p99.at_most(1.5)])


def throughput(rig: Rig) -> Result:
    """One log with 256 records in flight."""
    floor, ours = _beside_floor(rig, PACKED, "--in-flight", 256)
    rate, p50, p99 = compare(ours, "packed floor", floor)
    return Result([rate.at_least(1.1), p50, p99.at_most(3)])


def logs(rig: Rig) -> Result:
    """256 logs with one record in flight each."""
    floor, ours = _beside_floor(rig, PACKED, "--logs", 256)
    rate, *rest = compare(ours, "packed floor", floor)
    return Result([rate.at_least(0.7), *rest])


def large(rig: Rig) -> Result:
    """Records of 1 MiB, 4 in flight."""
    floor, ours = _beside_floor(rig, (16, 60_000), "--size", MIB, "--in-flight", 4)
    row = Row("MiB/s", ours["ops_per_s"], "floor, 16 of 60 kB in flight", floor["ops_per_s"] * 60_000 / MIB)
    return Result([row.at_least(0.6)], "The floor's datagrams have 60 kB, and it archives nothing.")


def sweep(rig: Rig) -> Result:
    """Latency at rising rates, with Poisson arrivals on one log."""
    with cluster(rig) as nodes:
        peak = nodes.peak()["ops_per_s"]
        rates = [max(1, round(peak * share)) for share in (0.002, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 1.0)]

        def one_sweep() -> Sample:
            with nodes.start("sweep", "--duration", rig.seconds, "--rates", ",".join(map(str, rates))) as client:
                return {"steps": [json.loads(line) for line in client.finish(len(rates) * rig.seconds).splitlines()]}

        (sweeps,) = rig.in_turn({"sweep": one_sweep})
    steps = [Runs([sample["steps"][index] for sample in sweeps.samples]) for index in range(len(rates))]
    rows = [row for step in steps for row in compare(step, prefix=f"{step['rate']:,.0f} offered: ")]
    points = [(step["ops_per_s"], step["p50_us"], step["p99_us"]) for step in steps]
    svg = plot.latencies(rig, "Latency against throughput, one log", "Throughput (appends/s)", points)
    return Result(rows, "Each record is timed from when it was due.", {"sweep": svg})
