"""Child processes. Every wait has a deadline, and every process ends with its `with` block or with this program."""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

PATIENCE_S = 900.0
PR_SET_PDEATHSIG = 1
LIBC = ctypes.CDLL(None)

Argument = str | int | float | Path


class BenchError(Exception):
    """A case cannot be measured."""


def find_program(name: str, package: str, directories: Sequence[Path] = ()) -> Path:
    found = shutil.which(name, path=os.pathsep.join([*map(str, directories), *os.get_exec_path()]))
    if found is None:
        raise BenchError(f"{name} was not found: install it, on Debian from the package {package}")
    return Path(found)


def free_ports(count: int, kind: socket.SocketKind = socket.SOCK_STREAM) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket(type=kind)) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))


class Process:
    """It inherits no variable but PATH, so that no setting or credential of the user's steers it elsewhere."""

    def __init__(
        self,
        command: Sequence[Argument],
        variables: Mapping[str, str] | None = None,
        user: int | None = None,
        stop_signal: signal.Signals = signal.SIGKILL,
    ) -> None:
        self.name = Path(str(command[0])).name
        self._stop_signal = stop_signal
        # Files, because a full pipe would stall the process.
        self._stdout, self._stderr = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        try:
            self._child = subprocess.Popen(
                [str(argument) for argument in command],
                stdin=subprocess.PIPE,
                stdout=self._stdout,
                stderr=self._stderr,
                env={"PATH": os.environ.get("PATH", os.defpath), **(variables or {})},
                cwd="/",
                user=user,
                start_new_session=True,
                preexec_fn=lambda: LIBC.prctl(PR_SET_PDEATHSIG, int(stop_signal)),
            )
        except OSError as error:
            raise BenchError(f"{command[0]} cannot be started: {error}") from error
        self.pid = self._child.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._stdout.close()
        self._stderr.close()

    def stop(self) -> None:
        self.end_input()
        for number in (self._stop_signal, signal.SIGKILL):
            # Until it has been waited for, its id cannot pass to another process.
            if self._child.returncode is None:
                os.killpg(self.pid, number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._child.wait(30)

    def kill(self, number: signal.Signals) -> None:
        """To its whole group."""
        if self.is_running():
            os.killpg(self.pid, number)

    def fileno(self) -> int:
        """Its stdin, for `select`."""
        assert self._child.stdin
        return self._child.stdin.fileno()

    def send(self, data: bytes) -> None:
        """For up to 4 KiB, which a pipe takes whole."""
        try:
            os.write(self.fileno(), data)
        except BrokenPipeError:
            raise self.failure("has ended") from None

    def offer(self, data: memoryview) -> int:
        """Writes as much as its stdin takes without waiting."""
        os.set_blocking(self.fileno(), False)
        try:
            return os.write(self.fileno(), data)
        except BlockingIOError:
            return 0

    def end_input(self) -> None:
        if self._child.stdin:
            self._child.stdin.close()

    def is_running(self) -> bool:
        return self._child.poll() is None

    def stdout(self) -> str:
        return _read(self._stdout.fileno())

    def stderr(self) -> str:
        return _read(self._stderr.fileno())

    def failure(self, what: str) -> BenchError:
        return BenchError(f"{self.name} {what}: {self.stderr()[-2000:].strip()}")

    def wait_until(
        self, what: str, is_so: Callable[[], object], pause_s: float = 0.01, patience_s: float = PATIENCE_S
    ) -> None:
        deadline = time.monotonic() + patience_s
        while not is_so():
            if not self.is_running() and not is_so():
                raise self.failure(f"ended before {what}")
            if time.monotonic() > deadline:
                raise self.failure(f"took over {patience_s:.0f} s until {what}")
            time.sleep(pause_s)

    def first_line(self) -> str:
        self.wait_until("it was ready", lambda: "\n" in self.stdout())
        return self.stdout().splitlines()[0]

    def finish(self, expected_s: float = 0.0) -> str:
        """Waits for a successful exit, and returns stdout."""
        try:
            code = self._child.wait(expected_s + PATIENCE_S)
        except subprocess.TimeoutExpired:
            raise self.failure("did not finish") from None
        if code != 0:
            raise self.failure(f"exited with {code}")
        return self.stdout()

    def memory(self, field: str = "VmRSS") -> int:
        """In bytes; 0 once it has exited. VmHWM is the peak."""
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))

    def threads(self) -> list[str]:
        """Their names."""
        names = []
        for task in Path(f"/proc/{self.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                names.append((task / "comm").read_text().strip())
        return names

    def peak(self, gauge: Callable[["Process"], int]) -> int:
        """Reads it again and again until the process has ended."""
        readings = [0]

        def has_ended() -> bool:
            is_running = self.is_running()
            if is_running:
                readings.append(gauge(self))
            return not is_running

        self.wait_until("it finished", has_ended)
        return max(readings)

    def cpu_s(self) -> float:
        """To the nanosecond, where /proc counts only ticks."""
        clock = ctypes.c_int()
        if LIBC.clock_getcpuclockid(self.pid, ctypes.byref(clock)) != 0:
            raise self.failure("has no CPU clock")
        return time.clock_gettime(clock.value)


def _read(descriptor: int) -> str:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def run(command: Sequence[Argument], variables: Mapping[str, str] | None = None, user: int | None = None) -> str:
    with Process(command, variables, user) as process:
        return process.finish()
