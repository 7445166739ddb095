"""One bash, which keeps its variables and jobs from one command to the next, as a reader's terminal does."""

import select
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from commands import Command, has
from sandbox import NOBODY
from steps import Failure

# Only a command that hangs gets this far.
PATIENCE = 60


@dataclass(frozen=True)
class Job:
    command: Command
    pid: int
    output: Path


def text_of(output: Path) -> str:
    return output.read_text(errors="replace") if output.exists() else ""


class Shell:
    def __init__(self, environment: dict[str, str], outputs: Path) -> None:
        self.outputs = outputs
        self.history: list[tuple[Command, Path]] = []
        self.jobs: list[Job] = []
        self.bash = subprocess.Popen(
            ["bash", "--norc"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            cwd=environment["HOME"],
            env=environment,
            user=NOBODY,
            group=NOBODY,
            extra_groups=[],
            start_new_session=True,
        )
        # With job control, each job is a process group.
        self.ask("set -o monitor -o nounset -o pipefail")

    def ask(self, script: str, answer: str = "$?") -> int:
        assert self.bash.stdin and self.bash.stdout
        self.bash.stdin.write(f"{script}\necho {answer}\n")
        self.bash.stdin.flush()
        if not select.select([self.bash.stdout], [], [], PATIENCE)[0]:
            raise Failure(f"no end after {PATIENCE} s")
        if not (line := self.bash.stdout.readline()):
            raise Failure("the shell has exited")
        return int(line)

    def record(self, command: Command) -> Path:
        output = self.outputs / str(len(self.history))
        self.history.append((command, output))
        return output

    def run(self, command: Command) -> None:
        output = self.record(command)
        script = f"{{ {command.text}\n}} >{output} 2>&1 </dev/null"
        if command.is_background:
            self.jobs.append(Job(command, self.ask(script, "$!"), output))
        elif (code := self.ask(script)) != command.exit_code:
            raise Failure(f"exit {code}, not {command.exit_code}")
        elif missing := command.missing_from(text_of(output)):
            raise Failure(f"it has not printed: {missing[0]}")

    def serve(self, command: Command, awaited: str) -> Job:
        output = self.record(command)
        # With the trap, the subshell outlasts its command when both are signalled.
        script = f"{{ trap : TERM; {command.text}\n}} >{output} 2>&1 </dev/null &"
        job = Job(command, self.ask(script, "$!"), output)
        self.jobs.append(job)
        deadline = time.monotonic() + PATIENCE
        while True:
            is_over = not self.is_running(job) or time.monotonic() > deadline
            if has(text_of(output), awaited):
                return job
            if is_over:
                raise Failure(f"it has not printed: {awaited}")
            time.sleep(0.05)

    def is_running(self, job: Job) -> bool:
        return self.ask(f"kill -0 {job.pid}") == 0

    def wait(self, job: Job) -> int:
        self.jobs.remove(job)
        return self.ask(f"wait {job.pid}")

    def stop(self, job: Job) -> None:
        self.ask(f"kill -TERM -- -{job.pid}")
        if (code := self.wait(job)) not in (0, 128 + 15):
            raise Failure(f"exit {code} after SIGTERM")

    def transcript(self) -> str:
        lines: list[str] = []
        for command, output in self.history:
            lines += [f"$ {command.text}", *(f"    {line}" for line in text_of(output).splitlines()[-12:])]
        return "\n".join(lines)
