"""Plain logs, each with a follower, a consumer and a retention."""

import base64
import json
from collections.abc import Iterable

from ledger import Rows
from load import Fault, Load
from rig import Failure, Rig
from writer import Pair, Writer, was_fenced


def records(lines: Iterable[str]) -> Iterable[tuple[str, int]]:
    for line in lines:
        if line.endswith("\n"):
            record = json.loads(line)
            yield base64.b64decode(record["data"]).decode(), record["lsn"]


def read(rig: Rig, log: str, *options: str) -> list[tuple[str, int]]:
    return list(records(rig.call("read", log, "--json", *options).splitlines(keepends=True)))


class Log(Load):
    def __init__(self, rig: Rig, name: str, settings: str) -> None:
        super().__init__(rig, name, [name])
        rig.call("create", name, *settings.split(), "--segment-size", "64KiB", "--retain-age", "5s")
        self.held = 1
        rig.call("hold", "set", name, "soak", "--at", "1")
        self.followed: list[tuple[str, int]] = []
        self.consumed: list[tuple[str, int]] = []
        self.follower = rig.start(f"{name}-follower", rig.btrlog, "read", name, "--follow", "--json")
        rig.spawn(lambda: self.followed.extend(records(self.follower.output)))

    def append(self, *options: str, may_end: bool = False) -> Writer:
        command = ("append", self.name, "--acks", *options)
        process = self.rig.start(f"{self.name}-writer", self.rig.btrlog, *command, may_end=may_end)
        return Writer(self.rig, self.ledger, process, answers_lsn=True)

    def catch_up(self) -> None:
        self.consumed += read(self.rig, self.name, "--consumer", "soak")
        self.rig.wait(f"the follower of {self.name}", lambda: len(self.followed) >= len(self.consumed))

    def consume(self) -> None:
        """Retention may take only what both readers had a round ago."""
        self.held = len(self.consumed) + 1
        self.rig.call("hold", "set", self.name, "soak", "--at", str(self.held))
        self.catch_up()

    def first_lsn(self) -> int:
        return int(self.rig.ask("info", self.name)[0]["first_lsn"])

    def compare_readers(self) -> None:
        self.catch_up()
        self.ledger.compare("the consumer", self.consumed)
        if self.followed != self.consumed or any(lsn != at for at, (_, lsn) in enumerate(self.consumed, 1)):
            raise Failure(f"{self.name}: the follower and the consumer differ, or have a gap")
        self.rig.wait(f"retention to trim {self.name}", lambda: self.first_lsn() > 1)
        kept: Rows = read(self.rig, self.name, "--from", str(self.held))
        self.ledger.compare("the log from its hold on", [*self.consumed[: self.held - 1], *kept])


class SimpleLog(Log):
    """Its writer is replaced by hand. In a chain, a second one appends beside it."""

    def __init__(self, rig: Rig, name: str, settings: str, *, is_mortal: bool = True) -> None:
        super().__init__(rig, name, settings)
        self.is_chain, self.is_mortal = "chain" in settings, is_mortal
        self.writers = [self.append() for _ in range(2 if self.is_chain else 1)]

    def faults(self) -> list[Fault]:
        return [self.kill_writer] if self.is_mortal else []

    def kill_writer(self) -> None:
        self.writers.pop().kill()
        self.writers.append(self.append() if self.is_chain else self.append("--take-over"))

    def settle(self) -> None:
        self.await_progress()
        self.consume()

    def finish(self) -> None:
        for writer in self.writers:
            writer.finish()
        self.compare_readers()


class StandbyLog(Log):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig, "standby", "--mode quorum")
        self.pair = Pair(lambda _: self.append("--standby", may_end=True), was_fenced)

    def faults(self) -> list[Fault]:
        return [self.kill_holder, self.pair.pause_holder]

    def kill_holder(self) -> None:
        holder = self.pair.holder()
        self.pair.writers[holder].kill()
        self.pair.restart(holder)

    def settle(self) -> None:
        self.await_progress(self.pair.tend)
        self.consume()

    def finish(self) -> None:
        self.pair.kill_both()
        self.rig.call("fence", self.name)
        self.compare_readers()
