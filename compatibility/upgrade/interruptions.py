"""Kills the new binary while it moves data to the new version, at one write to the disk after another."""

import itertools
import shutil
import signal
from collections.abc import Callable
from dataclasses import dataclass

from .process import Command, Process, demand, wait_until
from .site import Site
from .subjects import SMALL_SEGMENTS, Chain, KeyValue, Log, Subject

CALLS = (
    "fsync",
    "fdatasync",
    "pwrite64",
    "pwritev",
    "renameat",
    "renameat2",
    "rename",
    "linkat",
    "unlinkat",
    "ftruncate",
)


@dataclass(frozen=True)
class Migration:
    name: str
    folders: tuple[str, ...]
    command: Command
    with_release: Callable[[], None]
    """Goes back to the release, which must either have all the data or ask for an upgrade."""
    again: Callable[[], None]
    """Repeats the migration, and checks the data."""
    is_over: Callable[[Process], bool] = lambda process: False
    """For a command that does not exit."""


def _copy(site: Site, folders: tuple[str, ...], source: str, target: str) -> None:
    for folder in folders:
        shutil.rmtree(site.folder / target / folder, ignore_errors=True)
        shutil.copytree(site.folder / source / folder, site.folder / target / folder)


def _is_killed(site: Site, migration: Migration, call: str, count: int) -> bool:
    # strace counts for each thread, so the first to get that far is the one.
    strace = ["strace", "-f", "-o", "/dev/null", f"-etrace=?{call}", f"-einject=?{call}:signal=KILL:when={count}"]
    process = site.start(site.new, [*strace, *migration.command])
    process.input.close()
    wait_until(lambda: process.code is not None or migration.is_over(process), f"{process.title} ends")
    code = process.code
    process.kill()
    demand(code in (None, 0, -signal.SIGKILL), process.describe())
    return code == -signal.SIGKILL


def _interrupt(site: Site, migration: Migration) -> None:
    _copy(site, migration.folders, ".", "before")
    kills = 0
    for call in CALLS:
        for count in itertools.count(1):
            _copy(site, migration.folders, "before", ".")
            if not _is_killed(site, migration, call, count):
                break
            kills += 1
            if kills % 2:
                migration.with_release()
            migration.again()
    demand(kills, f"{migration.name} was never killed")
    print(f"  {migration.name}: killed at {kills} places", flush=True)
    _copy(site, migration.folders, "before", ".")


def _crash(subject: Subject) -> None:
    subject.write(subject.site.old).advance(150)
    subject.loads[-1].kill()


def _node(site: Site) -> Migration:
    """Its journal has the only copy."""
    site.start_nodes(site.old, 0)
    site.run(site.old, "create", "single", "--replicas", 1)
    log = Log(site, "single")
    _crash(log)
    site.nodes[0].kill()
    identity = site.node_id(0)

    def with_release() -> None:
        node = site.start(site.old, site.node_command(site.old, 0))
        wait_until(lambda: node.code is not None or node.lines, f"{node.title} starts or ends")
        demand(node.lines or node.asks_for_upgrade, node.describe())
        node.kill()

    def again() -> None:
        site.start_nodes(site.new, 0)
        demand(site.node_id(0) == identity, "the node has taken a new id")
        site.run(site.new, "fence", log.name)
        log.check(site.new)
        site.nodes[0].kill()

    def is_over(process: Process) -> bool:
        return bool(process.lines)

    # strace does not see the writes that go through io_uring.
    command = [*site.node_command(site.new, 0), "--io", "portable"]
    return Migration("a node's start", ("store", "node-0"), command, with_release, again, is_over)


def _takeover(log: Log, mode: str) -> Migration:
    site = log.site
    site.run(site.old, "create", log.name, "--mode", mode, *SMALL_SEGMENTS)
    _crash(log)

    def with_release() -> None:
        fence = site.attempt(site.old, "fence", log.name)
        demand(fence.code == 0 or fence.asks_for_upgrade, fence.describe())

    def again() -> None:
        site.run(site.new, "fence", log.name)
        log.check(site.new)

    command: Command = [site.new.btrlog, "fence", log.name]
    return Migration(f"a fence in mode {mode}", ("store",), command, with_release, again)


def _database(database: KeyValue, *words: str) -> Migration:
    site = database.site
    action = database.kv(*words)

    def with_release() -> None:
        scan = site.attempt(site.old, *database.kv("scan"))
        if not scan.asks_for_upgrade:
            database.compare(scan)

    def again() -> None:
        site.run(site.new, *action)
        database.check(site.new)

    name = f"`kv {words[0]}` on {'a log' if database.log else 'a local database'}"
    return Migration(name, ("store", database.directory), [site.new.btrlog, *action], with_release, again)


def migrations(site: Site) -> None:
    _interrupt(site, _takeover(Log(site, "bucket"), "bucket"))
    _interrupt(site, _takeover(Chain(site, "chain"), "chain"))
    local, primary = KeyValue(site, "local", is_on_log=False), KeyValue(site, "primary")
    _crash(local)
    _crash(primary)
    # The release would misread a commit to a named table.
    _interrupt(site, _database(local, "put", "--table", "new", "a", "b"))
    _interrupt(site, _database(local, "convert"))
    _interrupt(site, _database(primary, "snapshot", "--lease", "300ms"))
    _interrupt(site, _node(site))
