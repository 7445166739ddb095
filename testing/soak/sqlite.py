"""SQLite's own shell with the extension: a primary, a standby and a replica."""

import shutil
import time
from pathlib import Path

from ledger import lines
from load import Fault, Load
from rig import Failure, Process, Rig
from writer import Pair, Writer

# No constraint hides a row that comes twice.
SCHEMA = "PRAGMA journal_mode = WAL; CREATE TABLE t (k INTEGER, v TEXT); CREATE INDEX by_k ON t (k);"
SELECT = "SELECT k || char(9) || v FROM t;"


def insert(row: str) -> str:
    key, value = row.split("\t")
    return f"INSERT INTO t VALUES ({key}, '{value}');\n.print {key}\n"


def query(shell: Process, statement: str) -> str:
    shell.send(statement + "\n")
    answer: str = shell.output.readline()
    return answer.strip()


def was_deposed(shell: Process) -> bool:
    return shell.child.returncode == 1 and "is no longer the primary" in shell.log.read_text()


class Sqlite(Load):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig, "sqlite", ["sqlite"])
        self.files = [rig.root / f"sqlite-{index}" / "app.db" for index in (0, 1)]
        rig.run("sqlite", *self.shell(self.files[0], "primary"), SCHEMA)
        self.pair = Pair(self.start, was_deposed)
        self.replica = rig.start("sqlite-replica", *self.shell(rig.root / "sqlite-replica" / "app.db", "replica"))

    def shell(self, file: Path, role: str) -> list[str]:
        file.parent.mkdir(exist_ok=True)
        # The primary takes a snapshot, and trims, after half of `retain`.
        uri = f"file:{file}?vfs=btrlog&log=sqlite&role={role}&retain=30s"
        commands = [f".load {self.rig.bin}/libbtrlog_sqlite", f".open {uri}", ".timeout 60000"]
        return [
            "sqlite3",
            "-init",
            "/dev/null",
            "-bail",
            ":memory:",
            *(word for it in commands for word in ("-cmd", it)),
        ]

    def start(self, index: int) -> Writer:
        shell = self.rig.start(f"sqlite-{index}", *self.shell(self.files[index], "standby"), may_end=True)

        def stand_by() -> None:
            while query(shell, "PRAGMA btrlog_role;") == "replica":
                time.sleep(0.2)

        return Writer(self.rig, self.ledger, shell, encode=insert, prepare=stand_by)

    def compare(self, source: str, file: Path, count: int | None = None) -> None:
        """It reads a copy without the extension, so the file stays as its process has left it."""
        copy = shutil.copytree(file.parent, self.rig.root / "sqlite-copy", ignore=shutil.ignore_patterns("*-btrlog"))
        output = self.rig.run(
            "sqlite", "sqlite3", "-init", "/dev/null", copy / file.name, "PRAGMA integrity_check", SELECT
        )
        verdict, _, rows = output.partition("\n")
        if verdict != "ok":
            raise Failure(f"sqlite: {source} is damaged: {verdict}")
        self.ledger.compare(source, lines(rows), count)
        shutil.rmtree(copy)

    def faults(self) -> list[Fault]:
        return [self.kill_primary, self.lose_primary, self.pair.pause_holder, self.lose_both]

    def kill_primary(self, *, loses_disk: bool = False) -> None:
        holder = self.pair.holder()
        writer = self.pair.writers[holder]
        writer.kill()
        self.compare("a killed primary", self.files[holder], writer.must_have)
        if loses_disk:
            shutil.rmtree(self.files[holder].parent)
        self.pair.restart(holder)

    def lose_primary(self) -> None:
        self.kill_primary(loses_disk=True)

    def restore(self) -> None:
        for file in self.files:
            shutil.rmtree(file.parent)
            file.parent.mkdir()
        self.rig.call("sqlite", "restore", "sqlite", "--db", self.files[0])
        self.compare("a restore", self.files[0])

    def lose_both(self) -> None:
        self.pair.kill_both()
        self.restore()
        self.pair.restart(0)
        self.pair.restart(1)

    def await_replica(self) -> None:
        key, _ = self.ledger.acknowledged[-1]
        count = f"SELECT count(*) FROM t WHERE k = {key};"
        self.rig.wait("SQLite's replica", lambda: query(self.replica, count) == "1")

    def settle(self) -> None:
        self.await_progress(self.pair.tend)
        self.await_replica()

    def finish(self) -> None:
        self.pair.kill_both()
        holder = self.pair.holder()
        self.compare("the primary", self.files[holder], self.pair.writers[holder].must_have)
        self.restore()
        self.await_replica()
        self.replica.may_end = True
        self.ledger.compare("the replica", lines(self.replica.child.communicate(SELECT)[0]))
