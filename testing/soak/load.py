"""What the rounds ask of each integration."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable

from ledger import Ledger
from rig import Rig

Fault = Callable[[], None]


class Load(ABC):
    def __init__(self, rig: Rig, name: str, logs: list[str]) -> None:
        self.rig, self.name, self.logs = rig, name, logs
        self.ledger = Ledger(name, rig.seed)
        self.dice = random.Random(f"{rig.seed} faults of {name}")

    @abstractmethod
    def faults(self) -> list[Fault]:
        """Each one also does what an operator would do about it."""

    @abstractmethod
    def settle(self) -> None:
        """After a round: demands progress of writers and readers, and does the chores."""

    @abstractmethod
    def finish(self) -> None:
        """Stops writing, and compares every copy with the ledger."""

    def await_progress(self, tend: Callable[[], None] = lambda: None) -> None:
        sent = self.ledger.sent

        def has_new_row() -> bool:
            tend()
            return any(key >= sent for key, _ in self.ledger.acknowledged[-1:])

        self.rig.wait(f"{self.name} to commit again", has_new_row)
