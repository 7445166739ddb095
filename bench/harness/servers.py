"""Object stores on loopback. Each yields the variables that point btrlog at it."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence

from .process import Argument, BenchError, Process
from .rig import ROOT, Rig

# Prints the bucket's variables, and keeps the server up until its stdin closes.
HOLD = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"


@contextlib.contextmanager
def minio(rig: Rig) -> Iterator[dict[str, str]]:
    with pausable_minio(rig) as (variables, _):
        yield variables


@contextlib.contextmanager
def _paused(server: Process) -> Iterator[None]:
    server.kill(signal.SIGSTOP)
    try:
        yield
    finally:
        server.kill(signal.SIGCONT)


@contextlib.contextmanager
def pausable_minio(rig: Rig) -> Iterator[tuple[dict[str, str], Callable[[], contextlib.AbstractContextManager[None]]]]:
    """Also yields a way to have it answer nothing for the length of a `with` block."""
    # With these, the script finds or installs the server.
    passed = {name: os.environ[name] for name in ("HOME", "XDG_CACHE_HOME", "MINIO") if name in os.environ}
    command = [str(ROOT / ".ci/with-minio"), sys.executable, "-c", HOLD]
    with (
        rig.directory() as directory,
        Process(command, {**passed, "TMPDIR": str(directory)}, stop_signal=signal.SIGTERM) as server,
    ):
        printed = json.loads(server.first_line())
        variables = {name: value for name, value in printed.items() if name.startswith("AWS_")}
        yield {**variables, "BTRLOG_STORE": printed["BTRLOG_TEST_S3"]}, lambda: _paused(server)


@contextlib.contextmanager
def _mock(
    rig: Rig, *arguments: Argument, launcher: Sequence[Argument] = ()
) -> Iterator[tuple[dict[str, str], Process]]:
    program = rig.binary.parent / "examples/latency-store"
    if not program.exists():
        raise BenchError(f"{program} is missing: make it with `cargo build --example latency-store`, or drop --binary")
    with Process([*launcher, program, *arguments]) as server:
        keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        yield {**keys, "AWS_ENDPOINT_URL": server.first_line(), "BTRLOG_STORE": "s3://bench"}, server


@contextlib.contextmanager
def simulated(rig: Rig, latency: str, seed: int) -> Iterator[dict[str, str]]:
    """The mock, which keeps objects in memory and delays each answer."""
    with _mock(rig, "--latency", latency, "--seed", seed) as (variables, _):
        yield variables


@contextlib.contextmanager
def counting(rig: Rig, launcher: Sequence[Argument]) -> Iterator[tuple[dict[str, str], Callable[[], int]]]:
    """The mock without delays, and a way to ask it how many requests it has had."""
    with _mock(rig, "--count", launcher=launcher) as (variables, server):

        def requests() -> int:
            lines = server.stdout().count("\n")
            server.send(b"\n")
            server.wait_until("it had counted", lambda: server.stdout().count("\n") > lines, 0.001)
            return int(server.stdout().split()[-1])

        yield variables, requests
