"""The sparse layout's write amplification on a simulated compressing drive, and the B⁻-tree paper's sweeps."""

import contextlib
import json
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from .. import plot
from ..process import Argument, Process
from ..rig import Rig, Sample
from ..table import MIB, Result, Row

Point = TypeVar("Point", bound=Hashable)

POLICIES = ("full-page", "paper", "adaptive")
PAGE_KIB = (8, 16)
# A quarter of the smallest cache that users can set, and so a quarter of the time.
SMALL: list[Argument] = ["--cache-pages", 32, "--buffered"]
DATA_AXIS = "Data write amplification"
SIMULATED = "Compression is simulated, with zlib on each 4 KiB block: no compressing drive was used."


def _measure(rig: Rig, points: Mapping[Point, Sequence[Argument]], width: int = 2) -> dict[Point, Sample]:
    """Runs each once, since it counts bytes, and `width` at a time."""
    samples: dict[Point, Sample] = {}
    running: dict[Point, Process] = {}

    def collect() -> None:
        next(iter(running.values())).wait_until("it ended", lambda: not all(it.is_running() for it in running.values()))
        for point in [point for point, process in running.items() if not process.is_running()]:
            samples[point] = json.loads(running.pop(point).finish())

    with contextlib.ExitStack() as stack:
        for point, arguments in points.items():
            if len(running) == width:
                collect()
            print(f"  {' '.join(map(str, arguments))}", file=sys.stderr)
            command = [rig.binary, "--json", "bench", "write-amp", "--layout=sparse", "--dir", rig.work, *arguments]
            running[point] = stack.enter_context(Process(command))
        while running:
            collect()
    rig.history.update({" ".join(map(str, points[point])): [samples[point]] for point in points})
    return {point: samples[point] for point in points}


def _note(rig: Rig, more: str = "") -> str:
    samples = [runs[0] for runs in rig.history.values()]
    sizes = " or ".join(f"{it:g}" for it in sorted({it["records"] * it["record_size"] / MIB for it in samples}))
    drift = max(abs(it["halves"][0]["data_wa"] - it["halves"][1]["data_wa"]) / it["data_wa"] for it in samples)
    return (
        f"{SIMULATED} Uniform overwrites of {sizes} MiB of records, {min(it['data_to_cache'] for it in samples):.0f} "
        f"times the cache, with checkpoints. Each point runs once; its halves differ by at most {drift:.1%}. {more}"
    )


def _compressed(measure: str, sample: Sample) -> Row:
    return Row(measure, sample["data_wa"], "before compression", sample["logical_wa"])


def _space(measure: str, sample: Sample) -> Row:
    return Row(f"{measure}: space after compression", sample["compressed_space_amp"], "allocated", sample["space_amp"])


def targets(samples: Mapping[str, Sample]) -> list[Row]:
    rows = [_compressed("full-page: data", samples["full-page"])]
    for policy, most in (("paper", 7.0), ("adaptive", 5.5)):
        row = _compressed(f"{policy}: data", samples[policy])
        rows.append(row.aim(f"at most {most:.1f}", row.value <= most))
    log = Row("log", samples["adaptive"]["log_wa"], "before compression", samples["adaptive"]["logical_log_wa"])
    return [*rows, log.aim("at most 1.0", log.value <= 1), *(_space(*each) for each in samples.items())]


def policies(rig: Rig) -> Result:
    """Write amplification and space of the sparse layout's policies, from one thread with a sync per commit."""
    samples = _measure(rig, {policy: ["--policy", policy] for policy in POLICIES}, width=3)
    return Result(targets(samples), _note(rig, "Space is against the size of the records, without the log."))


def records(rig: Rig) -> Result:
    """Write amplification with records of 128, 32 and 16 bytes, both page sizes, and each policy."""
    sizes = (16, 32, 128)
    samples = _measure(
        rig,
        {
            (size, page, policy): ["--record-size", size, "--page-size", page << 10, "--policy", policy, *SMALL]
            for size in sizes
            for page in PAGE_KIB
            for policy in POLICIES
        },
    )
    rows = [_compressed(f"{size} B, {page} KiB pages, {policy}", it) for (size, page, policy), it in samples.items()]
    plots = {
        f"kv-records-{page}k": plot.lines(
            rig,
            f"Pages of {page} KiB, after simulated compression",
            ("Record size (bytes)", f"{DATA_AXIS} (logarithmic)"),
            {policy: [(size, samples[size, page, policy]["data_wa"]) for size in sizes] for policy in POLICIES},
            is_logarithmic=True,
        )
        for page in PAGE_KIB
    }
    return Result(rows, _note(rig), plots)


def threshold(rig: Rig) -> Result:
    """Write amplification and space of policy paper, against its threshold T."""
    limits = (512, 1024, 2048, 3072, 4096)
    # Zeros free nearly as much of a compressing drive as the paper's trims, in a fraction of the time.
    common: list[Argument] = ["--policy", "paper", "--release", "zero", *SMALL]
    samples = _measure(
        rig, {(page, it): ["--page-size", page << 10, "--threshold", it, *common] for page in PAGE_KIB for it in limits}
    )
    rows = []
    for (page, limit), sample in samples.items():
        measure = f"{page} KiB pages, T = {limit}"
        rows += [_compressed(f"{measure}: data", sample), _space(measure, sample)]
    axes = {"kv-threshold": ("data_wa", DATA_AXIS), "kv-space": ("compressed_space_amp", "Space for each byte of data")}
    plots = {
        name: plot.lines(
            rig,
            "Policy paper with 128-byte records, after simulated compression",
            ("Threshold T (bytes)", axis),
            {f"{page} KiB pages": [(it, samples[page, it][field]) for it in limits] for page in PAGE_KIB},
        )
        for name, (field, axis) in axes.items()
    }
    return Result(rows, _note(rig, "Old copies are overwritten with zeros, which counts as writing."), plots)


def segments(rig: Rig) -> Result:
    """Write amplification of policy paper, against its segment size."""
    sizes, units = (32, 128), (32, 64, 128, 256, 512)
    common: list[Argument] = ["--policy", "paper", *SMALL]
    samples = _measure(
        rig, {(size, it): ["--record-size", size, "--delta-segment", it, *common] for size in sizes for it in units}
    )
    rows = [_compressed(f"{size} B records, {unit} B segments", it) for (size, unit), it in samples.items()]
    series = {f"{size} B records": [(it, samples[size, it]["data_wa"]) for it in units] for size in sizes}
    title = "Policy paper with T = 2 KiB, after simulated compression"
    return Result(
        rows, _note(rig), {"kv-segments": plot.lines(rig, title, ("Segment size (bytes)", DATA_AXIS), series)}
    )


def threads(rig: Rig) -> Result:
    """Write amplification from 1 to 16 threads with a sync per commit, and sparse against packed logging."""
    counts, layouts = (1, 2, 4, 8, 16), ("sparse", "packed")
    common: list[Argument] = ["--cache-pages", 64, "--writes", 20_000]
    # One at a time, with real syncs: their speed decides how many commits share one.
    points = {(redo, it): ["--redo", redo, "--threads", it, *common] for it in counts for redo in layouts}
    samples = _measure(rig, points, width=1)
    rows = []
    for count in counts:
        sparse, packed = (samples[redo, count] for redo in layouts)
        measure = f"{count} thread{'s' * (count > 1)}"
        rows.append(Row(f"{measure}: sparse log", sparse["log_wa"], "packed log", packed["log_wa"]))
        rows.append(_compressed(f"{measure}: data", sparse))
    series = {f"{redo} log": [(it, samples[redo, it]["log_wa"]) for it in counts] for redo in layouts}
    series["data"] = [(it, samples["sparse", it]["data_wa"]) for it in counts]
    title = "Policy adaptive with 128-byte records, after simulated compression"
    return Result(rows, _note(rig), {"kv-threads": plot.lines(rig, title, ("Threads", "Write amplification"), series)})


def release(rig: Rig) -> Result:
    """Write amplification and space with old copies kept, zeroed or trimmed."""
    samples = _measure(rig, {mode: ["--release", mode, *SMALL] for mode in ("keep", "zero", "trim")})
    rows = [row for mode, it in samples.items() for row in (_compressed(f"{mode}: data", it), _space(mode, it))]
    return Result(rows, _note(rig, f"The files' size is {samples['keep']['file_amp']:.2f} times the records'."))
