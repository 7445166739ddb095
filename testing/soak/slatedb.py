"""SlateDB with a log as its WAL. Its directory stands for its object store, so that is never deleted."""

from pathlib import Path

from ledger import lines
from load import Fault, Load
from rig import Rig
from writer import Writer


class SlateDb(Load):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig, "slatedb", ["slatedb/soak"])
        self.command: list[str | Path] = [rig.bin / "slatedb-lines", rig.store, rig.key, "soak", rig.root / "slatedb"]
        self.start()

    def start(self) -> None:
        self.writer = Writer(self.rig, self.ledger, self.rig.start("slatedb", *self.command))

    def compare(self) -> None:
        self.ledger.compare("a new process", lines(self.rig.run("slatedb-scan", *self.command, "scan")))

    def faults(self) -> list[Fault]:
        return [self.kill_writer]

    def kill_writer(self) -> None:
        self.writer.kill()
        self.compare()
        self.start()

    def settle(self) -> None:
        self.await_progress()

    def finish(self) -> None:
        self.writer.kill()
        self.compare()
