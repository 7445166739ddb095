"""PostgreSQL standbys that the log feeds."""

import contextlib
import json
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..cluster import Cluster, cluster
from ..postgres import SCALE, Postgres, primary, program
from ..process import Argument, BenchError, Process, free_ports, run
from ..rig import Rig, Runs, Sample, summarise
from ..table import Result, Row

CLIENTS = 8
STALENESS = "SELECT (1e6 * extract(epoch FROM clock_timestamp() - pg_last_xact_replay_timestamp()))::bigint"


@dataclass
class Member:
    server: Postgres
    process: Process
    bridge: Process


@dataclass
class Site:
    nodes: Cluster
    sender: str
    leader: Member

    def start(self, server: Postgres, *arguments: str) -> Process:
        command: list[Argument] = [self.nodes.rig.binary, "--json", "pg", *arguments]
        return server.stack.enter_context(Process(command, {**server.variables, **self.nodes.variables}))

    def add_standby(self) -> Member:
        """Returns once it has caught up, with a bridge that waits for its promotion."""
        leader, (port,) = self.leader.server, free_ports(1)
        self.start(leader, "backup", "wal", "--source", "", "--checkpoint", "fast", "--keep", "1").finish()
        directory = leader.directory / str(port)
        self.nodes.command("pg", "restore", "wal", "--standby", "--sender", self.sender, "--pgdata", directory)
        server = replace(leader, variables={**leader.variables, "PGPORT": str(port)})
        standby = Member(server, server.serve(port), self.start(server, "stream", "wal", "--source", ""))
        self.await_replay(standby)
        return standby

    def await_replay(self, standby: Member) -> None:
        end = self.leader.server.query("SELECT pg_current_wal_flush_lsn()")
        has_all = f"SELECT pg_last_wal_replay_lsn() >= '{end}'"
        standby.process.wait_until("it had caught up", lambda: standby.server.query(has_all) == "t", pause_s=0.05)

    def fail_over(self, is_killed: bool) -> Sample:
        old, standby = self.leader, self.add_standby()
        old.server.pgbench(CLIENTS)
        count = "SELECT count(*) FROM pgbench_history"
        acknowledged = old.server.query(count)
        self.await_replay(standby)
        if is_killed:
            old.bridge.stop()
            old.process.kill(signal.SIGKILL)
        began = time.monotonic()
        self.start(standby.server, "promote", "wal", "--source", "").finish()
        standby.server.query("INSERT INTO log VALUES ('')")
        seconds = time.monotonic() - began
        if standby.server.query(count) != acknowledged:
            raise BenchError("the promoted server lacks commits")
        old.process.stop()
        run(["rm", "-rf", old.server.directory / old.server.variables["PGPORT"]])
        self.leader = standby
        return {"seconds": seconds}


@contextlib.contextmanager
def site(rig: Rig) -> Iterator[Site]:
    with cluster(rig) as nodes, primary(rig) as server:
        server.initialize()
        variables = {**server.variables, **nodes.variables}
        bridge = server.stack.enter_context(Process([rig.binary, "pg", "stream", "wal", "--source", ""], variables))
        server.depend_on("btrlog", bridge, 1)
        with Process([rig.binary, "--json", "pg", "send", "wal", "--listen", "127.0.0.1:0"], variables) as sender:
            yield Site(nodes, json.loads(sender.first_line())["address"], Member(server, server.processes[0], bridge))
        nodes.check()


def promotion(rig: Rig) -> Result:
    """From `pg promote` on a standby that has caught up, to its first commit."""
    with site(rig) as started:
        killed, alive = rig.in_turn(
            {"killed": lambda: started.fail_over(True), "alive": lambda: started.fail_over(False)}
        )
    rows = []
    for name, runs in {"just after kill -9 of the primary and its bridge": killed, "of a live primary": alive}.items():
        worst = runs.worst("seconds")
        rows += [Row(f"median {name}, s", runs["seconds"]), Row("slowest, s", worst).aim("at most 2", worst <= 2)]
    return Result(rows, f"At scale {SCALE}, after a run of pgbench. The standby's bridge is waiting.")


def _staleness(leader: Postgres, standby: Postgres, rate: float) -> Sample:
    with Process([program("psql"), "-XAt"], standby.variables) as probe:
        probe.send(f"{STALENESS} \\watch 0.005\n".encode())
        probe.first_line()
        load = leader.pgbench(CLIENTS, "--rate", round(rate))
        ages = [int(line) for line in probe.stdout().splitlines()[:-1] if line]
    # Before the first commit and after the last, the age only grows, and is no lag.
    drops = [index for index in range(1, len(ages)) if ages[index] < ages[index - 1]]
    if not drops:
        raise BenchError("the standby has replayed nothing")
    return {**summarise(ages[drops[0] : drops[-1]], leader.rig.seconds), "tps": load["ops_per_s"]}


def lag(rig: Rig) -> Result:
    """The age of the last commit that a standby shows, at half of pgbench's peak."""
    with site(rig) as started:
        leader, standby = started.leader.server, started.add_standby()
        peak = Runs([leader.pgbench(CLIENTS) for _ in range(3)])["ops_per_s"]

        def measure() -> Sample:
            started.await_replay(standby)
            return _staleness(leader, standby.server, peak / 2)

        (runs,) = rig.in_turn({"standby": measure})
    p99 = runs["p99_us"] / 1000
    rows = [
        Row("transactions/s", runs["tps"], "the peak", peak),
        Row("p50, ms", runs["p50_us"] / 1000),
        Row("p99, ms", p99).aim("at most 50", p99 <= 50),
        Row("p99 of the worst run, ms", runs.worst("p99_us") / 1000),
    ]
    return Result(
        rows, f"At scale {SCALE}. The standby is asked every 5 ms, so the age includes the gap between commits."
    )
