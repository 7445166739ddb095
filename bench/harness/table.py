"""A case's figures, their targets, and the Markdown that shows them."""

from dataclasses import dataclass, field

from .rig import Runs

MIB = 1 << 20


@dataclass
class Row:
    measure: str
    value: float
    against: str = ""
    baseline: float | None = None
    target: str = ""
    is_met: bool | None = None

    @property
    def ratio(self) -> float | None:
        return self.value / self.baseline if self.baseline else None

    def aim(self, target: str, is_met: bool) -> "Row":
        self.target, self.is_met = target, is_met
        return self

    def at_most(self, ratio: float) -> "Row":
        return self.aim(f"ratio at most {ratio:g}", self.ratio is not None and self.ratio <= ratio)

    def at_least(self, ratio: float) -> "Row":
        return self.aim(f"ratio at least {ratio:g}", self.ratio is not None and self.ratio >= ratio)

    def within(self, share: float) -> "Row":
        return self.aim(f"within {share:.0%}", self.ratio is not None and abs(self.ratio - 1) <= share)


@dataclass
class Result:
    rows: list[Row]
    note: str = ""
    # SVG, by the name of its file without the suffix.
    plots: dict[str, str] = field(default_factory=dict)


def compare(ours: Runs, against: str = "", baseline: Runs | None = None, prefix: str = "") -> list[Row]:
    """Rows for the throughput, p50 and p99."""
    measures = {"appends/s": "ops_per_s", "p50, µs": "p50_us", "p99, µs": "p99_us"}
    return [
        Row(prefix + measure, ours[name], against, baseline[name] if baseline else None)
        for measure, name in measures.items()
    ]


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def markdown(result: Result) -> str:
    lines = ["| Measure | btrlog | Against | Baseline | Ratio | Target | Met |", "|---|--:|---|--:|--:|---|---|"]
    for row in result.rows:
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        verdict = {None: "", True: "yes", False: "**no**"}[row.is_met]
        cells = [row.measure, number(row.value), row.against, number(row.baseline), ratio, row.target, verdict]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", result.note]).strip()
