"""btrlog's nodes on loopback, and its benchmarks against them."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .process import Argument, Process, run
from .rig import Rig, Sample, fastest

DATAGRAM_SIZE = 1472


@dataclass
class Cluster:
    rig: Rig
    directory: Path
    variables: Mapping[str, str]
    nodes: dict[str, Process]
    # Comes before each command.
    launcher: Sequence[Argument] = ()

    def command(self, *arguments: Argument) -> list[Sample]:
        """Its JSON lines."""
        return [json.loads(line) for line in run([self.rig.binary, "--json", *arguments], self.variables).splitlines()]

    def start(self, *arguments: Argument) -> Process:
        command = [*self.launcher, self.rig.binary, "--json", "bench", *arguments, "--max-datagram", DATAGRAM_SIZE]
        return Process(command, self.variables)

    def bench(self, *arguments: Argument) -> Sample:
        with self.start(*arguments) as client:
            return self.report(client)

    def append(self, *arguments: Argument) -> Sample:
        return self.bench("append", "--duration", self.rig.seconds, *arguments)

    def peak(self) -> Sample:
        """The better of two closed loops on one log."""
        return fastest(self.append("--in-flight", count) for count in (256, 4096))

    def report(self, client: Process) -> Sample:
        sample: Sample = json.loads(client.finish())
        self.check()
        return sample

    def check(self) -> None:
        # A quorum hides a crash, and two nodes have more of the machine than three.
        for node in self.nodes.values():
            if not node.is_running():
                raise node.failure("node ended during the run")

    def kill(self, node_id: str) -> None:
        self.nodes.pop(node_id).stop()


def await_measuring(client: Process) -> float:
    client.wait_until("it began to measure", lambda: "measuring" in client.stderr())
    return time.monotonic()


def merge(general: Sequence[str], special: Sequence[str]) -> list[str]:
    """A node refuses an option that is given twice, so the case's own replaces the user's."""
    merged, is_replaced = list(special), False
    for argument in general:
        if argument.startswith("--"):
            is_replaced = argument.partition("=")[0] in special
        if not is_replaced:
            merged.append(argument)
    return merged


@contextlib.contextmanager
def cluster(
    rig: Rig,
    nodes: Sequence[Sequence[str]] = ((), (), ()),
    variables: Mapping[str, str] | None = None,
    launcher: Sequence[Argument] = (),
) -> Iterator[Cluster]:
    """Starts a node for each list of arguments, on a directory store unless `variables` name another."""
    with rig.directory() as directory, contextlib.ExitStack() as stack:
        variables = {"BTRLOG_STORE": str(directory / "store"), **(variables or {})}
        started = []
        for index, own in enumerate(nodes):
            command: list[Argument] = [*launcher, rig.binary, "--json", "node", "--dir", directory / f"node-{index}"]
            started.append(stack.enter_context(Process([*command, *merge(rig.node_arguments, own)], variables)))
        yield Cluster(
            rig, directory, variables, {json.loads(node.first_line())["node_id"]: node for node in started}, launcher
        )
