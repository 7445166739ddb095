"""A story's machine: no network but loopback, a home in memory, no rights, and none of the caller's variables."""

import os
import subprocess
from pathlib import Path

NOBODY = 65534
# The story's processes and mounts end with it.
UNSHARE = ["unshare", "--net", "--mount", "--ipc", "--pid", "--mount-proc", "--kill-child"]
# On the story's own /run, which also hides the sockets of the machine's servers.
HOME = Path("/run/reader")
OUTPUTS = Path("/run/outputs")
HOSTS = "127.0.0.1 localhost db db1\n127.0.0.2 db2\n"


def bind(source: Path, target: Path) -> None:
    if not target.exists():
        target.touch()
    subprocess.run(["mount", "--bind", "--read-only", source, target], check=True)


def furnish(binary: Path, extension: Path, counter: Path) -> dict[str, str]:
    """Sets up what `UNSHARE` has made, and returns the reader's variables."""
    if os.getpid() != 1:
        raise SystemExit("a story runs only in namespaces of its own")
    os.umask(0o022)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for directory in ("/run", "/dev/shm"):
        subprocess.run(["mount", "--types", "tmpfs", "tmpfs", directory], check=True)

    built, examples, temporary = HOME / "target/release", HOME / "target/debug/examples", Path("/run/tmp")
    for path in (HOME, built, examples, OUTPUTS, temporary, Path("/run/postgresql")):
        path.mkdir(parents=True)
        os.chown(path, NOBODY, NOBODY)
    # The reader may not be allowed into the directory of the build.
    bind(binary, built / "btrlog")
    bind(extension, built / "libbtrlog_sqlite.so")
    bind(counter, examples / "counter")
    Path("/run/hosts").write_text(HOSTS)
    bind(Path("/run/hosts"), Path("/etc/hosts"))
    return {
        "HOME": str(HOME),
        "TMPDIR": str(temporary),
        "LANG": "C.UTF-8",
        "PATH": f"{built}:{os.environ['BTRLOG_TEST_PG']}:/usr/bin:/bin",
    }
