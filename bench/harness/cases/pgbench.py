"""PostgreSQL with its WAL in a log."""

from functools import partial

from ..cluster import cluster
from ..postgres import SCALE, Postgres, primary, program
from ..process import Argument, Process
from ..rig import Rig
from ..table import Result, Row

CLIENTS = (1, 8)


def _attach(server: Postgres, name: str, command: list[Argument], variables: dict[str, str]) -> None:
    server.depend_on(name, server.stack.enter_context(Process(command, {**server.variables, **variables})), 1)


def pgbench(rig: Rig) -> Result:
    """pgbench with `pg stream` as the synchronous standby, against `pg_receivewal --synchronous`."""
    with cluster(rig) as nodes, primary(rig) as ours, primary(rig) as theirs, primary(rig) as alone:
        servers = {"btrlog": ours, "pg_receivewal": theirs, "no standby": alone}
        for server in servers.values():
            server.initialize()
        _attach(ours, "btrlog", [rig.binary, "pg", "stream", "wal", "--source", ""], dict(nodes.variables))
        copy = theirs.stack.enter_context(rig.directory())
        _attach(theirs, "pg_receivewal", [program("pg_receivewal"), "--synchronous", "--directory", copy], {})
        rows = []
        for clients in CLIENTS:
            own, baseline, local = rig.in_turn(
                {f"{name}, {clients}": partial(server.pgbench, clients) for name, server in servers.items()}
            )
            rows += [
                Row(f"p50 with {clients}, µs", own["p50_us"], "pg_receivewal", baseline["p50_us"]).at_most(1.25),
                Row(f"p99 with {clients}, µs", own["p99_us"], "pg_receivewal", baseline["p99_us"]),
                Row(f"transactions/s with {clients}", own["ops_per_s"], "pg_receivewal", baseline["ops_per_s"]),
                Row(f"p50 with {clients}, µs", own["p50_us"], "no standby", local["p50_us"]),
            ]
        nodes.check()
    version = own.samples[0]["version"].split()[0]
    return Result(rows, f"PostgreSQL {version}, pgbench's default script at scale {SCALE}, by number of clients.")
