"""Reading a log from the store, and taking one over."""

from ..cluster import cluster
from ..rig import Rig
from ..servers import minio
from ..table import MIB, Result, Row


def scan(rig: Rig) -> Result:
    """A cold scan of 512 MiB from MinIO."""
    with minio(rig) as variables, cluster(rig, variables=variables) as nodes:
        (runs,) = rig.in_turn({"scan, then GETs": lambda: nodes.bench("scan", "--total", "512MiB")})
    row = Row("MiB/s", runs["scan_bytes_per_s"] / MIB, "plain parallel GETs", runs["get_bytes_per_s"] / MIB)
    note = (
        "Both start without a connection, and find MinIO's cache warm. The GETs are the faster of 4 and 16 at a time."
    )
    return Result([row.at_least(0.8)], note)


def takeover(rig: Rig) -> Result:
    """A takeover with an unarchived tail of 16 MiB."""
    with cluster(rig) as nodes:
        (runs,) = rig.in_turn({"takeover, then file": lambda: nodes.bench("takeover", "--dir", nodes.directory)})
    row = Row("ms", runs["takeover_ms"], "writing and syncing one file", runs["file_ms"])
    limit = 3 * runs["file_ms"] + 20
    return Result([row.aim(f"at most 3 times, plus 20 ms: {limit:.0f}", row.value <= limit)])
