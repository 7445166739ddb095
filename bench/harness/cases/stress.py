"""A noisy neighbour, too much load, and a crash."""

import time
from functools import partial

from .. import plot
from ..cluster import Cluster, await_measuring, cluster
from ..process import BenchError, sleep_until
from ..rig import Rig, Runs, Sample
from ..table import MIB, Result, Row, compare

QUIET_RATE = 500
# For the quiet client to open its log on busy nodes.
QUIET_MARGIN_S = 2.0
MEMORY_SAMPLES = 60
# The writer needs a while to give up on a node and change the epoch.
AFTER_KILL_MIN_S = 4.0


def _beside_load(nodes: Cluster, in_flight: int) -> Sample:
    seconds = nodes.rig.seconds
    with nodes.start("append", "--in-flight", in_flight, "--duration", seconds + QUIET_MARGIN_S) as loud:
        loud_start = await_measuring(loud)
        with nodes.start("append", "--rate", QUIET_RATE, "--duration", seconds) as client:
            if await_measuring(client) > loud_start + QUIET_MARGIN_S:
                raise BenchError(f"the quiet client took over {QUIET_MARGIN_S} s to start, and outlasts the load")
            return {**nodes.report(client), "loud_ops_per_s": nodes.report(loud)["ops_per_s"]}


def quiet(rig: Rig) -> Result:
    """A log with 500 appends/s, beside another client that saturates the nodes."""
    depths = (256, 4096)
    with cluster(rig) as nodes:
        loaded = {f"beside {depth} in flight": partial(_beside_load, nodes, depth) for depth in depths}
        alone, *others = rig.in_turn({"alone": partial(nodes.append, "--rate", QUIET_RATE), **loaded})
    # One stall of the machine sets the p99 of so few records, and such a baseline would let any result pass.
    calmest = min(sample["p99_us"] for sample in alone.samples)
    rows = []
    for name, runs in zip(loaded, others, strict=True):
        p50 = Row(f"{name}: p50, µs", runs["p50_us"], "alone", alone["p50_us"])
        p99 = Row(f"{name}: p99, µs", runs["p99_us"], "alone, best run", calmest)
        rows += [p50, p99.at_most(5), Row(f"{name}: the other's appends/s", runs["loud_ops_per_s"])]
    return Result(rows)


def _overloaded(nodes: Cluster) -> Sample:
    peak, seconds = nodes.peak()["ops_per_s"], 3 * nodes.rig.seconds
    memory = []
    with nodes.start("append", "--rate", round(2 * peak), "--duration", seconds) as client:
        start = await_measuring(client)
        for offset in (seconds * index / MEMORY_SAMPLES for index in range(MEMORY_SAMPLES)):
            sleep_until(start + offset)
            node = max(node.memory() for node in nodes.nodes.values())
            memory.append({"s": offset, "node": node / MIB, "client": client.memory() / MIB})
        sample = {**nodes.report(client), "peak": peak, "memory": memory}
    # The first third is left out, because buffers are still filling.
    third = MEMORY_SAMPLES // 3
    for who in ("node", "client"):
        sample[f"{who}_middle"] = max(point[who] for point in memory[third:-third])
        sample[f"{who}_last"] = max(point[who] for point in memory[-third:])
    return sample


def overload(rig: Rig) -> Result:
    """Twice the peak offered to one log, for three times as long as other runs."""
    with cluster(rig) as nodes:
        (runs,) = rig.in_turn({"peak, then twice that": lambda: _overloaded(nodes)})
    rows = [
        Row("offered/s", runs["offered_per_s"], "peak", runs["peak"]),
        Row("goodput, appends/s", runs["ops_per_s"], "peak", runs["peak"]).at_least(0.95),
        *compare(runs, prefix="admitted: ")[1:],
    ]
    for who in ("node", "client"):
        row = Row(f"{who}'s most memory in the last third, MiB", runs[f"{who}_last"], "middle", runs[f"{who}_middle"])
        rows.append(row.at_most(1.1))
    memory = runs.typical("ops_per_s")["memory"]
    series = {who: [(point["s"], point[who]) for point in memory] for who in ("node", "client")}
    svg = plot.lines(rig, "Memory at twice the peak", ("Seconds", "Resident memory (MiB)"), series)
    note = (
        "The peak is the better of 256 and 4,096 in flight. Arrivals beyond 4,096 outstanding records are shed. "
        "The node is the one with the most memory."
    )
    return Result(rows, note, {"overload": svg})


def _killed(rig: Rig) -> Sample:
    before_s, interval_s = rig.seconds + 0.5, min(0.25, rig.seconds / 2)
    with cluster(rig, [()] * 4) as nodes:
        rate, seconds = round(nodes.peak()["ops_per_s"] / 2), before_s + max(rig.seconds, AFTER_KILL_MIN_S)
        # With room for a stall of seconds, which must show as latency rather than be shed.
        load = ("--rate", rate, "--in-flight", 1 << 20, "--duration", seconds, "--interval", interval_s)
        with nodes.start("append", *load) as client:
            start = await_measuring(client)
            victim = nodes.command("info", nodes.command("list")[0]["name"])[0]["members"][0]["node_id"]
            # Asking disturbed the first intervals.
            settled_at = time.time()
            sleep_until(max(start + before_s, time.monotonic() + rig.seconds))
            killed_at = time.time()
            nodes.kill(victim)
            sample = nodes.report(client)
    slices = [it for it in sample["intervals"] if it["commits"]]
    before = [it for it in slices if settled_at <= it["start_unix_s"] <= killed_at - interval_s]
    after = [it for it in slices if it["start_unix_s"] > killed_at - interval_s]
    if not before or not after:
        raise BenchError("there is no whole interval with commits on one side of the kill: raise --seconds")
    for side, runs in (("before", Runs(before)), ("after", Runs(after))):
        sample |= {f"{side}_p50": runs["p50_us"], f"{side}_p99": runs["p99_us"]}
        sample |= {f"{side}_worst_p99": runs.worst("p99_us"), f"{side}_max": runs.worst("max_us")}
    return {**sample, "killed_at": killed_at}


def kill(rig: Rig) -> Result:
    """One of a log's three nodes killed at half the peak, with a fourth to take its place."""
    (runs,) = rig.in_turn({"peak, then half that with a kill": lambda: _killed(rig)})

    def after(measure: str, name: str) -> Row:
        return Row(measure, runs[f"after_{name}"], "before", runs[f"before_{name}"])

    rolls = sum(sample["epoch"] > 1 for sample in runs.samples)
    rows = [
        Row("appends/s", runs["ops_per_s"], "offered", runs["offered_per_s"]),
        Row("appends shed, worst run", runs.worst("shed")).aim("none", runs.worst("shed") == 0),
        after("p50 after, µs", "p50").at_most(1.21),
        after("p99 after, µs", "p99").at_most(1.15),
        after("p99 of the worst interval after, µs", "worst_p99"),
        after("slowest append after, µs", "max"),
        Row("longest stall, ms", runs["stall_max_us"] / 1000),
        Row("longest stall of any run, ms", runs.worst("stall_max_us") / 1000),
        Row("runs in which the epoch changed", rolls).aim("all", rolls == rig.runs),
    ]
    typical = runs.typical("stall_max_us")
    origin = typical["intervals"][0]["start_unix_s"]
    points = [(it["start_unix_s"] - origin, it["p50_us"], it["p99_us"]) for it in typical["intervals"]]
    title = f"A node killed after {typical['killed_at'] - origin:.1f} s, at {typical['rate']:,.0f} appends/s"
    note = (
        "No append failed, since that would have ended the case. "
        "A p50 or p99 is the median of those of the run's intervals, which last up to 0.25 s."
    )
    return Result(rows, note, {"kill": plot.latencies(rig, title, "Seconds", points)})
