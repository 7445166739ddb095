"""The gateway, beside the library. `gateway-load` must have been built beside the binary."""

import contextlib
import http.client
import json
import signal
import time
import uuid
from collections.abc import Iterator

from ..cluster import Cluster, cluster
from ..process import Argument, Process, run
from ..rig import Rig, Sample
from ..table import MIB, Result, Row

LEASE_S = 3


@contextlib.contextmanager
def _gateway(nodes: Cluster) -> Iterator[tuple[Process, str]]:
    command: list[Argument] = [nodes.rig.binary, "--json", "serve", "--listen", "127.0.0.1:0", "--lease", LEASE_S]
    with Process(command, nodes.variables) as process:
        yield process, json.loads(process.first_line())["address"]


def _load(rig: Rig, *arguments: Argument) -> list[Argument]:
    return [rig.binary.with_name("gateway-load"), *arguments]


def appends(rig: Rig) -> Result:
    """Sessions through the gateway, against threads on the library's writer."""
    with cluster(rig) as nodes, _gateway(nodes) as (_, address):

        def both(clients: int, records: int) -> list[float]:
            def measure(door: str, place: str) -> Sample:
                sample: Sample = json.loads(
                    run(_load(rig, door, place, uuid.uuid4().hex, clients, records, rig.seconds))
                )
                nodes.check()
                return sample

            runs = rig.in_turn(
                {
                    f"gateway, {clients}": lambda: measure("append", address),
                    f"library, {clients}": lambda: measure("library", nodes.variables["BTRLOG_STORE"]),
                }
            )
            return [each[name] for name in ("p50_us", "ops_per_s") for each in runs]

        (one, one_direct, *_), (*_, many, many_direct) = both(1, 1), both(64, 100)
    rows = [Row("one in flight: p50, µs", one, "library", one_direct).at_most(1.6)]
    rows.append(Row("64 clients, batches of 100: records/s", many, "library", many_direct).at_least(0.5))
    return Result(rows, "The clients share the cores with the gateway and the nodes.")


def idle(rig: Rig) -> Result:
    """The gateway's memory with --idle-logs streams that have had an append, a tenth of which are being tailed."""
    with (
        cluster(rig) as nodes,
        _gateway(nodes) as (gateway, address),
        Process(_load(rig, "idle", address, rig.idle_logs, rig.idle_logs // 10)) as load,
    ):
        load.first_line()
        time.sleep(rig.seconds)
        if not load.is_running():
            raise load.failure("has lost a session")
        peak = gateway.memory("VmHWM") / MIB
    return Result([Row("peak MiB", peak).aim("at most 256", peak <= 256)], "Each reader has a connection and a stream.")


def _call(address: str, method: str, path: str, body: str = "") -> bool:
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request(method, f"/v1/{path}", body, {"S2-Basin": "shop-prod"})
        return connection.getresponse().status < 300


def failover(rig: Rig) -> Result:
    """From kill -9 of a stream's gateway to the next acknowledged append through another."""
    with cluster(rig) as nodes:

        def measure() -> Sample:
            with _gateway(nodes) as (owner, first), _gateway(nodes) as (other, second):
                path, record = f"streams/{uuid.uuid4().hex}/records", '{"records": [{"body": "x"}]}'
                _call(first, "PUT", "basins/shop-prod", '{"config": {"create_stream_on_append": true}}')
                for address in (first, second):
                    other.wait_until("an append", lambda: _call(address, "POST", path, record), patience_s=30)  # noqa: B023
                start = time.monotonic()
                owner.kill(signal.SIGKILL)
                other.wait_until("a takeover", lambda: _call(second, "POST", path, record), patience_s=30)
                return {"seconds": time.monotonic() - start}

        (runs,) = rig.in_turn({"failover": measure})
    slowest = runs.worst("seconds")
    rows = [Row("median, s", runs["seconds"]), Row("slowest, s", slowest).aim("at most 3.5", slowest <= LEASE_S + 0.5)]
    return Result(rows, f"The lease is {LEASE_S} s.")
