"""Feeds rows to processes that answer each with a line once it is durable."""

import random
import time
from collections.abc import Callable

from ledger import Ledger
from rig import Failure, Process, Rig

# Between bursts of one to four rows.
PACE_S = 0.1


class Writer:
    def __init__(
        self,
        rig: Rig,
        ledger: Ledger,
        process: Process,
        *,
        encode: Callable[[str], str] = lambda row: row + "\n",
        answers_lsn: bool = False,
        prepare: Callable[[], object] = lambda: None,
    ) -> None:
        self.rig, self.ledger, self.process = rig, ledger, process
        self.encode, self.answers_lsn, self.prepare = encode, answers_lsn, prepare
        # A process that commits a row must have all that was acknowledged before that was sent.
        self.must_have = 0
        self.is_finishing = False
        self.thread = rig.spawn(self.feed)

    def feed(self) -> None:
        self.prepare()
        dice = random.Random(f"{self.rig.seed} {self.ledger.name}")
        while not self.is_finishing:
            keys, earlier = self.ledger.take(dice.randint(1, 4)), len(self.ledger)
            self.process.send("".join(self.encode(self.ledger.row(key)) for key in keys))
            for key in keys:
                answer = self.process.output.readline()
                if not answer.endswith("\n"):
                    return
                number = int(answer)
                self.ledger.acknowledge(key, number if self.answers_lsn else None)
                self.must_have = earlier
            time.sleep(PACE_S)

    def kill(self) -> None:
        self.process.stop()
        self.drain()

    def drain(self) -> None:
        self.rig.wait(f"the last answers of {self.process.name}", lambda: not self.thread.is_alive())

    def finish(self) -> None:
        self.is_finishing = True
        self.drain()
        self.process.may_end = True
        self.process.input.close()
        self.rig.wait(f"{self.process.name} to close", lambda: not self.process.is_alive())
        if self.process.child.returncode != 0:
            raise Failure(self.process.describe_end())


class Pair:
    """Two writers, of which one holds the lease and the other stands by."""

    def __init__(self, start: Callable[[int], Writer], was_deposed: Callable[[Process], bool]) -> None:
        self.start, self.was_deposed = start, was_deposed
        self.writers = [start(0), start(1)]

    def holder(self) -> int:
        return max((0, 1), key=lambda index: self.writers[index].must_have)

    def restart(self, index: int) -> None:
        self.writers[index] = self.start(index)

    def tend(self) -> None:
        """Does a supervisor's job. A holder may lose its lease to any stall, but must not end for another reason."""
        for index, writer in enumerate(self.writers):
            if not writer.process.is_alive():
                if not self.was_deposed(writer.process):
                    raise Failure(writer.process.describe_end())
                writer.drain()
                self.restart(index)

    def pause_holder(self) -> None:
        """It wakes only when the other one has committed."""
        holder = self.writers[self.holder()]

        def is_replaced() -> bool:
            self.tend()
            return self.writers[self.holder()] is not holder

        with holder.process.paused():
            holder.rig.wait(f"a successor of {holder.process.name}", is_replaced)

    def kill_both(self) -> None:
        self.tend()
        holder = self.holder()
        self.writers[1 - holder].kill()
        self.writers[holder].kill()


def was_fenced(process: Process) -> bool:
    return process.child.returncode == 5
