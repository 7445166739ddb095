"""Builds the release and the new code from git, and the programs that use each."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import blocks

REPOSITORY = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).resolve().parent / "programs"
BUILD_SECONDS = 3600

# The changelog's step for a program that relied on the library's TLS provider.
TLS_STEP = "let _ = rustls::crypto::ring::default_provider().install_default();"

MANIFEST = """
[package]
name = "documented"
version = "0.0.0"
edition = "2024"

[dependencies]
btrlog = { path = "../../crates/btrlog", features = ["testing"] }
btrlog-kv = { path = "../../crates/btrlog-kv" }
btrlog-mock = { path = "../btrlog-mock" }
btrlog-node = { path = "../../crates/btrlog-node" }
btrlog-slatedb = { path = "../../crates/btrlog-slatedb" }
object_store = { version = "0.14", default-features = false, features = ["aws-base", "fs"] }
pollster = "0.4"
rustls = { version = "0.23", default-features = false, features = ["ring"] }
slatedb = { version = "=0.18.0", default-features = false }
tempfile = "3"
tokio = { version = "1", features = ["macros", "rt-multi-thread"] }
"""


@dataclass(frozen=True)
class Version:
    name: str
    source: Path
    btrlog: Path
    built: Path
    """What cargo has made of `source`."""
    prefix: Path
    """Where the C library is installed."""
    slate: Path
    c_writer: Path


def _call(*command: str | Path, cwd: Path | None = None) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "CARGO_TARGET_DIR"}
    variables["CARGO_PROFILE_DEV_DEBUG"] = "false"
    subprocess.run(command, cwd=cwd, env=variables, check=True, timeout=BUILD_SECONDS, stdout=subprocess.DEVNULL)


def _export(revision: str, folder: Path) -> None:
    """Leaves a folder alone that has this commit, so that cargo need not build it again."""
    git = ["git", "-C", str(REPOSITORY)]
    commit = subprocess.check_output([*git, "rev-parse", "--verify", f"{revision}^{{commit}}"])
    stamp = folder / ".commit"
    if stamp.exists() and stamp.read_bytes() == commit:
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    # With the commit's own times, cargo could take another commit's build for this one's.
    archive = subprocess.check_output([*git, "archive", revision])
    subprocess.run(["tar", "--extract", "--touch", "--directory", folder], input=archive, check=True)
    stamp.write_bytes(commit)


def _write(file: Path, text: str) -> None:
    if not file.exists() or file.read_text() != text:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def _install_c(source: Path, built: Path, prefix: Path) -> None:
    _call(source / "crates/btrlog-c/install", "--from", built, "--prefix", prefix)


def release(revision: str, built: Path | None, folder: Path) -> Version:
    source, prefix = folder / "release", folder / "release-prefix"
    _export(revision, source)
    if built is None:
        target = folder / "release-target"
        targets = ["--workspace", "--bins", "--lib", "--examples"]
        _call("cargo", "build", "--locked", "--target-dir", target, *targets, cwd=source)
        built = target / "debug"
    _install_c(source, built, prefix)

    slate, c_writer, deps = folder / "release-slate", folder / "c-writer", built / "deps"
    if not slate.exists() or slate.stat().st_mtime < (PROGRAMS / "slate.rs").stat().st_mtime:
        crates = ("btrlog", "btrlog_slatedb", "slatedb", "tokio")
        externs = [f"--extern={it}={max(deps.glob(f'lib{it}-*.rlib'), key=os.path.getmtime)}" for it in crates]
        _call("rustc", "--edition=2024", f"-Ldependency={deps}", *externs, PROGRAMS / "slate.rs", "-o", slate)
    _call("cc", PROGRAMS / "append.c", f"-I{prefix}/include", f"-L{prefix}/lib", "-lbtrlog", "-o", c_writer)
    return Version("old", source, built / "btrlog", built, prefix, slate, c_writer)


def successor(revision: str, btrlog: Path | None, old: Version, folder: Path) -> Version:
    """The release's examples join the new workspace as one crate, so they get its versions of all dependencies."""
    source, prefix, target = folder / "new", folder / "new-prefix", folder / "new-target"
    _export(revision, source)
    if not target.exists():
        # Most dependencies are the same.
        shutil.copytree(
            old.built, target / "debug", ignore=shutil.ignore_patterns("*btrlog*", "examples", "incremental")
        )

    crate, examples = source / "testing/documented", old.source / "crates/btrlog-slatedb/examples"
    programs = {file.stem: file.read_text() for file in [*examples.glob("*.rs"), PROGRAMS / "slate.rs"]}
    programs["latency-amended"] = programs["latency"].replace("let s3 =", f"{TLS_STEP} let s3 =", 1)
    programs["blocks"] = blocks.rust_program(old.source)
    _write(crate / "Cargo.toml", MANIFEST)
    for name, text in programs.items():
        _write(crate / f"src/bin/{name}.rs", text)
    packages = ["documented", "btrlog-c", *([] if btrlog else ["btrlog-cli"])]
    _call("cargo", "build", "--target-dir", target, *(f"--package={it}" for it in packages), cwd=source)

    built = target / "debug"
    _install_c(source, built, prefix)
    return Version("new", source, btrlog or built / "btrlog", built, prefix, built / "slate", old.c_writer)
