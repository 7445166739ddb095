"""The key-value engine on a log: a primary, a standby and a replica."""

import shutil
import signal
from pathlib import Path

from ledger import lines
from load import Fault, Load
from rig import Failure, Rig
from writer import Pair, Writer, was_fenced


class Kv(Load):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig, "kv", ["kv"])
        self.homes = [rig.root / "kv-0", rig.root / "kv-1"]
        self.replica_home = rig.root / "kv-replica"
        rig.call(*self.on(self.homes[0]), "import")
        self.pair = Pair(self.start, was_fenced)
        self.replica, _ = rig.serve("kv-replica", *self.on(self.replica_home), "follow")

    def on(self, home: Path) -> list[str | Path]:
        # Small, so that pages are evicted and checkpoints happen.
        return ["kv", "--db", home, "--log", "kv", "--cache-size", "2MiB", "--checkpoint-size", "16KiB"]

    def start(self, index: int) -> Writer:
        command = (*self.on(self.homes[index]), "--standby", "import", "--acks")
        return Writer(self.rig, self.ledger, self.rig.start(f"kv-{index}", self.rig.btrlog, *command, may_end=True))

    def compare(self, source: str, home: Path) -> None:
        # A standby may go on committing meanwhile.
        count = len(self.ledger)
        self.ledger.compare(source, lines(self.rig.call(*self.on(home), "scan")), count)
        self.rig.call(*self.on(home), "check")

    def faults(self) -> list[Fault]:
        return [self.kill_primary, self.lose_primary, self.pair.pause_holder, self.lose_both]

    def kill_primary(self, *, loses_disk: bool = False) -> None:
        holder = self.pair.holder()
        self.pair.writers[holder].kill()
        self.compare("a killed primary", self.homes[holder])
        if loses_disk:
            shutil.rmtree(self.homes[holder])
        self.pair.restart(holder)

    def lose_primary(self) -> None:
        self.kill_primary(loses_disk=True)

    def restore(self) -> None:
        for home in self.homes:
            shutil.rmtree(home)
        self.rig.call(*self.on(self.homes[0]), "restore")
        self.compare("a restore", self.homes[0])

    def lose_both(self) -> None:
        self.pair.kill_both()
        self.restore()
        # The next restore starts from this, and the log is trimmed under the replica.
        self.rig.call(*self.on(self.homes[0]), "snapshot")
        self.pair.restart(0)
        self.pair.restart(1)

    def await_replica(self) -> None:
        """A live replica answers nobody. But a copy of its directory, read without the log, has its last checkpoint."""
        key, _ = self.ledger.acknowledged[-1]
        copy = self.rig.root / "kv-copy"

        def has_key() -> bool:
            self.pair.tend()
            with self.replica.paused():
                shutil.copytree(self.replica_home, copy)
            found = self.rig.call("kv", "--db", copy, "--without-log", "scan", "--from", str(key), "--to", str(key))
            shutil.rmtree(copy)
            return found != ""

        self.rig.wait("the engine's replica", has_key)

    def settle(self) -> None:
        self.await_progress(self.pair.tend)
        self.await_replica()

    def finish(self) -> None:
        self.pair.kill_both()
        self.compare("the primary", self.homes[self.pair.holder()])
        self.restore()
        if self.replica.stop(signal.SIGTERM) != 0:
            raise Failure(self.replica.describe_end())
        self.ledger.compare("the replica", lines(self.rig.call(*self.on(self.replica_home), "--replica", "scan")))
