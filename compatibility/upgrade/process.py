"""Child processes, and waiting for conditions."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

PATIENCE_SECONDS = 120

Command = Sequence[str | int | Path]


class Failure(Exception):
    pass


def demand(condition: object, complaint: str) -> None:
    if not condition:
        raise Failure(complaint)


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        demand(time.monotonic() < deadline, f"gave up waiting until {what}")
        time.sleep(0.02)


class Process:
    """Its output goes to files, which a failed drill leaves behind."""

    fatal_signal = signal.SIGKILL

    def __init__(self, command: Command, cwd: Path, variables: dict[str, str], stem: Path) -> None:
        words = [str(word) for word in command]
        self.title = f"`{' '.join(words)}` ({stem.name})"
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self._child = subprocess.Popen(
                words, cwd=cwd, env=variables, stdin=subprocess.PIPE, stdout=out, stderr=err, bufsize=0, process_group=0
            )
        assert self._child.stdin
        self.input = self._child.stdin
        self.pid = self._child.pid

    @property
    def output(self) -> str:
        return self._out.read_text(errors="replace")

    @property
    def lines(self) -> list[str]:
        """The whole ones."""
        return self.output.split("\n")[:-1]

    @property
    def errors(self) -> str:
        return self._err.read_text(errors="replace")

    @property
    def code(self) -> int | None:
        return self._child.poll()

    def describe(self) -> str:
        state = "still runs" if self.code is None else f"exited {self.code}"
        return f"{self.title} {state}: {self.errors[-800:].strip()}"

    def send(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def wait(self, *codes: int) -> "Process":
        """Without codes, any will do."""
        try:
            self._child.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            raise Failure(self.describe()) from None
        demand(not codes or self.code in codes, self.describe())
        return self

    def stop(self) -> None:
        self.send(signal.SIGTERM)
        self.wait(0)

    def kill(self) -> None:
        if self.code is None:
            os.killpg(self.pid, self.fatal_signal)
        self.wait()

    def await_output(self, count: int = 1) -> None:
        wait_until(lambda: self.code is not None or len(self.lines) >= count, f"{self.title} prints line {count}")
        demand(len(self.lines) >= count, self.describe())

    def demand_refusal(self) -> None:
        self.wait()
        demand(self.code != 0 and self.asks_for_upgrade, f"it does not ask for an upgrade: {self.describe()}")

    @property
    def asks_for_upgrade(self) -> bool:
        return "upgrade" in self.errors
