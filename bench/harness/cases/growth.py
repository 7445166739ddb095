"""What many logs cost, and how costs grow with the work."""

import json
import time
from functools import partial
from pathlib import Path

from ..cluster import Cluster, await_measuring, cluster
from ..process import Argument, BenchError, Process, run
from ..rig import Rig, Sample
from ..servers import simulated
from ..table import MIB, Result, Row

# For the last commit points to reach the nodes, and their timers to run down.
SETTLING_S = 3.0
# With its header.
RECORD_SIZE = 144
REQUESTS = 200
CHAIN_LINES = 1_000_000


def _cpu_percent(nodes: Cluster) -> float:
    """Of one core, for the average node."""
    start, before = time.monotonic(), sum(node.cpu_s() for node in nodes.nodes.values())
    time.sleep(nodes.rig.seconds)
    used = sum(node.cpu_s() for node in nodes.nodes.values()) - before
    return 100 * used / len(nodes.nodes) / (time.monotonic() - start)


def _idle(rig: Rig) -> Sample:
    with cluster(rig) as nodes:
        empty_cpu, empty = _cpu_percent(nodes), {node: node.memory() for node in nodes.nodes.values()}
        with nodes.start("idle", "--logs", rig.idle_logs, "--duration", SETTLING_S + rig.seconds + 1) as client:
            await_measuring(client)
            time.sleep(SETTLING_S)
            client_start = client.cpu_s()
            sample = {"cpu": _cpu_percent(nodes), "empty_cpu": empty_cpu}
            sample["client_cpu"] = 100 * (client.cpu_s() - client_start) / rig.seconds
            sample["node_kib"] = max(node.memory() - size for node, size in empty.items()) / rig.idle_logs / 1024
            sample["client_kib"] = client.memory() / rig.idle_logs / 1024
            return {**nodes.report(client), **sample}


def idle(rig: Rig) -> Result:
    """Many logs that are open and idle, with one record each."""
    (runs,) = rig.in_turn({"no logs, then many": lambda: _idle(rig)})
    rows = [
        Row("node memory for each log, KiB", runs["node_kib"]).aim("at most 16", runs["node_kib"] <= 16),
        Row("a node's CPU, % of a core", runs["cpu"], "no logs", runs["empty_cpu"], target="none measurable"),
        Row("client memory for each log, KiB", runs["client_kib"]),
        Row("the client's CPU, % of a core", runs["client_cpu"]),
        Row("creating, opening and writing them, s", runs["open_ms"] / 1000),
        Row("closing, reading and deleting them, s", runs["remove_ms"] / 1000),
    ]
    return Result(rows, f"With {rig.idle_logs:,} logs. Memory is resident memory, of the node that grew most.")


def _peak_memory(process: Process) -> int:
    return process.memory("VmHWM")


def _cost(rig: Rig, *arguments: Argument) -> Sample:
    """Of a whole benchmark, on new nodes."""
    with cluster(rig) as nodes, nodes.start(*arguments) as client:
        start, client_peak = time.monotonic(), client.peak(_peak_memory)
        sample = {"s": time.monotonic() - start, **nodes.report(client), "client_mib": client_peak / MIB}
        return {**sample, "node_mib": max(node.memory("VmHWM") for node in nodes.nodes.values()) / MIB}


def scaling(rig: Rig) -> Result:
    """Time and memory at ten times the records, segments and logs."""
    # Parallel downloads would count as the client's memory.
    scan = ["scan", "--parallel", "1"]
    # The smaller count, a benchmark that lacks its last argument, and what one unit adds to that.
    dimensions: dict[str, tuple[int, list[Argument], int]] = {
        "records": (400_000, [*scan, "--total"], RECORD_SIZE),
        "segments": (200, [*scan, "--segment-size", RECORD_SIZE * 500, "--total"], RECORD_SIZE * 500),
        "logs": (rig.idle_logs // 10, ["idle", "--duration", "1ms", "--logs"], 1),
    }
    rows = []
    for noun, (few, arguments, unit) in dimensions.items():
        sizes = {f"{count:,} {noun}": partial(_cost, rig, *arguments, count * unit) for count in (few, 10 * few)}
        (small_name, large_name), (small, large) = sizes, rig.in_turn(sizes)
        for measure, name in (("time, s", "s"), ("node memory, MiB", "node_mib"), ("client memory, MiB", "client_mib")):
            rows.append(Row(f"{large_name}: {measure}", large[name], small_name, small[name]).at_most(10))
    return Result(rows, "Time is for writing, closing, reading and deleting it all. Memory is the resident peak.")


def _library_threads(process: Process) -> int:
    # The benchmark's own threads, which open its logs, have the program's name.
    return sum(name.startswith("btrlog-") for name in process.threads())


def store_threads(rig: Rig) -> Result:
    """The threads that the library starts for 200 requests to its store at once."""

    def measure(variables: dict[str, str]) -> Sample:
        load = ["append", "--mode", "bucket", "--logs", str(REQUESTS), "--duration", str(rig.seconds)]
        with Process([rig.binary, "--json", "bench", *load], variables) as client:
            return {"most_threads": client.peak(_library_threads), **json.loads(client.finish())}

    with simulated(rig, "s3", 1) as bucket, rig.directory() as directory:
        stores = {"simulated S3": bucket, "a directory": {"BTRLOG_STORE": str(directory / "store")}}
        runs = rig.in_turn({name: partial(measure, variables) for name, variables in stores.items()})
    rows = [Row(f"{name}: most threads", each.worst("most_threads")) for name, each in zip(stores, runs, strict=True)]
    return Result(rows, f"Each of {REQUESTS} logs in mode bucket has one record in flight.")


def chain_memory(rig: Rig) -> Result:
    """The memory of `append` while it takes 1 GB into a chain."""

    def measure(lines: Path) -> Sample:
        with rig.directory() as directory:
            variables = {"BTRLOG_STORE": str(directory / "store")}
            run([rig.binary, "create", "log", "--mode", "chain"], variables)
            with Process(["sh", "-c", 'exec "$0" append log <"$1"', rig.binary, lines], variables) as client:
                peak = client.peak(_peak_memory)
                if f"..{CHAIN_LINES}" not in client.finish():
                    raise BenchError(f"append did not commit every line: {client.stdout()[-200:]}")
        return {"mb": peak / 1e6}

    with rig.directory() as inputs:
        with (inputs / "lines").open("w") as file:
            file.writelines(f"{number:0999}\n" for number in range(CHAIN_LINES))
        (runs,) = rig.in_turn({"append": partial(measure, inputs / "lines")})
    return Result([Row("peak memory, MB", runs["mb"]).aim("at most 128", runs["mb"] <= 128)])
