"""A PostgreSQL server with its bridge."""

import signal

from .builds import Version
from .load import Load
from .process import Command, Process, demand, wait_until
from .site import Site
from .subjects import Subject

SETTINGS = """
listen_addresses = ''
shared_buffers = 16MB
synchronous_standby_names = 'btrlog'
"""


class Postgres(Subject):
    bridge: Process

    def __init__(self, site: Site, name: str) -> None:
        super().__init__(site, name)
        self._directories = 0
        self.directory = self._fresh_directory()
        initdb = ["initdb", "--no-sync", "--wal-segsize=1", "--username=postgres", "--locale=C", self.directory]
        site.start(site.old, initdb).wait(0)
        with (site.folder / self.directory / "postgresql.conf").open("a") as file:
            file.write(SETTINGS)
        self.server = self.start_server(site.old, self.directory)
        self.query("SET synchronous_commit = local; CREATE TABLE t (data text)")

    def _fresh_directory(self) -> str:
        self._directories += 1
        return f"{self.name.replace('/', '-')}-{self._directories}"

    def _source(self, directory: str) -> str:
        return f"host={self.site.folder / directory}-socket user=postgres"

    def _psql(self, directory: str, *words: str) -> Command:
        return ["psql", "-XqAt", "--set=ON_ERROR_STOP=1", self._source(directory), *words]

    def query(self, text: str, directory: str | None = None) -> list[str]:
        return self.site.start(self.site.new, self._psql(directory or self.directory, "-c", text)).wait(0).lines

    def start_server(self, version: Version, directory: str) -> Process:
        socket = self.site.folder / f"{directory}-socket"
        socket.mkdir()
        server = self.site.start(version, ["postgres", "-D", directory, "-k", socket])
        # A server that is killed leaves its shared memory behind.
        server.fatal_signal = signal.SIGQUIT
        probe = self._psql(directory, "-c", "SELECT pg_is_in_recovery()")

        def is_open() -> bool:
            demand(server.code is None, server.describe())
            return self.site.start(version, probe).wait().lines == ["f"]

        wait_until(is_open, f"the server in {directory} has recovered")
        return server

    def pg(self, action: str, *words: str) -> list[str]:
        return ["pg", action, self.name, "--source", self._source(self.directory), *words]

    def stream(self, version: Version) -> None:
        self.bridge = self.site.start(version, [version.btrlog, *self.pg("stream")])
        self.bridge.await_output()

    def back_up(self, version: Version) -> str:
        return str(self.site.ask(version, *self.pg("backup"))["backup"])

    def slots(self) -> list[str]:
        return self.query("SELECT slot_name FROM pg_replication_slots")

    def position(self) -> str:
        return self.query("SELECT pg_current_wal_flush_lsn()")[0]

    def command(self, version: Version, evicts: bool) -> Command:
        return self._psql(self.directory)

    def line(self, writer: int, number: int) -> str:
        return f"INSERT INTO t VALUES ('{self.payload(writer, number)}');\n\\echo {number}"

    def write(self, version: Version, evicts: bool = False) -> Load:
        self.stream(version)
        return super().write(version)

    def _compare(self, directory: str, acknowledged: list[int]) -> None:
        rows = set(self.query("TABLE t", directory))
        for writer, (load, count) in enumerate(zip(self.loads, acknowledged, strict=True)):
            lost = [it for it in range(1, count + 1) if self.payload(writer, it) not in rows]
            demand(not lost, f"{directory} has lost {len(lost)} acknowledged commits: {lost[:10]}")
            rows -= {self.payload(writer, it + 1) for it in range(load.sent)}
        demand(not rows, f"{directory} has rows that nobody wrote")

    def check(self, version: Version, *options: str) -> None:
        """From the log alone, since the server has its commits in any case."""
        acknowledged, copy = [load.acknowledged for load in self.loads], self._fresh_directory()
        self.site.run(version, "pg", "restore", self.name, "--pgdata", copy, "--copy", *options, key=self.key)
        server = self.start_server(version, copy)
        self._compare(copy, acknowledged)
        server.kill()

    def lose_machine(self, version: Version, *options: str) -> None:
        """Restores into a new directory, whose server is left for the caller to start."""
        self.server.kill()
        self.bridge.kill()
        self.directory = self._fresh_directory()
        self.site.run(version, "pg", "restore", self.name, "--pgdata", self.directory, *options, key=self.key)
