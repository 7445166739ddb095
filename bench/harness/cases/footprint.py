"""What the key-value engine writes and takes on an ordinary disk, beside RocksDB and SQLite."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from functools import partial

from .. import engines
from ..process import Argument, Process, run
from ..rig import Rig, Runs, Sample
from ..table import MIB, Result, Row

RECORD_SIZE = 128
PAGE_KIB = 8
MEMORY_KIB = 1024
GROWTH_MEMORY_KIB = 320
MEMORY_KIB_MIN = 192
IMPORT_KIB = 124 << 10
LARGE_KIB = 87 << 10
RUNS_MAX = 3


def _sizes(rig: Rig, memory_kib: int) -> tuple[int, int]:
    """The memory in KiB, in whole pages, and the number of records that are 100 times that."""
    scaled = round(memory_kib * rig.kv_scale / PAGE_KIB) * PAGE_KIB
    return max(scaled, MEMORY_KIB_MIN), (100 * max(scaled, PAGE_KIB) << 10) // RECORD_SIZE


def _together(rig: Rig, commands: Mapping[str, Sequence[Argument]]) -> list[Sample]:
    """They count bytes, so they may share the machine."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(Process(command)) for command in commands.values()]
        samples: list[Sample] = [json.loads(process.finish(600 * rig.kv_scale)) for process in processes]
    rig.history.update({name: [sample] for name, sample in zip(commands, samples, strict=True)})
    return samples


def _halves(name: str, sample: Sample) -> Row:
    first, second = (half["logical_wa"] for half in sample["halves"])
    return Row(f"{name}: the second half", second, "the first", first).within(0.05)


def steady_rows(ours: Sample, theirs: Sample) -> list[Row]:
    written = Row("bytes written for each byte", ours["logical_wa"], "RocksDB", theirs["logical_wa"])
    space = Row("peak space against the data", ours["peak_space_amp"], "RocksDB", theirs["peak_space_amp"])
    return [
        written.aim("at most 4.5, and below RocksDB", written.value <= 4.5 and written.value < theirs["logical_wa"]),
        space.aim("at most 1.2", space.value <= 1.2),
        Row("btrlog: the kernel's count", ours["kernel_wa"] or 0, "ours", ours["logical_wa"]).within(0.05),
        _halves("btrlog", ours),
        _halves("RocksDB", theirs),
        Row("RocksDB: what the kernel stored", theirs["kernel_wa"], "what it was passed", theirs["logical_wa"]),
        Row("space after closing", ours["space_amp"]),
        Row("the log: bytes written for each byte", ours["logical_log_wa"]),
        Row("the log: peak space against the data", ours["peak_log_space_amp"]),
    ]


def steady(rig: Rig) -> Result:
    """Bytes written and space under uniform overwrites of 100 times the cache, against RocksDB."""
    memory_kib, records = _sizes(rig, MEMORY_KIB)
    cache = f"--cache={memory_kib}K" if memory_kib >= 1024 else f"--cache-pages={memory_kib // PAGE_KIB}"
    with rig.directory() as directory:
        ours: list[Argument] = [rig.binary, "--json", "bench", "write-amp", cache, "--dir", directory]
        theirs: list[Argument] = [engines.program(rig), "steady", "--engine=rocksdb", "--memory-kib", memory_kib]
        theirs += ["--dir", directory / "rocksdb"]
        samples = _together(rig, {"btrlog": [*ours, "--records", records], "rocksdb": [*theirs, "--records", records]})
    note = (
        f"{records:,} records of {RECORD_SIZE} bytes, and {memory_kib} KiB of memory for each engine. The logs are "
        f"left out, and nothing is simulated. btrlog-kv syncs each of {samples[0]['writes']:,} commits, after "
        f"{samples[0]['warm_up_writes']:,} to warm up. At the end: {samples[1]['state']}."
    )
    return Result(steady_rows(*samples), note)


def growth_rows(written: Sequence[Sample], opened: Sequence[Runs]) -> list[Row]:
    """Each argument has the small database, and then the large one."""
    (small, large), against = opened, "a tenth of the data"
    added = (large["records"] - small["records"]) * RECORD_SIZE
    percent = 100 * (large["outside_bytes"] - small["outside_bytes"]) / added
    opening = Row("time to open, ms", large["open_ms"], against, small["open_ms"])
    return [
        Row("bytes written for each byte", written[1]["logical_wa"], against, written[0]["logical_wa"]).at_most(1.25),
        Row("peak space against the data", written[1]["peak_space_amp"], against, written[0]["peak_space_amp"]),
        _halves("the large database", written[1]),
        _halves("the small database", written[0]),
        Row("pages", large["pages"], against, small["pages"]),
        opening.at_most(round(large["pages"] / small["pages"], 2)),
        Row("memory outside the cache, MiB", large["outside_bytes"] / MIB, against, small["outside_bytes"] / MIB),
        Row("its growth, % of the added data", percent).aim("at most 0.5", percent <= 0.5),
    ]


def growth(rig: Rig) -> Result:
    """Bytes written, the time to open and the memory outside the cache, at ten times the data."""
    memory_kib, records = _sizes(rig, GROWTH_MEMORY_KIB)
    program, factors = engines.program(rig), {"small": 1, "large": 10}
    with rig.directory() as directory:

        def overwrite(name: str) -> list[Argument]:
            sizes: list[Argument] = ["--records", factors[name] * records, "--memory-kib", factors[name] * memory_kib]
            return [program, "steady", "--engine=btrlog", "--dir", directory / name, *sizes]

        def reopen(name: str) -> Sample:
            sample: Sample = json.loads(run([program, "reopen", "--dir", directory / name]))
            return sample

        written = _together(rig, {f"{name}, overwritten": overwrite(name) for name in factors})
        # Opening syncs the files, which the overwrites have left in the kernel's cache.
        run(["sync", "--file-system", directory])
        rig = dataclasses.replace(rig, runs=min(rig.runs, RUNS_MAX))
        opened = rig.in_turn({name: partial(reopen, name) for name in factors})
    size = records * RECORD_SIZE / MIB
    note = (
        f"{size:.0f} and {10 * size:.0f} MiB of records, each overwritten into its steady state with a hundredth of "
        "that as its cache, without direct I/O and syncs. Then a new process with a cache of 1 MiB opens it, reads "
        "every record and overwrites 10,000. Its memory is what that adds to the peak of its resident set."
    )
    return Result(growth_rows(written, opened), note)


def _import(rig: Rig, runs: int, *arguments: Argument) -> tuple[Runs, Runs]:
    found = engines.by_engine(rig, "import", "--kib", round(IMPORT_KIB * rig.kv_scale), "--runs", runs, *arguments)
    return found["btrlog"], found["sqlite"]


def import_rows(name: str, ours: Runs, theirs: Runs) -> list[Row]:
    def row(measure: str, field: str, unit: int = MIB) -> Row:
        return Row(f"{name}: {measure}", ours[field] / unit, "SQLite", theirs[field] / unit)

    return [
        row("seconds", "seconds", 1).at_most(1),
        row("MiB on disk", "closed_bytes").at_most(1),
        row("MiB on disk before closing", "open_bytes"),
        row("MiB written, with the log", "written_bytes"),
    ]


def imports(rig: Rig) -> Result:
    """The time and space of importing 124 MiB of rows, against SQLite."""
    ours, theirs = _import(rig, min(rig.runs, RUNS_MAX))
    rows = import_rows("rising keys", ours, theirs)
    rows += import_rows("random order", *_import(rig, 1, "--shuffled"))
    note = (
        f"{ours['rows']:,.0f} JSON rows with keys of 12 bytes, {ours['data_bytes'] / MIB:.0f} MiB in all, in durable "
        f"transactions of {ours['batch_rows']:,.0f}. Each engine has a cache of 256 MiB, and is timed from its "
        f"creation to its close. SQLite {theirs.samples[0]['sqlite']} has a table without rowids, a WAL and full "
        "syncs. The random order runs once."
    )
    return Result(rows, note)


def space(rig: Rig) -> Result:
    """The space of an empty database, and of values of 4.5 KB that do not compress."""
    alone = partial(engines.by_engine, rig, "import", "--engines=btrlog", "--kib")
    empty, large = alone(0)["btrlog"], alone(round(LARGE_KIB * rig.kv_scale), "--random", 4500)["btrlog"]
    rows = []
    for state, field in (("open", "open_bytes"), ("closed", "closed_bytes")):
        rows.append(Row(f"empty and {state}, KiB", empty[field] / 1024).aim("at most 256", empty[field] <= 256 << 10))
    ratio = large["closed_bytes"] / large["data_bytes"]
    rows.append(Row("4.5 KB values, against the data", ratio).aim("at most 1.3", ratio <= 1.3))
    rows.append(Row("the same before closing", large["open_bytes"] / large["data_bytes"]))
    return Result(rows, f"All files count, the log too. The values are {large['data_bytes'] / MIB:.0f} MiB.")
