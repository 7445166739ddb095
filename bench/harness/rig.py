"""What all cases share: the settings, the disk, and taking turns."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .process import BenchError, find_program, run

ROOT = Path(__file__).resolve().parents[2]

Sample = dict[str, Any]


def cargo_build(arguments: Sequence[str | Path], problem: str) -> Path:
    """Returns the directory of the programs."""
    target = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
    cargo = find_program("cargo", "cargo")
    command = [cargo, "build", "--quiet", "--release", "--target-dir", target, *arguments]
    if subprocess.run(list(map(str, command)), cwd=ROOT, check=False).returncode != 0:
        raise BenchError(problem)
    return target / "release"


def summarise(latencies_us: list[int], seconds: float) -> Sample:
    if not latencies_us:
        raise BenchError("nothing was committed: raise --seconds")
    ordered = sorted(latencies_us)
    p50, p99 = (ordered[len(ordered) * percent // 100] for percent in (50, 99))
    return {"p50_us": p50, "p99_us": p99, "ops_per_s": len(ordered) / seconds}


def fastest(samples: Iterable[Sample]) -> Sample:
    return max(samples, key=lambda sample: sample["ops_per_s"])


@dataclass
class Runs:
    samples: list[Sample]

    def __getitem__(self, name: str) -> float:
        """The median of a field."""
        return float(statistics.median(sample[name] for sample in self.samples))

    def worst(self, name: str) -> float:
        return float(max(sample[name] for sample in self.samples))

    def typical(self, name: str) -> Sample:
        """The run with the median value of a field."""
        return sorted(self.samples, key=lambda sample: sample[name])[len(self.samples) // 2]


@dataclass
class Rig:
    binary: Path
    work: Path
    runs: int
    seconds: float
    node_arguments: list[str]
    idle_logs: int
    rounds: int
    endurance_s: float
    # Multiplies the sizes of the key-value engine's data and caches.
    kv_scale: float = 1.0
    peers: Path | None = None
    # Another btrlog, for the cases that compare two.
    against: Path | None = None
    # Every run of the current case, for its JSON.
    history: dict[str, list[Sample]] = field(default_factory=dict)

    def in_turn(self, contenders: Mapping[str, Callable[[], Sample]]) -> list[Runs]:
        """Alternates between them, so that a slow spell of the machine falls on all alike."""
        samples: dict[str, list[Sample]] = {name: [] for name in contenders}
        self.history.update(samples)
        for number in range(1, self.runs + 1):
            for name, measure in contenders.items():
                print(f"  run {number} of {self.runs}: {name}", file=sys.stderr)
                samples[name].append(measure())
        return [Runs(each) for each in samples.values()]

    @contextlib.contextmanager
    def directory(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.work) as path:
            yield Path(path)

    def compile(self, name: str, *libraries: str) -> Path:
        program = self.work / name
        if not program.exists():
            run([find_program("cc", "gcc"), "-O2", "-o", program, ROOT / "bench" / f"{name}.c", *libraries])
        return program

    def floor(self, in_flight: int, record_size: int = 128, pack_size: int = 0) -> Sample:
        sample: Sample = json.loads(
            run([self.compile("floor"), self.work, self.seconds, in_flight, record_size, pack_size])
        )
        return sample
