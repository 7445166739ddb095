"""Runs every integration on one encrypted cluster under seeded faults, and looks for all that was acknowledged."""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from c_writer import CWriter
from cluster import Cluster
from gateway import Gateway
from growth import Growth
from kv import Kv
from load import Fault, Load
from logs import SimpleLog, StandbyLog
from postgres import USER, Postgres
from rig import Failure, Rig
from slatedb import SlateDb
from sqlite import Sqlite

PROGRAMS = ["btrlog", "libbtrlog_sqlite.so", "slatedb-lines"]
LIBRARY = "libbtrlog.a"
LOADS_PER_ROUND = 3
CALM_S = 1


def set_up(rig: Rig, binaries: Path) -> tuple[Cluster, list[Load]]:
    # PostgreSQL's user runs the copy during a recovery, and a new build does not disturb the run.
    rig.bin.mkdir()
    for name in PROGRAMS:
        shutil.copy(binaries / name, rig.bin)
    rig.call("key", "init", "--out", rig.secret)
    rig.call("key", "issue", "--secret", rig.secret, "--prefix", "", "--rights", "read,write", "--out", rig.key)
    if USER:
        for path in [rig.root, rig.bin, rig.btrlog, rig.key, rig.logs]:
            shutil.chown(path, USER)
    cluster = Cluster(rig)
    loads = [
        CWriter(rig, binaries / LIBRARY),
        Postgres(rig),
        SimpleLog(rig, "quorum", "--mode quorum", is_mortal=False),
        SimpleLog(rig, "fallback", "--mode quorum --fallback bucket"),
        SimpleLog(rig, "bucket", "--mode bucket"),
        SimpleLog(rig, "chain", "--mode chain"),
        StandbyLog(rig),
        Kv(rig),
        Sqlite(rig),
        Gateway(rig),
        SlateDb(rig),
    ]
    rig.together([load.settle for load in loads])
    return cluster, loads


def deal(dice: random.Random, cluster: Cluster, loads: list[Load]) -> Iterator[list[tuple[str, Fault]]]:
    """Gives rounds until each fault has had its turn. A round has one of the nodes, and one each of a few loads."""
    waiting = [(load.name, fault) for load in loads for fault in load.faults()]
    dice.shuffle(waiting)
    of_nodes: list[Fault] = []
    while waiting:
        of_nodes = of_nodes or dice.sample(cluster.faults(), len(cluster.faults()))
        chosen = {"nodes": of_nodes.pop()}
        for name, fault in list(waiting):
            if name not in chosen and len(chosen) <= LOADS_PER_ROUND:
                chosen[name] = fault
                waiting.remove((name, fault))
        yield list(chosen.items())


def delayed(seconds: float, fault: Fault) -> Fault:
    def run() -> None:
        time.sleep(seconds)
        fault()

    return run


def soak(rig: Rig, binaries: Path, seconds: float) -> None:
    cluster, loads = set_up(rig, binaries)
    dice, growth, began = random.Random(rig.seed), Growth(rig), time.monotonic()
    counts: Counter[str] = Counter()
    is_first_deal = True
    while is_first_deal or time.monotonic() - began < seconds:
        for faults in deal(dice, cluster, loads):
            if not is_first_deal and time.monotonic() - began >= seconds:
                break
            names = ", ".join(f"{name} {fault.__name__}" for name, fault in faults)
            print(f"{time.strftime('%T')} round {growth.rounds + 1}: {names}", flush=True)
            rig.together([delayed(dice.uniform(0, 2), fault) for _, fault in faults])
            rig.together([load.settle for load in loads])
            counts.update(name for name, _ in faults)
            time.sleep(CALM_S)
            growth.sample()
        is_first_deal = False
    elapsed = time.monotonic() - began

    rig.together([load.finish for load in loads])
    for log in (log for load in loads for log in load.logs):
        if not all(verdict["ok"] and verdict["complete"] for verdict in rig.ask("verify", log)):
            raise Failure(f"`btrlog verify {log}` does not vouch for all of the log")
    rig.check_for_panics()

    print(f"\n{growth.rounds} rounds in {elapsed:.0f} s, each with a fault of the nodes")
    print(f"{'':12}{'acknowledged':>14}{'faults':>8}{'comparisons':>13}")
    for load in loads:
        print(f"{load.name:12}{len(load.ledger):14,}{counts[load.name]:8}{load.ledger.comparisons:13}")
    growth.judge()


def main() -> int:
    parser = argparse.ArgumentParser(prog=".ci/soak", description=__doc__)
    parser.add_argument("binaries", metavar="BINARY_DIR", type=Path, help=f"has {', '.join([*PROGRAMS, LIBRARY])}")
    parser.add_argument("--seconds", type=float, default=60, help="it goes on until each fault has happened")
    parser.add_argument("--seed", type=int, default=1, help="picks the faults, but not their timing")
    options = parser.parse_args()
    if missing := [name for name in [*PROGRAMS, LIBRARY] if not (options.binaries / name).exists()]:
        parser.error(f"{options.binaries} lacks {', '.join(missing)}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rig = Rig(Path(tempfile.mkdtemp(prefix="btrlog-soak-")), options.seed)
    print(f"seed {rig.seed}, in {rig.root}", flush=True)
    try:
        soak(rig, options.binaries.resolve(), options.seconds)
    except (Exception, KeyboardInterrupt) as error:
        rig.fail(error)
        print(f"FAILED with seed {rig.seed}; {rig.root} is kept: {rig.failure}", file=sys.stderr)
        return 1
    finally:
        rig.end_all()
    shutil.rmtree(rig.root)
    print("Nothing that was acknowledged is missing, changed or doubled.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
