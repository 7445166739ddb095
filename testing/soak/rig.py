"""The soak's directory and processes. A failure on any thread ends the waits on all of them."""

import json
import os
import signal
import socket
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# Only a hang takes this long, even on a busy machine.
PATIENCE_S = 150
Command = Sequence[str | Path]


class Failure(Exception):
    pass


class Process:
    """Has pipes for stdin and stdout. Its stderr goes to a file."""

    def __init__(self, name: str, command: Command, log: Path, env: dict[str, str], user: str | None) -> None:
        self.name, self.log = name, log
        # Whether its end is no surprise.
        self.may_end = False
        self.last_signal = signal.SIGKILL
        with log.open("w") as errors:
            print(time.strftime("%T"), *command, file=errors, flush=True)
            pipe = subprocess.PIPE
            self.child = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=errors, env=env, user=user, cwd=log.parent, text=True
            )
        assert self.child.stdin and self.child.stdout
        self.input, self.output = self.child.stdin, self.child.stdout

    def send(self, text: str) -> None:
        # Unbuffered, so that nothing is left to flush to a dead process.
        data = text.encode()
        try:
            while data:
                data = data[os.write(self.input.fileno(), data) :]
        except BrokenPipeError:
            pass

    def is_alive(self) -> bool:
        return self.child.poll() is None

    def stop(self, how: signal.Signals | None = None) -> int:
        self.may_end = True
        self.child.send_signal(how or self.last_signal)
        return self.child.wait(PATIENCE_S)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.child.send_signal(signal.SIGSTOP)
        # The signal takes a moment to stop all its threads.
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
        self.child.send_signal(signal.SIGCONT)

    def pause(self, seconds: float) -> None:
        with self.paused():
            time.sleep(seconds)

    def describe_end(self) -> str:
        last = "\n".join(self.log.read_text().splitlines()[-5:])
        return f"{self.name} exited with {self.child.returncode}; {self.log} ends:\n{last}"


class Rig:
    def __init__(self, root: Path, seed: int) -> None:
        self.root, self.seed = root, seed
        self.bin, self.logs, self.store = root / "bin", root / "stderr", root / "store"
        self.secret, self.key = root / "secret", root / "key"
        self.btrlog = self.bin / "btrlog"
        self.logs.mkdir()
        # None of the developer's settings may send this to a real bucket or server.
        self.env = {"PATH": os.environ["PATH"], "BTRLOG_STORE": str(self.store), "BTRLOG_KEY_FILE": str(self.key)}
        # Each of glibc's arenas keeps freed memory, and new threads take them in turn, which would look like a leak.
        self.env["MALLOC_ARENA_MAX"] = "1"
        self.processes: list[Process] = []
        self.failure: str | None = None
        self.lock = threading.Lock()
        self.started = 0
        self.port = 10_000 + os.getpid() % 200 * 100

    def start(self, name: str, *command: str | Path, user: str | None = None, may_end: bool = False) -> Process:
        with self.lock:
            if self.failure:
                raise Failure(self.failure)
            self.started += 1
            process = Process(name, command, self.logs / f"{self.started:05}-{name}", self.env, user)
            process.may_end = may_end
            self.processes = [it for it in self.processes if it.is_alive() or not it.may_end] + [process]
            return process

    def attempt(self, name: str, *command: str | Path, user: str | None = None) -> tuple[Process, str]:
        process = self.start(name, *command, user=user, may_end=True)
        try:
            return process, process.child.communicate(timeout=PATIENCE_S)[0]
        except subprocess.TimeoutExpired:
            raise Failure(f"{name} hangs; see {process.log}") from None

    def run(self, name: str, *command: str | Path, user: str | None = None) -> str:
        process, output = self.attempt(name, *command, user=user)
        if process.child.returncode != 0:
            raise Failure(f"{process.describe_end()}\n{output[-1000:]}")
        return output

    def call(self, *arguments: str | Path) -> str:
        return self.run(str(arguments[0]), self.btrlog, *arguments)

    def ask(self, *arguments: str | Path) -> list[Any]:
        return [json.loads(line) for line in self.call(*arguments, "--json").splitlines()]

    def serve(self, name: str, *arguments: str | Path) -> tuple[Process, Any]:
        """Starts a command that says when it is ready, and gives what it has said."""
        process = self.start(name, self.btrlog, "--json", *arguments)
        lines: list[str] = []
        self.spawn(lambda: lines.extend(process.output))
        self.wait(f"{name} to be ready", lambda: bool(lines))
        return process, json.loads(lines[0])

    def free_address(self) -> str:
        """It is below the ephemeral ports, so that no client takes it while its server is down."""
        while True:
            self.port += 1
            with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
                try:
                    tcp.bind(("127.0.0.1", self.port))
                    udp.bind(("127.0.0.1", self.port))
                except OSError:
                    continue
            return f"127.0.0.1:{self.port}"

    def spawn(self, work: Callable[[], object]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self.fail(error)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def fail(self, error: BaseException) -> None:
        text = str(error) if isinstance(error, Failure) else "".join(traceback.format_exception(error))
        with self.lock:
            self.failure = self.failure or text

    def check(self) -> None:
        if self.failure:
            raise Failure(self.failure)
        for process in self.processes:
            if not process.is_alive() and not process.may_end:
                raise Failure(process.describe_end())

    def wait(self, what: str, is_done: Callable[[], bool], seconds: float = PATIENCE_S) -> None:
        began = time.monotonic()
        while not is_done():
            self.check()
            waited = time.monotonic() - began
            if waited > seconds:
                raise Failure(f"waited {seconds} s in vain for {what}")
            time.sleep(min(0.05 + waited / 10, 0.5))
        self.check()

    def together(self, tasks: Sequence[Callable[[], object]]) -> None:
        threads = [self.spawn(task) for task in tasks]
        # A task has several steps, and each of those names itself if it hangs.
        self.wait("the tasks of a round", lambda: not any(it.is_alive() for it in threads), 4 * PATIENCE_S)

    def check_for_panics(self) -> None:
        for log in sorted(self.logs.iterdir()):
            for line in log.read_text(errors="replace").splitlines():
                if "panicked" in line or "PANIC" in line:
                    raise Failure(f"{log}: {line}")

    def end_all(self) -> None:
        self.fail(Failure("the soak has ended"))
        for process in reversed(self.processes):
            process.stop()
