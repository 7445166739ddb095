"""The command line."""

import argparse
import dataclasses
import json
import os
import platform
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from .cases import CASES, GROUPS
from .process import BenchError, run
from .rig import Rig, cargo_build
from .table import markdown

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
GROUPS_HELP = (
    "see below; or all, for those of the log; or kv, for the key-value engine, of which kv-disk has those of the "
    "default layout on a local disk, kv-sweeps the paper's sweeps, and kv-targets all but the sweeps; "
    "or leases, for failovers and replicas; or sqlite; or gateway; or compare, for those that need --against"
)


def summary(case: str) -> str:
    return (CASES[case].__doc__ or "").splitlines()[0]


def within(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"it must be from {least} to {most}")
        return kind(text)

    return number


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/run",
        description="Measures btrlog in turn with a baseline, and prints the medians as Markdown.\n"
        "Unless a case says otherwise: random 128-byte records, three nodes with real syncs, a\n"
        "directory store, and datagrams of at most 1,472 bytes.\nA missed target does not change the exit code.",
        epilog="cases:\n" + "\n".join(f"  {name:18} {summary(name)}" for name in CASES),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="+", metavar="CASE", choices=[*CASES, *GROUPS], help=GROUPS_HELP)
    add("--binary", type=Path, help="the btrlog to measure (default: a release build, made now)")
    add("--against", type=Path, metavar="BINARY", help="another btrlog, such as an earlier one, for compare-*")
    add("--peers", type=Path, help="the program of bench/peers (default: a release build, made when needed)")
    add("--dir", type=Path, default=Path("/var/tmp"), help="a directory on the disk to measure (default: /var/tmp)")
    add("--runs", type=within(int, 1, 100), default=5, help="runs for each median (default: 5)")
    add("--seconds", type=within(float, 0.1, 100), default=3.0, help="the length of a run (default: 3)")
    add(
        "--node-args", type=shlex.split, default=[], help="more arguments for each node, as in --node-args='--io uring'"
    )
    idle_help = "for idle, scaling and lease-traffic (default: 10000)"
    add("--idle-logs", type=within(int, 10, 100_000), default=10_000, help=idle_help)
    add("--rounds", type=within(int, 1, 200), default=30, help="for failover-kill and failover-close (default: 30)")
    add(
        "--endurance",
        type=within(float, 12, 86_400),
        default=600.0,
        metavar="SECONDS",
        help="its length (default: 600)",
    )
    scale_help = "multiplies the sizes of the data and the caches in kv-disk (default: 1)"
    add("--kv-scale", type=within(float, 0.01, 100), default=1.0, metavar="FACTOR", help=scale_help)
    add("--out", type=Path, help="a directory for each case's JSON and plots")
    return parser.parse_args()


def build() -> Path:
    targets = ["--package", "btrlog-cli", "--bin", "btrlog", "--package", "btrlog-mock", "--example", "latency-store"]
    targets += ["--package", "btrlog-c", "--package", "btrlog-sqlite", "--lib"]
    targets += ["--package", "btrlog-s2", "--bin", "gateway-load"]
    return cargo_build(targets, "btrlog does not build: fix that, or give --binary") / "btrlog"


def describe(rig: Rig) -> str:
    file_system = run(["df", "--output=fstype", rig.work]).split()[-1]
    if file_system in ("tmpfs", "ramfs"):
        raise BenchError(f"{rig.work.parent} is in memory, where a sync costs nothing: give a --dir on a disk")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    arguments = f" Nodes have `{shlex.join(rig.node_arguments)}`." if rig.node_arguments else ""
    return (
        f"{len(os.sched_getaffinity(0))} cores of {cpu}, Linux {platform.release()}, {file_system}, loopback. "
        f"Runs for each median: {rig.runs}, of {rig.seconds:g} s.{arguments}"
    )


def measure(rig: Rig, case: str, machine: str, out: Path | None) -> None:
    rig.history.clear()
    result = CASES[case](rig)
    print(f"\n## {case}\n\n{summary(case)}\n\n{markdown(result)}", flush=True)
    if out:
        rows = [{**dataclasses.asdict(row), "ratio": row.ratio} for row in result.rows]
        record = {"case": case, "machine": machine, "rows": rows, "note": result.note, "runs": rig.history}
        (out / f"{case}.json").write_text(json.dumps(record, indent=1) + "\n")
        for name, svg in result.plots.items():
            (out / f"{name}.svg").write_text(svg, encoding="utf-8")


def measure_all(options: argparse.Namespace) -> int:
    binary = (options.binary or build()).resolve()
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    failed = []
    with tempfile.TemporaryDirectory(prefix="btrlog-bench-", dir=options.dir.resolve()) as work:
        sizes = (options.idle_logs, options.rounds, options.endurance, options.kv_scale)
        rig = Rig(binary, Path(work), options.runs, options.seconds, options.node_args, *sizes)
        rig.peers = options.peers and options.peers.resolve()
        rig.against = options.against and options.against.resolve()
        machine = describe(rig)
        print(machine, flush=True)
        for case in dict.fromkeys(case for name in options.cases for case in GROUPS.get(name, [name])):
            print(case, file=sys.stderr)
            try:
                measure(rig, case, machine, options.out)
            except BenchError as error:
                print(f"error: {case}: {error}", file=sys.stderr)
                failed.append(case)
    if failed:
        raise BenchError(f"no figures for {', '.join(failed)}; the causes are above")
    return 0


def interrupt(_number: int, _frame: FrameType | None) -> None:
    # A second signal must not cut the cleaning up short.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> int:
    options = parse()
    for number in STOP_SIGNALS:
        signal.signal(number, interrupt)
    try:
        return measure_all(options)
    except (BenchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
    return 1
