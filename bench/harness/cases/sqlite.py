"""The SQLite extension, beside stock SQLite and Litestream. It must have been built beside the binary."""

import base64
import contextlib
import random
import shutil
import signal
import sqlite3
import time
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..cluster import Cluster, cluster
from ..process import Argument, BenchError, Process, find_program, run
from ..rig import Rig, Sample
from ..table import MIB, Result, Row

TABLE = "CREATE TABLE t (k INTEGER PRIMARY KEY, at, v); CREATE INDEX by_v ON t (substr(v, 1, 16));"
WAL = "PRAGMA journal_mode = WAL;"


def _rows(count: int, value: str) -> str:
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"
    return f"{numbers} INSERT INTO t (at, v) SELECT 0, {value} FROM n;"


@dataclass
class Database:
    """A file in a directory of its own, with a log or without."""

    nodes: Cluster
    path: Path
    log: str | None

    @classmethod
    def new(cls, nodes: Cluster, is_logged: bool) -> "Database":
        name = uuid.uuid4().hex
        (nodes.directory / name).mkdir()
        return cls(nodes, nodes.directory / name / "app.db", name if is_logged else None)

    def start(self, setup: str, *workload: Argument, more: str = "") -> Process:
        rig = self.nodes.rig
        uri = f"file:{self.path}" + (f"?vfs=btrlog&log={self.log}{more}" if self.log else "")
        program, extension = rig.compile("sqlite", "-lsqlite3"), rig.binary.with_name("libbtrlog_sqlite.so")
        return Process([program, extension, uri, setup, *workload], self.nodes.variables)

    def run(self, setup: str, workload: str = "setup") -> Sample:
        with self.start(setup, workload, self.nodes.rig.seconds) as process:
            return self.nodes.report(process)


def _litestream() -> Path:
    try:
        return find_program("litestream", "litestream")
    except BenchError:
        raise BenchError("litestream was not found: put what `.ci/install litestream` prints on the PATH") from None


def _count(path: Path) -> int:
    with contextlib.closing(sqlite3.connect(path)) as db:
        return int(db.execute("SELECT coalesce(max(k), 0) FROM t").fetchone()[0])


def commits(rig: Rig) -> Result:
    """SQLite's commits of one row, against a bare commit of the log plus stock SQLite's with synchronous=OFF."""
    rows = []
    with cluster(rig) as nodes:

        def measure(is_logged: bool, setup: str) -> Sample:
            return Database.new(nodes, is_logged).run(setup + TABLE, "commit")

        for mode, setup in {"WAL": WAL, "rollback": ""}.items():
            ours, bare, unsynced, synced = rig.in_turn(
                {
                    f"btrlog, {mode}": partial(measure, True, setup),
                    f"bare log, {mode}": nodes.append,
                    f"OFF, {mode}": partial(measure, False, setup + "PRAGMA synchronous = OFF;"),
                    f"FULL, {mode}": partial(measure, False, setup),
                }
            )
            against = f"bare log, {bare['p50_us']:.0f}, plus stock with OFF"
            rows.append(
                Row(f"{mode}: p50, µs", ours["p50_us"], against, bare["p50_us"] + unsynced["p50_us"]).at_most(1.2)
            )
            rows += [
                Row(f"{mode}: {p}, µs", ours[f"{p}_us"], "stock with FULL", synced[f"{p}_us"]) for p in ("p50", "p99")
            ]
        db = Database.new(nodes, True)
        count = db.run(WAL + TABLE, "commit")["count"]
        size = sum(len(base64.b64decode(record["data"])) for record in nodes.command("read", db.log or "")) / count
        rows.append(Row("log bytes for each row", size).aim("at most 1,024", size <= 1024))
    return Result(rows, "A row has 100 bytes and one index. The extension runs with the default, synchronous=FULL.")


def reads(rig: Rig) -> Result:
    """SQLite's reads with the extension, against those without."""
    rows = []
    with cluster(rig) as nodes:
        for mode, setup in {"WAL": WAL, "rollback": ""}.items():
            ours, stock = (Database.new(nodes, is_logged) for is_logged in (True, False))
            for db in (ours, stock):
                db.run(setup + TABLE + _rows(200_000, "randomblob(92)") + "PRAGMA btrlog_snapshot")
            for workload, label in {"read": "point reads", "scan": "scans of 100 rows"}.items():
                name = f"{mode}: {label}/s"
                logged, plain = rig.in_turn(
                    {name: partial(ours.run, "", workload), f"stock, {name}": partial(stock.run, "", workload)}
                )
                rows.append(Row(name, logged["ops_per_s"], "stock", plain["ops_per_s"]).at_least(0.95))
    return Result(rows, "200,000 rows in the kernel's cache, and SQLite's default cache. Each read is a transaction.")


def lag(rig: Rig) -> Result:
    """From the start of a SQLite commit until a replica in another process has read it, at half the primary's peak."""
    with cluster(rig) as nodes:
        rate = Database.new(nodes, True).run(WAL + TABLE, "commit")["ops_per_s"] / 2

        def measure() -> Sample:
            primary = Database.new(nodes, True)
            primary.run(WAL + TABLE)
            replica = Database(nodes, primary.path.with_name("replica.db"), primary.log)
            with (
                primary.start("", "commit", rig.seconds + 5, rate),
                replica.start("", "follow", rig.seconds, more="&role=replica") as follower,
            ):
                return nodes.report(follower)

        (runs,) = rig.in_turn({"replica": measure})
    p99 = runs["p99_us"] / 1000
    rows = [Row("p50, ms", runs["p50_us"] / 1000), Row("p99, ms", p99).aim("at most 10", p99 <= 10)]
    return Result(rows, f"The primary commits {rate:,.0f} rows a second.")


def loss(rig: Rig) -> Result:
    """Acknowledged SQLite commits that are lost with the machine, against Litestream."""
    litestream, moments = _litestream(), random.Random(1)
    with cluster(rig) as nodes:

        def measure(is_logged: bool) -> Sample:
            db = Database.new(nodes, is_logged)
            backup, restored = (db.path.parent.with_suffix(suffix) for suffix in (".backup", ".db"))
            db.run(WAL + TABLE)
            with contextlib.ExitStack() as machine:
                if not is_logged:
                    machine.enter_context(Process([litestream, "replicate", db.path, f"file://{backup}"]))
                writer = machine.enter_context(db.start("", "count", 600, 1000))
                time.sleep(3 + moments.random())
                writer.kill(signal.SIGKILL)
                acknowledged = int(writer.stdout().split()[-1])
            shutil.rmtree(db.path.parent)
            if db.log:
                nodes.command("sqlite", "restore", db.log, "--db", restored)
            else:
                run([litestream, "restore", "-o", restored, f"file://{backup}"])
            return {"lost": max(0, acknowledged - _count(restored)), "acknowledged": acknowledged}

        ours, theirs = rig.in_turn({"btrlog": partial(measure, True), "Litestream": partial(measure, False)})
    rows = [Row("lost, median", ours["lost"], "Litestream", theirs["lost"])]
    rows.append(
        Row("lost, most", ours.worst("lost"), "Litestream", theirs.worst("lost")).aim("0", ours.worst("lost") == 0)
    )
    version = run([litestream, "version"]).strip()
    return Result(rows, f"1,000 commits a second, then kill -9 and rm -r. Litestream {version} has its defaults.")


def restore(rig: Rig) -> Result:
    """Restoring a SQLite database of 1 GiB, against Litestream."""
    litestream = _litestream()
    with cluster(rig) as nodes:
        ours, stock = (Database.new(nodes, is_logged) for is_logged in (True, False))
        backup, restored = nodes.directory / "backup", nodes.directory / "restored"
        table = "CREATE TABLE t (k INTEGER PRIMARY KEY, at, v);"
        for db in (ours, stock):
            db.run(WAL + table + _rows(8192, "hex(randomblob(490))") * 128)
        run([litestream, "replicate", "-once", stock.path, f"file://{backup}"])

        def measure(*command: Argument) -> Sample:
            restored.mkdir()
            start = time.monotonic()
            run(command, nodes.variables)
            seconds = time.monotonic() - start
            if _count(restored / "app.db") != 128 * 8192:
                raise BenchError(f"{command[0]} has restored too few rows")
            shutil.rmtree(restored)
            return {"seconds": seconds}

        target = restored / "app.db"
        logged, theirs = rig.in_turn(
            {
                "btrlog": partial(measure, rig.binary, "sqlite", "restore", ours.log or "", "--db", target),
                "Litestream": partial(measure, litestream, "restore", "-o", target, f"file://{backup}"),
            }
        )
        (info,) = nodes.command("sqlite", "info", ours.log or "")
        size, replayed = ours.path.stat().st_size, ours.path.stat().st_size - info["snapshots"][-1]["bytes"]
    note = (
        f"{size / MIB:,.0f} MiB of hexadecimal text, in stores on the same disk. btrlog has the snapshots that "
        f"it took by itself, and replays the last {replayed / MIB:,.0f} MiB. Litestream has one of the finished file."
    )
    return Result([Row("seconds", logged["seconds"], "Litestream", theirs["seconds"]).at_most(1)], note)
