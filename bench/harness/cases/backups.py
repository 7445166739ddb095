"""PostgreSQL's base backups, and recovery from them."""

import os
import shutil
import signal
import time
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from ..cluster import cluster
from ..postgres import Postgres, primary, program
from ..process import Argument, BenchError, Process, find_program, free_ports, run
from ..rig import Rig, Sample
from ..servers import simulated
from ..table import MIB, Result, Row

SCALE = 50
RECOVERY_SCALE = 20
PAGE_SIZE = 8192
RELATIONS = "base/*/[0-9]*"
# One row in four changes in each of these ranges. With the new rows and the index, that is 1% of the pages.
RANGES = 5
RANGE_ROWS = 7_700


def _stream(server: Postgres, binary: Path, variables: Mapping[str, str]) -> Callable[..., str]:
    """Starts a bridge, and returns a way to run the other `pg` commands."""
    both = {**server.variables, **variables}
    server.depend_on(
        "btrlog", server.stack.enter_context(Process([binary, "pg", "stream", "db", "--source", ""], both)), 1
    )
    return lambda command, *arguments: run([binary, "pg", command, "db", *arguments], both)


def _size(directory: Path, pattern: str = "**/*") -> int:
    return sum(path.stat().st_size for path in directory.glob(pattern) if path.is_file())


def _timed(action: Callable[[], object]) -> float:
    os.sync()
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _pages(data: Path) -> set[tuple[Path, int, int]]:
    """Each page of each table and index, with its checksum."""
    found = set()
    for path in data.glob(RELATIONS):
        with path.open("rb") as file:
            pages = iter(partial(file.read, PAGE_SIZE), b"")
            found |= {(path, number, zlib.crc32(page)) for number, page in enumerate(pages)}
    return found


def _change(server: Postgres, data: Path) -> float:
    """Returns the share of the pages that have changed."""
    before = _pages(data)
    for first in range(1, SCALE * 100_000, SCALE * 100_000 // RANGES):
        rows = f"aid BETWEEN {first} AND {first + RANGE_ROWS} AND aid % 4 = 0"
        server.query(f"UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE {rows}")
    server.query("CHECKPOINT")
    after = _pages(data)
    return len(after - before) / len(after)


def backup(rig: Rig) -> Result:
    """`pg backup` and `pg restore` against pgBackRest with zstd, and a backup after 1% of the pages have changed."""
    pgbackrest, cores = find_program("pgbackrest", "pgbackrest"), len(os.sched_getaffinity(0))
    with cluster(rig) as nodes, primary(rig) as server:
        run([program("pgbench"), "--initialize", "--quiet", "--scale", SCALE], server.variables)
        # Or it would change pages of its own accord.
        server.query("ALTER SYSTEM SET autovacuum = off")
        server.query("CHECKPOINT")
        pg = _stream(server, rig.binary, nodes.variables)
        data, repository, restored = (server.directory / it for it in (server.variables["PGPORT"], "repo", "restored"))
        common: list[Argument] = ["--no-config", "--stanza=db", f"--repo1-path={repository}", "--log-level-file=off"]
        common += [f"--lock-path={server.directory / 'locks'}"]
        source = [f"--pg1-path={data}", f"--pg1-port={server.variables['PGPORT']}", "--pg1-user=postgres"]

        def theirs(*arguments: Argument) -> str:
            variables = {**server.variables, "PGBACKREST_SPOOL_PATH": str(server.directory / "spool")}
            return run([pgbackrest, *common, *arguments], variables, server.user)

        def measure(store: Path, back_up: Callable[[], object], restore: Callable[[], object]) -> Sample:
            before = _size(store)
            sample = {"backup_s": _timed(back_up), "bytes": _size(store) - before, "restore_s": _timed(restore)}
            if _size(restored, RELATIONS) != _size(data, RELATIONS):
                raise BenchError("a restore lacks files")
            shutil.rmtree(restored)
            return sample

        theirs("stanza-create", *source)
        # Bundles are its quickest way with small files. Without its archive check, it does not wait for WAL.
        full = ["--type=full", "--start-fast", "--compress-type=zst", "--repo1-bundle", "--no-archive-check"]
        processes = f"--process-max={cores}"
        (ours,) = Path(nodes.variables["BTRLOG_STORE"]).glob("logs/*/*/app/pg")
        back_up = partial(pg, "backup", "--source", "")
        restore = partial(pg, "restore", "--copy", "--pgdata", restored)
        own, baseline = rig.in_turn(
            {
                "btrlog": partial(measure, ours, partial(back_up, "--full"), restore),
                "pgBackRest": partial(
                    measure,
                    repository,
                    partial(theirs, "backup", *source, *full, processes, "--no-expire-auto"),
                    partial(theirs, "restore", f"--pg1-path={restored}", processes),
                ),
            }
        )
        changed = _change(server, data)
        later = measure(ours, back_up, restore)
        version, size = server.query("SHOW server_version").split()[0], _size(data, RELATIONS)
        nodes.check()
    rows = [
        Row("full backup, s", own["backup_s"], "pgBackRest", baseline["backup_s"]).at_most(1),
        Row("restore, s", own["restore_s"], "pgBackRest", baseline["restore_s"]).at_most(1),
        Row("full backup, MiB", own["bytes"] / MIB, "pgBackRest", baseline["bytes"] / MIB).at_most(1.1),
        Row("pages changed, %", 100 * changed),
        Row("backup after that, MiB", later["bytes"] / MIB, "a full one", own["bytes"] / MIB).at_most(0.05),
        Row("backup after that, s", later["backup_s"], "a full one", own["backup_s"]),
        Row("its restore, s", later["restore_s"], "a full one's", own["restore_s"]),
    ]
    other = f"{run([pgbackrest, 'version']).strip()} with {cores} processes"
    return Result(rows, f"PostgreSQL {version}, pgbench at scale {SCALE} ({size // MIB} MiB), {other}.")


def recovery(rig: Rig) -> Result:
    """PostgreSQL's recovery from a store with S3's latency, with and without fetching WAL ahead."""
    with simulated(rig, "s3", 1) as store, cluster(rig, variables=store) as nodes, primary(rig) as server:
        # The server's user runs it, and may have no access to where it is.
        pg = _stream(server, Path(shutil.copy(rig.binary, server.directory)), store)
        pg("backup", "--source", "")
        start = server.query("SELECT pg_current_wal_lsn()")
        run([program("pgbench"), "--initialize", "--quiet", "--scale", RECOVERY_SCALE], server.variables)
        size = int(server.query(f"SELECT pg_current_wal_lsn() - '{start}'"))
        model, data = server.directory / "model", server.directory / "recovering"
        pg("restore", "--copy", "--pgdata", model)

        def recover(option: str) -> Sample:
            run(["cp", "--archive", model, data])
            settings = data / "btrlog.recovery.conf"
            settings.write_text(settings.read_text().replace(" --until", f"{option} --until"))
            os.sync()
            began = time.perf_counter()
            command: list[Argument] = [program("postgres"), "-D", data, "-p", *free_ports(1)]
            with Process(command, store, server.user, signal.SIGQUIT) as copy:
                copy.wait_until("it was ready", lambda: "ready to accept" in copy.stderr())
                seconds = time.perf_counter() - began
            shutil.rmtree(data)
            return {"seconds": seconds}

        ahead, in_turn = rig.in_turn({"ahead": partial(recover, ""), "in turn": partial(recover, " --ahead 0")})
        nodes.check()
    row = Row("recovery, s", ahead["seconds"], "--ahead 0", in_turn["seconds"])
    return Result([row], f"From the server's start until it takes connections, over {size // MIB} MiB of WAL.")
