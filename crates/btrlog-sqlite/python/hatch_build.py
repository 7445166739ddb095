"""Puts the extension in the wheel. It makes a release build, unless BTRLOG_SQLITE_EXTENSION names the library."""

import os
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NAME = "libbtrlog_sqlite.so"


def build_extension() -> Path:
    root = Path(__file__).resolve().parents[3]
    subprocess.run(["cargo", "build", "--release", "--package", "btrlog-sqlite"], cwd=root, check=True)
    return root / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / NAME


class Hook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = os.environ.get("BTRLOG_SQLITE_EXTENSION") or build_extension()
        build_data["force_include"][str(library)] = f"btrlog_sqlite/{NAME}"
        build_data["pure_python"] = False
        # SQLite loads it, so it is the same for every version of Python.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
