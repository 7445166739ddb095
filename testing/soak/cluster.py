"""Four nodes with a secret, and their faults."""

import random
import shutil
import time
from functools import partial

from load import Fault
from rig import Process, Rig

# Node 0 is paused but never killed, so that a leak has time to show.
MORTAL = [1, 2, 3]


class Cluster:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.dice = random.Random(f"{rig.seed} nodes")
        self.addresses = [rig.free_address() for _ in range(4)]
        self.nodes: dict[int, Process] = {}
        for index in range(4):
            self.start(index)

    def start(self, index: int) -> None:
        name = f"node-{index}"
        self.nodes[index], _ = self.rig.serve(
            *(name, "node", "--dir", self.rig.root / name, "--listen", self.addresses[index]),
            *("--secret", self.rig.secret, "--journal-size", "64M", "--threads", "1", "--flush-age", "20s"),
        )

    def faults(self) -> list[Fault]:
        return [self.kill_one, self.kill_three, self.pause_one, self.pause_all, self.wipe_one]

    def kill(self, count: int) -> None:
        victims = self.dice.sample(MORTAL, count)
        for index in victims:
            self.nodes[index].stop()
        time.sleep(self.dice.uniform(0, 4))
        for index in victims:
            self.start(index)

    def kill_one(self) -> None:
        self.kill(1)

    def kill_three(self) -> None:
        self.kill(3)

    def pause_one(self) -> None:
        self.nodes[self.dice.randrange(4)].pause(self.dice.uniform(1, 5))

    def pause_all(self) -> None:
        self.rig.together([partial(node.pause, self.dice.uniform(1, 5)) for node in self.nodes.values()])

    def wipe_one(self) -> None:
        """A log survives one lost disk. `forget` returns once none depends on it, so the next may go after that."""
        index = self.dice.choice(MORTAL)
        self.nodes[index].stop()
        shutil.rmtree(self.rig.root / f"node-{index}")
        time.sleep(self.dice.uniform(0, 4))
        self.rig.call("forget", self.addresses[index], "--key", self.rig.secret)
        self.start(index)
