"""Checks the guides. `.ci/check-guides` starts it, and it starts itself again for each story."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import links
import names
import sandbox
from pages import blocks, files, guides
from plan import NOT_RUN, STORIES
from shell import Shell
from steps import Failure, Named, Run
from story import follow

RUN = [step for steps in STORIES.values() for step in steps if isinstance(step, Run)]
# Each has up to three journals in memory.
STORIES_AT_ONCE = 5


def plan_problems() -> Iterator[str]:
    steps: list[Named] = [*RUN, *NOT_RUN]
    planned = set()
    for step in steps:
        try:
            planned.add(step.block())
        except (Failure, OSError) as failure:
            yield str(failure)
    for block in (block for page in guides() for block in blocks(page)):
        if block.is_shell and block not in planned:
            yield f"{block}: .ci/guides/plan.py neither runs this block, nor says why not"
    for step in NOT_RUN:
        if step.covered_by and step.covered_by not in files():
            yield f"{step.page}: `{step.fragment}` is left to {step.covered_by}, which is gone"


def print_omissions() -> None:
    for step in NOT_RUN:
        cover = f"see {step.covered_by}" if step.covered_by else "no check runs it"
        print(f"not run: {step.page}, the block with `{step.fragment}`: {step.reason}; {cover}")
    for run in RUN:
        for fragment, reason in run.without.items():
            print(f"not run: {run.page}, the line with `{fragment}`: {reason}")


def tell_inside(options: argparse.Namespace) -> int:
    shell = Shell(sandbox.furnish(options.binary, options.extension, options.counter), sandbox.OUTPUTS)
    try:
        follow(shell, STORIES[options.inside])
    except Failure as failure:
        print(f"{shell.transcript()}\n{failure}")
        return 1
    if options.verbose:
        print(shell.transcript())
    return 0


def tell(name: str) -> bool:
    began = time.monotonic()
    command = [*sandbox.UNSHARE, sys.executable, "-B", __file__, *sys.argv[1:], "--inside", name]
    told = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    verdict = "FAILED" if told.returncode else "ok"
    print(f"== {name}: {verdict} ({time.monotonic() - began:.0f} s)\n{told.stdout.decode()}", end="", flush=True)
    return told.returncode == 0


def existing(path: str) -> Path:
    if not Path(path).is_file():
        raise argparse.ArgumentTypeError(f"{path} is not a file")
    return Path(path).resolve()


def main() -> int:
    parser = argparse.ArgumentParser(prog=".ci/check-guides")
    parser.add_argument("binary", type=existing)
    parser.add_argument("extension", type=existing, help="libbtrlog_sqlite.so")
    parser.add_argument("counter", type=existing, help="the example of btrlog-slatedb")
    parser.add_argument("--only", action="append", choices=STORIES, help="run only this story")
    parser.add_argument("--verbose", action="store_true", help="show each command, and the end of its output")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("it needs root, to make namespaces")
    if options.inside:
        return tell_inside(options)

    with ThreadPoolExecutor(STORIES_AT_ONCE) as pool:
        told = pool.map(tell, options.only or STORIES)
        problems = [*plan_problems(), *names.problems(options.binary), *links.problems()]
        verdicts = list(told)
    if not options.only:
        print_omissions()
    for problem in problems:
        print(f"FAILED: {problem}")
    print(
        f"guides: {sum(verdicts)} of {len(verdicts)} stories passed, and {len(problems)} other problems were found;",
        f"the plan runs {len({(run.page, run.fragment) for run in RUN})} blocks, and leaves {len(NOT_RUN)} out",
    )
    return 0 if all(verdicts) and not problems else 1


if __name__ == "__main__":
    sys.exit(main())
