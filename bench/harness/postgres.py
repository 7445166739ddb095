"""PostgreSQL servers on loopback, all syncing, driven by pgbench."""

import contextlib
import math
import os
import pwd
import re
import secrets
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .process import Argument, BenchError, Process, find_program, free_ports, run
from .rig import Rig, Sample, summarise

SCALE = 50
SETTINGS = """
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
max_connections = 300
fsync = on
synchronous_commit = on
"""


def program(name: str) -> Path:
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda it: float(it.parent.name), reverse=True)
    return find_program(name, "postgresql", versions)


@dataclass
class Postgres:
    rig: Rig
    directory: Path
    variables: dict[str, str]
    user: int | None
    stack: contextlib.ExitStack
    processes: list[Process] = field(default_factory=list)

    def query(self, statement: str) -> str:
        return run([program("psql"), "-XAt", "--command", statement], self.variables).strip()

    def serve(self, port: int) -> Process:
        command: list[Argument] = [program("postgres"), "-D", self.directory / str(port), "-p", port]
        server = self.stack.enter_context(Process(command, user=self.user, stop_signal=signal.SIGQUIT))
        server.wait_until("it was ready", lambda: "ready to accept" in server.stderr())
        self.processes.append(server)
        return server

    def initialize(self) -> None:
        """Makes pgbench's tables."""
        run([program("pgbench"), "--initialize", "--quiet", "--scale", SCALE], self.variables)
        self.query("CHECKPOINT")

    def depend_on(self, names: str, standby: Process, count: int) -> None:
        """Returns once commits wait for that many standbys."""
        self.query(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        self.query("SELECT pg_reload_conf()")
        standbys = "SELECT count(*) FROM pg_stat_replication WHERE sync_state IN ('sync', 'quorum')"
        standby.wait_until("commits waited for it", lambda: self.query(standbys) == str(count), pause_s=0.2)

    def pgbench(self, clients: int, *arguments: Argument) -> Sample:
        # pgbench takes the time for connecting out of the run, though its figures leave it out.
        seconds, jobs = math.ceil(self.rig.seconds) + 1, min(clients, len(os.sched_getaffinity(0)))
        with self.rig.directory() as logs:
            command: list[Argument] = [program("pgbench"), "--no-vacuum", *arguments]
            command += ["--client", clients, "--jobs", jobs, "--time", seconds, "--log", "--log-prefix", logs / "log"]
            printed = run(command, self.variables)
            latencies = [int(line.split()[2]) for log in logs.iterdir() for line in log.read_text().splitlines()]
        rate = re.search(r"tps = ([\d.]+) \(without initial", printed)
        if rate is None:
            raise BenchError(f"pgbench, which must be of version 14 or later, gave no rate: {printed}")
        sample = {"ops_per_s": float(rate[1]), "in_flight": clients, "count": len(latencies)}
        return {**summarise(latencies, seconds), **sample, "version": self.query("SHOW server_version")}

    def append(self, in_flight: int) -> Sample:
        """Each connection commits a prepared insert of one row at a time, into a table without an index."""
        script = self.directory / "insert.sql"
        script.write_text(f"INSERT INTO log VALUES ('\\x{secrets.token_hex(128)}');\n")
        self.query("TRUNCATE log")
        sample = self.pgbench(in_flight, "--protocol", "prepared", "--file", script)
        if int(self.query("SELECT count(*) FROM log")) < sample["count"]:
            raise BenchError("pgbench did not make its inserts")
        return sample


@contextlib.contextmanager
def primary(rig: Rig) -> Iterator[Postgres]:
    (port,), password = free_ports(1), secrets.token_hex()
    variables = {"PGHOST": "127.0.0.1", "PGPORT": str(port), "PGUSER": "postgres", "PGPASSWORD": password}
    # The server refuses to run as root.
    user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None
    with rig.directory() as directory, contextlib.ExitStack() as stack:
        if user is not None:
            rig.work.chmod(0o711)
            os.chown(directory, user, -1)
        data, secret = directory / str(port), directory / "password"
        secret.write_text(password)
        secret.chmod(0o644)
        # SCRAM would take seconds for hundreds of connections.
        run([program("initdb"), "-D", data, "-U", "postgres", "-A", "md5", "--pwfile", secret], user=user)
        with (data / "postgresql.conf").open("a") as settings:
            settings.write(SETTINGS)
        started = Postgres(rig, directory, variables, user, stack)
        started.serve(port)
        started.query("CREATE TABLE log (record bytea)")
        yield started


@contextlib.contextmanager
def replicated(rig: Rig) -> Iterator[Postgres]:
    """With `ANY 1` of two standbys."""
    with primary(rig) as started:
        for port in free_ports(2):
            command: list[Argument] = [program("pg_basebackup"), "-D", started.directory / str(port), "-R", "-cfast"]
            run(command, started.variables, started.user)
            standby = started.serve(port)
        started.depend_on("ANY 1 (*)", standby, 2)
        yield started
