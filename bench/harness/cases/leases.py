"""What leases cost while nothing happens."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence

from ..cluster import await_measuring, cluster
from ..network import namespace
from ..process import Argument, run
from ..rig import Rig, Sample
from ..servers import counting
from ..table import Result, Row
from .failover import LEASE_MS

MEASURES = {"datagrams": "datagrams/s", "bytes": "loopback bytes/s", "requests": "store requests/s"}
# Each node looks once at the manifest of a log that has gone quiet, within about 6 s.
SETTLING_S = 12.0
# The connections that opened many logs send TCP keepalives, until they are closed after 90 s without use.
POOL_SETTLING_S = 110.0
# Renewals come in bursts, so a shorter window would mostly show where it was cut.
WINDOW_MIN_S = 5.0
GROWTH_MAX = 1.5


def _kernel_counters(inside: Sequence[Argument]) -> dict[str, int]:
    snmp, dev = (run([*inside, "cat", f"/proc/net/{name}"]) for name in ("snmp", "dev"))
    names, values = (line.split() for line in snmp.splitlines() if line[:4] == "Udp:")
    devices = dict(line.strip().split(":") for line in dev.splitlines()[2:])
    return {"datagrams": int(values[names.index("OutDatagrams")]), "bytes": int(devices["lo"].split()[0])}


def _rates(counters: Callable[[], Mapping[str, int]], seconds: float) -> Sample:
    before, start = counters(), time.monotonic()
    time.sleep(seconds)
    return {name: (count - before[name]) / (time.monotonic() - start) for name, count in counters().items()}


def _idle(rig: Rig, mode: str, logs: int) -> Sample:
    seconds = max(rig.seconds, WINDOW_MIN_S)
    settling_s = POOL_SETTLING_S if mode == "bucket" and logs > 1 else SETTLING_S
    with namespace() as inside, counting(rig, inside) as (variables, requests), contextlib.ExitStack() as stack:
        nodes = stack.enter_context(cluster(rig, [()] * (3 if mode == "quorum" else 0), variables, inside))
        if logs:
            idle = ("--mode", mode, "--logs", logs, "--lease", f"{LEASE_MS}ms", "--duration", settling_s + seconds + 1)
            client = stack.enter_context(nodes.start("idle", *idle))
            await_measuring(client)
        time.sleep(settling_s)
        rates = _rates(lambda: {**_kernel_counters(inside), "requests": requests()}, seconds)
        return {**nodes.report(client), **rates} if logs else rates


def traffic(rig: Rig) -> Result:
    """The traffic of one client with 1, 100 and --idle-logs idle logs that have leases. Needs root."""
    rows, counts = [], sorted({1, 100, rig.idle_logs})
    for mode in ("quorum", "bucket"):
        samples = {logs: _idle(rig, mode, logs) for logs in [0, *counts]}
        rig.history[mode] = list(samples.values())
        for name, measure in MEASURES.items():
            if (mode, name) == ("bucket", "datagrams") and not any(it[name] for it in samples.values()):
                rows.append(Row(f"{mode}, any number of logs: {measure}", 0))
                continue
            rows += [
                Row(f"{mode}, no client: {measure}", samples[0][name]),
                Row(f"{mode}, 1 log: {measure}", samples[1][name]),
            ]
            for logs in counts[1:]:
                row = Row(f"{mode}, {logs:,} logs: {measure}", samples[logs][name], "1 log", samples[1][name])
                # With one more in a second, since a rare request may fall within one window and not the other.
                rows.append(
                    row.aim(f"at most {GROWTH_MAX} times, plus 1", row.value <= GROWTH_MAX * samples[1][name] + 1)
                )
        held = samples[counts[-1]]["leases_held"]
        rows.append(Row(f"{mode}: leases held at the end", held, "logs", counts[-1]).at_least(1))
    note = (
        f"One run of {max(rig.seconds, WINDOW_MIN_S):g} s each, from {SETTLING_S:g} s after the last record, with a "
        f"lease of {LEASE_MS:,} ms. Datagrams and bytes are the kernel's counts for a network namespace, in both "
        "directions. It counts a batch of datagrams as one, which the bytes would give away. They include the store's "
        "traffic. The store is a mock on loopback, which counts its own requests, those of the nodes too. "
        f"Many logs in mode bucket get {POOL_SETTLING_S:g} s to settle, since the connections that opened them send "
        "TCP keepalives until they are closed."
    )
    return Result(rows, note)
