"""What records take in the store, and what it takes to fetch one. These figures are counts, so each needs one run."""

from dataclasses import replace
from functools import partial

from ..cluster import cluster
from ..process import BenchError
from ..rig import Rig, Runs
from ..table import MIB, Result, Row

TOTAL_SIZE = 64 * MIB
SEGMENT_SIZE = 16 * MIB
PAYLOADS = {"JSON rows": "json", "random records": "random"}


def _scans(rig: Rig) -> dict[str, Runs]:
    with cluster(rig) as nodes:
        scan = partial(nodes.bench, "scan", "--total", TOTAL_SIZE, "--segment-size", SEGMENT_SIZE, "--parallel", 4)
        runs = replace(rig, runs=1).in_turn({name: partial(scan, "--payload", it) for name, it in PAYLOADS.items()})
    return dict(zip(PAYLOADS, runs, strict=True))


def compression(rig: Rig) -> Result:
    """The room that JSON rows take in the store, against `zstd -3` of the same text."""
    scans = _scans(rig)
    rows = scans["JSON rows"]
    table = [Row("JSON rows, MiB", rows["get_bytes"] / MIB, "zstd -3", rows["zstd_bytes"] / MIB).at_most(1.5)]
    table += [
        Row(f"{name}, MiB", runs["get_bytes"] / MIB, "not compressed", runs["scan_bytes"] / MIB)
        for name, runs in scans.items()
    ]
    note = (
        "Rows have 100 to 150 bytes. zstd gets them as one text, with a line for each. The store also holds each "
        "record's time."
    )
    return Result(table, note)


def cold_read(rig: Rig) -> Result:
    """The bytes and requests for one record of a full segment of 16 MiB, and for one seek."""
    table = []
    for name, runs in _scans(rig).items():
        if runs["read_segment_bytes"] < 0.99 * SEGMENT_SIZE:
            raise BenchError("the nodes archived no full segment: give them a larger journal")
        fetched = runs["read_bytes"] / 1024
        table += [
            Row(f"{name}: one record, KiB", fetched).aim("at most 512", fetched <= 512),
            Row(f"{name}: one record, requests", runs["read_requests"]),
            Row(f"{name}: one seek, KiB", runs["seek_bytes"] / 1024),
            Row(f"{name}: one seek, requests", runs["seek_requests"]),
        ]
    return Result(table, "Each has a new client, and includes finding the log. Bytes are the content of objects.")
