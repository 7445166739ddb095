"""Follows the steps of one story in a shell."""

import re

from commands import Command, split
from plan import SUBSTITUTIONS
from shell import Shell
from steps import Ends, Failure, Run, Step


def substituted(command: Command) -> Command:
    text = command.text
    for pattern, replacement in SUBSTITUTIONS:
        text = re.sub(pattern, replacement, text)
    return Command(text)


def entry(table: dict[str, str], command: Command) -> str | None:
    return next((value for fragment, value in table.items() if fragment in command.code), None)


def run_own(shell: Shell, block: str) -> None:
    for command in split(block):
        shell.run(substituted(Command(command.text.strip())))


def run_printed(shell: Shell, step: Run) -> None:
    commands = split(step.block().text)
    for fragment in (*step.until, *step.serves, *step.before, *step.without):
        if not any(fragment in command.code for command in commands):
            raise Failure(f"it has no command with `{fragment}`, which the plan names")
    for command in commands:
        if entry(step.without, command):
            continue
        run_own(shell, entry(step.before, command) or "")
        if awaited := entry(step.until, command):
            shell.stop(shell.serve(substituted(command), awaited))
        elif awaited := entry(step.serves, command):
            shell.serve(substituted(command), awaited)
        else:
            shell.run(substituted(command))


def await_end(shell: Shell, step: Ends) -> None:
    job = next((job for job in shell.jobs if step.fragment in job.command.code), None)
    if job is None:
        raise Failure(f"no background command has `{step.fragment}`")
    if (code := shell.wait(job)) != step.exit_code:
        raise Failure(f"exit {code}, not {step.exit_code}, from {job.command.code}")


def follow(shell: Shell, steps: list[Step]) -> None:
    for step in steps:
        if isinstance(step, str):
            run_own(shell, step)
        elif isinstance(step, Ends):
            await_end(shell, step)
        else:
            try:
                run_printed(shell, step)
            except Failure as failure:
                raise Failure(f"{step.block()}: {failure}") from None
    for job in shell.jobs:
        if not shell.is_running(job):
            raise Failure(f"exit {shell.wait(job)} from {job.command.code}, which should still run")
