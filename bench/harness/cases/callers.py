"""Threads and tasks that each append a record and wait for it, beside the packed floor with as many in flight."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..cluster import Cluster, cluster
from ..process import Argument, find_program, run
from ..rig import ROOT, Rig, Sample
from ..table import Result, Row

# The least ratio to the floor, by the number of threads and of logs.
TARGETS = {(4, 1): 0.65, (16, 1): 0.75, (64, 1): 0.6, (256, 1): 0.3, (16, 16): 0.7, (64, 64): 0.5}
TASKS = 256
# The arguments of `latency.c`.
WAYS = {"blocking": "blocking", "event loop": "loop", "event loop after a blocking call": "mixed"}


def _floor(rig: Rig, in_flight: int) -> Callable[[], Sample]:
    return partial(rig.floor, in_flight, 128, 1400)


def _each(rig: Rig, measure: Callable[[Cluster, int, int], Sample]) -> Result:
    rows = {}
    with cluster(rig) as nodes:
        for (count, logs), target in TARGETS.items():
            name = f"{count} threads, {'one log' if logs == 1 else 'a log each'}"
            floor, ours = rig.in_turn(
                {f"floor, {name}": _floor(rig, count), name: partial(measure, nodes, count, logs)}
            )
            rows[count, logs] = Row(f"{name}: commits/s", ours["ops_per_s"], "packed floor", floor["ops_per_s"])
            rows[count, logs].at_least(target)
    crowd = Row("256 threads, one log: commits/s", rows[256, 1].value, "64 threads", rows[64, 1].value)
    return Result([*rows.values(), crowd.at_least(1)])


def threads(rig: Rig) -> Result:
    """4 to 256 threads on one writer, and threads with a log each."""
    return _each(rig, lambda nodes, count, logs: nodes.append("--threads", count, "--logs", logs))


def _compile(rig: Rig, name: str) -> Path:
    crate, prefix, program = ROOT / "crates/btrlog-c", rig.work / "c", rig.work / name
    run([crate / "install", "--prefix", prefix, "--from", rig.binary.parent])
    library: list[Argument] = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lbtrlog"]
    run([find_program("cc", "gcc"), "-O2", "-pthread", "-o", program, crate / f"bench/{name}.c", *library])
    return program


def _run_on(nodes: Cluster, program: Path, *arguments: Argument) -> Sample:
    sample: Sample = json.loads(run([program, *arguments, nodes.rig.seconds], nodes.variables))
    nodes.check()
    return sample


def threads_in_c(rig: Rig) -> Result:
    """The same through the C library, which must have been built beside the binary."""
    program = _compile(rig, "threads")
    return _each(rig, lambda nodes, count, logs: _run_on(nodes, program, count, logs))


def latency_in_c(rig: Rig) -> Result:
    """One record in flight from C, blocking and in an event loop, against Rust."""
    program = _compile(rig, "latency")

    def measure(way: str | None) -> Sample:
        with cluster(rig, [["--journal-size", "64M"]] * 3) as nodes:
            return nodes.append() if way is None else _run_on(nodes, program, way)

    rust, *others = rig.in_turn({name: partial(measure, way) for name, way in {"Rust": None, **WAYS}.items()})
    return Result(
        [
            Row(f"{name}: {percentile}, µs", runs[f"{percentile}_us"], "Rust", rust[f"{percentile}_us"])
            for name, runs in zip(WAYS, others, strict=True)
            for percentile in ("p50", "p99")
        ]
    )


def tasks(rig: Rig) -> Result:
    """256 Tokio tasks on one writer."""
    with cluster(rig) as nodes:
        floor, ours = rig.in_turn({"floor": _floor(rig, TASKS), "tasks": partial(nodes.append, "--tasks", TASKS)})
    return Result([Row("commits/s", ours["ops_per_s"], "packed floor", floor["ops_per_s"]).at_least(0.6)])
