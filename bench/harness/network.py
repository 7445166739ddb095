"""A loopback network that nothing else on the machine uses."""

import contextlib
import os
from collections.abc import Iterator

from .process import Argument, BenchError, find_program, run


@contextlib.contextmanager
def namespace() -> Iterator[list[Argument]]:
    """Yields the words that run a command in a network of its own."""
    if os.geteuid() != 0:
        raise BenchError("this case makes a network namespace: run it as root")
    ip, name = find_program("ip", "iproute2"), f"btrlog-bench-{os.getpid()}"
    run([ip, "netns", "add", name])
    try:
        # A batch of datagrams would otherwise travel as one packet, and be lost all or none.
        run([ip, "-netns", name, "link", "set", "lo", "mtu", 1500, "gso_max_segs", 1, "up"])
        yield [ip, "netns", "exec", name]
    finally:
        run([ip, "netns", "delete", name])
