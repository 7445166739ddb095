"""A writer in C, whose rows are batches of two records."""

from pathlib import Path

from load import Fault, Load
from logs import read
from rig import Failure, Rig
from writer import Writer

HERE = Path(__file__).absolute().parent


class CWriter(Load):
    def __init__(self, rig: Rig, library: Path) -> None:
        super().__init__(rig, "c", ["c"])
        self.program = rig.bin / "c-writer"
        rig.run(
            *("cc", "cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-I", HERE / "../../crates/btrlog-c/include"),
            *("-o", self.program, HERE / "c_writer.c", library, "-lpthread", "-ldl", "-lm"),
        )
        rig.call("create", "c", "--mode", "quorum")
        self.start()

    def start(self) -> None:
        process = self.rig.start("c-writer", self.program, self.rig.store, "c", f"key_file={self.rig.key}")
        self.writer = Writer(self.rig, self.ledger, process, answers_lsn=True)

    def faults(self) -> list[Fault]:
        return [self.kill_writer]

    def kill_writer(self) -> None:
        self.writer.kill()
        self.start()

    def settle(self) -> None:
        self.await_progress()

    def finish(self) -> None:
        self.writer.finish()
        records = read(self.rig, "c")
        if len(records) % 2:
            raise Failure("c: the log has half of a batch")
        batches = zip(records[::2], records[1::2], strict=True)
        self.ledger.compare("the log", [(key + rest, lsn) for (key, _), (rest, lsn) in batches])
