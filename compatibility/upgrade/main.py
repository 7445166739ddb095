"""Runs the drills, each in a process and a folder of its own."""

import argparse
import os
import pwd
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import builds, code_examples, interruptions, leftovers, shell_examples, steps, without_nodes
from .builds import Version
from .process import Failure
from .site import Site

RELEASE = "fa188f4"

DRILLS: dict[str, Callable[[Site], None]] = {
    "steps": steps.as_written,
    "crash": steps.after_a_crash,
    "restore": steps.during_a_restore,
    "writers": leftovers.writers_run_on,
    "sleepers": leftovers.writers_sleep,
    "one-node": leftovers.one_node,
    "most-nodes": partial(leftovers.most_nodes, has_secret=True),
    "most-nodes-clear": partial(leftovers.most_nodes, has_secret=False),
    "commands": leftovers.commands_come_first,
    "no-nodes": without_nodes.log_by_log,
    "interruptions": interruptions.migrations,
    "rust": code_examples.rust,
    "c": code_examples.c,
    "shell": shell_examples.commands,
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="compatibility/check-upgrade",
        description="Upgrades a cluster of the last release under load, makes the usual mistakes, and runs the "
        "release's examples on the new code. Run it under .ci/with-postgres. It needs strace and pkg-config.",
    )
    parser.add_argument("drills", nargs="*", metavar="DRILL", help=f"by default all: {', '.join(DRILLS)}")
    parser.add_argument("--release", default=RELEASE, metavar="COMMIT", help="default: %(default)s")
    parser.add_argument("--new", default="HEAD", metavar="COMMIT", help="default: %(default)s")
    parser.add_argument(
        "--release-build",
        type=Path,
        metavar="DIR",
        help="the release's target/debug, after `cargo build --workspace --bins --lib --examples`",
    )
    parser.add_argument("--new-binary", type=Path, metavar="FILE", help="a `btrlog` of the new code that is built")
    parser.add_argument("--builds", type=Path, metavar="DIR", help="keep the builds here, for the next run")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32), help="fixes the data, not the timing")
    arguments = parser.parse_args()
    if unknown := set(arguments.drills) - set(DRILLS):
        parser.error(f"there is no drill {', '.join(unknown)}")
    if "BTRLOG_TEST_PG" not in os.environ:
        parser.error("run this under .ci/with-postgres")
    if missing := [tool for tool in ("strace", "pkg-config", "cc") if not shutil.which(tool)]:
        parser.error(f"install {' and '.join(missing)}")
    return arguments


def _drill(name: str, old: Version, new: Version, seed: int) -> bool:
    if os.geteuid() == 0:
        # PostgreSQL refuses root, and its recovery reads the store.
        nobody = pwd.getpwnam("nobody")
        os.setgroups([])
        os.setgid(nobody.pw_gid)
        os.setuid(nobody.pw_uid)
    site, began = Site(Path(tempfile.mkdtemp(prefix="btrlog-drill.")), old, new, seed), time.monotonic()
    try:
        DRILLS[name](site)
    except Exception as error:
        traceback.print_tb(error.__traceback__) if isinstance(error, Failure) else traceback.print_exc()
        print(f"FAILED {name}: {error}\nIts files are in {site.folder}", flush=True)
        return False
    finally:
        site.close()
    shutil.rmtree(site.folder)
    print(f"ok {name} ({time.monotonic() - began:.0f} s)", flush=True)
    return True


def _passes(name: str, old: Version, new: Version, seed: int) -> bool:
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    has_passed = False
    try:
        has_passed = _drill(name, old, new, seed)
    finally:
        os._exit(0 if has_passed else 1)


def main() -> int:
    arguments = _arguments()
    # So that the processes of a drill end with it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="btrlog-builds.") as scratch:
        os.chmod(scratch, 0o755)
        folder = (arguments.builds or Path(scratch)).resolve()
        built, binary = (it and it.resolve() for it in (arguments.release_build, arguments.new_binary))
        old = builds.release(arguments.release, built, folder)
        new = builds.successor(arguments.new, binary, old, folder)
        print(f"seed {arguments.seed}", flush=True)
        failed = [name for name in arguments.drills or DRILLS if not _passes(name, old, new, arguments.seed)]
    if failed:
        print(f"failed: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0
