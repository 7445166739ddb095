"""Feeds a writer, and keeps the drill's own account of what was sent and what was acknowledged."""

import random
import threading
import time
from collections.abc import Callable

from .process import Process, demand

IN_FLIGHT = 8
PAUSE_SECONDS = 0.02


def payload(seed: int, tag: str, number: int) -> str:
    """Now and then it is large enough for several datagrams, a chain's blob and a value beside the tree."""
    generator = random.Random(f"{seed} {tag} {number}")
    size = 35_000 if number % 37 == 0 else generator.randrange(400)
    return f"{tag}:{number}:{generator.randbytes(size).hex()}"


class Load:
    """The process answers its nth line of input with its nth line of output, once that is durable."""

    def __init__(self, process: Process, line: Callable[[int], str]) -> None:
        self.process, self.sent, self._line = process, 0, line
        self._is_ending = threading.Event()
        threading.Thread(target=self._feed, daemon=True).start()

    def _feed(self) -> None:
        with self.process.input as pipe:
            while not self._is_ending.is_set() and self.process.code is None:
                if self.sent - self.acknowledged < IN_FLIGHT:
                    self.sent += 1
                    rest = f"{self._line(self.sent)}\n".encode()
                    try:
                        while rest:
                            rest = rest[pipe.write(rest) :]
                    except BrokenPipeError:
                        return
                time.sleep(PAUSE_SECONDS)

    @property
    def acknowledged(self) -> int:
        return len(self.process.lines)

    def advance(self, count: int = 20) -> None:
        self.process.await_output(self.acknowledged + count)

    def end_input(self) -> None:
        self._is_ending.set()

    def finish(self) -> None:
        self.end_input()
        self.process.wait(0)
        demand(self.acknowledged == self.sent, f"{self.process.title} acknowledged {self.acknowledged} of {self.sent}")

    def kill(self) -> None:
        self.process.kill()
        self.end_input()


def advance(loads: list[Load], count: int = 20) -> None:
    for load, goal in [(load, load.acknowledged + count) for load in loads]:
        load.process.await_output(goal)
