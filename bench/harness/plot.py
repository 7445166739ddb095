"""Line charts as SVG, drawn by the btrlog that is measured."""

import json
from collections.abc import Mapping, Sequence

from .process import run
from .rig import Rig


def lines(
    rig: Rig,
    title: str,
    axes: tuple[str, str],
    series: Mapping[str, Sequence[tuple[float, float]]],
    is_logarithmic: bool = False,
) -> str:
    """On a logarithmic vertical axis, points at zero are left out."""
    chart = {
        "title": title,
        "x_axis": axes[0],
        "y_axis": axes[1],
        "is_logarithmic": is_logarithmic,
        "series": list(series.items()),
    }
    with rig.directory() as directory:
        path = directory / "chart.json"
        path.write_text(json.dumps(chart))
        return run([rig.binary, "bench", "plot", path])


def latencies(rig: Rig, title: str, x_axis: str, points: Sequence[tuple[float, float, float]]) -> str:
    """Each point is a position with its p50 and p99."""
    series = {"p50": [(x, p50) for x, p50, _ in points], "p99": [(x, p99) for x, _, p99 in points]}
    return lines(rig, title, (x_axis, "Commit latency (µs, logarithmic)"), series, is_logarithmic=True)
