"""The program of bench/peers, which measures the key-value engine beside others."""

import functools
import json
import os
import subprocess
from pathlib import Path

from .process import Argument, BenchError, run
from .rig import ROOT, Rig, Runs, cargo_build

ROCKSDB = "rocksdb=11.8"


@functools.cache
def _build() -> Path:
    if not os.environ.get("ROCKSDB_LIB_DIR"):
        # Not with `run`, since the installer needs the user's environment.
        installed = subprocess.run([ROOT / ".ci/install", ROCKSDB], stdout=subprocess.PIPE, text=True, check=False)
        if installed.returncode != 0:
            raise BenchError("RocksDB cannot be installed: set ROCKSDB_LIB_DIR to the directory of a release build")
        os.environ["ROCKSDB_LIB_DIR"] = str(Path(installed.stdout.strip()).parent / "lib")
    problem = "bench/peers does not build: it needs SQLite, on Debian from the package libsqlite3-dev"
    return cargo_build(["--manifest-path", ROOT / "bench/peers/Cargo.toml"], problem) / "btrlog-peers"


def program(rig: Rig) -> Path:
    return rig.peers or _build()


def by_engine(rig: Rig, *arguments: Argument) -> dict[str, Runs]:
    """Runs one of its commands in the scratch directory."""
    runs: dict[str, Runs] = {}
    for sample in map(json.loads, run([program(rig), *arguments, "--dir", rig.work]).splitlines()):
        runs.setdefault(sample["engine"], Runs([])).samples.append(sample)
        rig.history.setdefault(sample["engine"], []).append(sample)
    return runs
