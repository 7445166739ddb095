"""PostgreSQL with its bridge, backups that are pruned, and a standby that `pg send` feeds."""

import os
import shutil
import signal
from pathlib import Path

from ledger import lines
from load import Fault, Load
from rig import Failure, Process, Rig
from writer import Writer

# PostgreSQL does not run as root.
USER = "nobody" if os.geteuid() == 0 else None
SETTINGS = """
listen_addresses = ''
shared_buffers = 16MB
max_slot_wal_keep_size = 1GB
wal_retrieve_retry_interval = 500ms
"""


def program(name: str) -> Path:
    return Path(os.environ["BTRLOG_TEST_PG"]) / name


def insert(row: str) -> str:
    key, value = row.split("\t")
    return f"INSERT INTO t VALUES ({key}, '{value}');\n\\echo {key}\n"


class Machine:
    """A server and its bridge. On a standby, the bridge waits for a promotion."""

    def __init__(self, rig: Rig, number: int) -> None:
        # The port only names a socket in the soak's directory.
        self.rig, self.port = rig, 5000 + number
        self.data = rig.root / f"postgres-{number}"
        self.source = f"host={rig.root} port={self.port} user=postgres dbname=postgres"
        self.psql: list[str | Path] = [program("psql"), "-XqAt", "-F", "\t", "-v", "ON_ERROR_STOP=1", self.source]

    def start_server(self) -> None:
        command = (program("postgres"), "-D", self.data, "-p", str(self.port), "-k", self.rig.root)
        self.server: Process = self.rig.start(self.data.name, *command, user=USER)
        # A crash for the data, but one that leaves no backend behind.
        self.server.last_signal = signal.SIGQUIT
        is_ready = (program("pg_isready"), "-d", self.source)
        self.rig.wait(f"{self.data.name} to open", lambda: "accepting" in self.rig.attempt("isready", *is_ready)[1])

    def start_bridge(self) -> None:
        self.bridge = self.rig.start("pg-bridge", self.rig.btrlog, "pg", "stream", "pg", "--source", self.source)

    def query(self, statement: str) -> str:
        return self.rig.run("psql", *self.psql, "-c", statement)

    def lose(self) -> None:
        self.bridge.stop()
        self.server.stop()
        shutil.rmtree(self.data)


class Postgres(Load):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig, "postgresql", ["pg"])
        self.machines = 0
        self.primary = primary = Machine(rig, 0)
        rig.run("initdb", program("initdb"), "-NU", "postgres", "-k", "--wal-segsize=1", primary.data, user=USER)
        with (primary.data / "postgresql.conf").open("a") as settings:
            settings.write(SETTINGS)
        primary.start_server()
        # No constraint hides a row that comes twice.
        primary.query("CREATE TABLE t (k bigint, v text); CREATE INDEX ON t (k)")
        primary.query("ALTER SYSTEM SET synchronous_standby_names = 'btrlog'")
        primary.query("SELECT pg_reload_conf()")
        primary.start_bridge()
        self.connect()
        self.await_progress()
        self.back_up()
        self.sender = rig.free_address()
        rig.serve("pg-sender", "pg", "send", "pg", "--listen", self.sender, "--forget-after", "1min")
        self.standby = self.restore("--standby", "--sender", self.sender)

    def connect(self) -> None:
        self.client = Writer(self.rig, self.ledger, self.rig.start("pg-client", *self.primary.psql), encode=insert)

    def restore(self, *options: str) -> Machine:
        self.machines += 1
        machine = Machine(self.rig, self.machines)
        self.rig.call("pg", "restore", "pg", "--pgdata", machine.data, *options)
        machine.start_server()
        machine.start_bridge()
        return machine

    def compare(self, source: str, machine: Machine) -> None:
        count = len(self.ledger)
        self.ledger.compare(source, lines(machine.query("TABLE t")), count)

    def faults(self) -> list[Fault]:
        return [self.back_up, self.kill_bridge, self.crash_primary, self.lose_primary, self.fail_over, self.switch_over]

    def back_up(self) -> None:
        self.rig.call("pg", "backup", "pg", "--source", self.primary.source, "--keep", "1")

    def kill_bridge(self) -> None:
        self.primary.bridge.stop()
        self.primary.start_bridge()

    def crash_primary(self) -> None:
        self.client.process.may_end = True
        self.primary.server.stop()
        self.client.drain()
        self.primary.start_server()
        self.connect()

    def lose_machine(self) -> None:
        self.client.process.may_end = True
        self.primary.lose()
        self.client.drain()

    def lose_primary(self) -> None:
        self.lose_machine()
        self.primary = self.restore()
        self.compare("a restore", self.primary)
        self.connect()

    def promote(self) -> None:
        self.rig.call("pg", "promote", "pg", "--source", self.standby.source)

    def go_on_with_standby(self) -> None:
        self.primary = self.standby
        self.compare("a promoted standby", self.primary)
        self.connect()
        self.standby = self.restore("--standby", "--sender", self.sender)

    def fail_over(self) -> None:
        self.lose_machine()
        self.promote()
        self.go_on_with_standby()

    def switch_over(self) -> None:
        """The old primary takes commits until the promotion has fenced it."""
        bridge = self.primary.bridge
        bridge.may_end = True
        self.promote()
        self.rig.wait("the old bridge to be fenced", lambda: not bridge.is_alive())
        if bridge.child.returncode != 5:
            raise Failure(bridge.describe_end())
        self.lose_machine()
        self.go_on_with_standby()

    def await_standby(self) -> None:
        key, _ = self.ledger.acknowledged[-1]
        self.rig.wait("PostgreSQL's standby", lambda: self.standby.query(f"SELECT 1 FROM t WHERE k = {key}") != "")

    def settle(self) -> None:
        self.await_progress()
        self.await_standby()

    def finish(self) -> None:
        self.client.finish()
        self.compare("the primary", self.primary)
        self.await_standby()
        self.compare("the standby", self.standby)
        self.standby.lose()
        self.primary.lose()
        self.primary = self.restore()
        self.compare("a restore", self.primary)
        self.primary.lose()
