"""The commands that the release documents, given to the new binary."""

import os
import re
import shlex
import signal
import socket
from contextlib import suppress
from itertools import groupby

from . import blocks
from .blocks import Block
from .process import demand
from .site import Site

# A block with one of these is only parsed: it needs other software or another machine, or takes minutes.
NOT_RUN = re.compile(r"docker|kubectl|systemctl|host=db|store bench|write-amp|bench/run")
# These lines build or test the release itself.
LEFT_OUT = re.compile(r"^(\S+=\S+ )?(cargo |\.ci/|crates/btrlog-c/install|export PKG_CONFIG_PATH)")
# Here each block goes on from the last.
STORIES = ("docs/c.md", "docs/postgresql.md")

FRAME = """
set -e
serving=''
# A command that would run for ever has worked once it prints a line. It runs until the next one.
btrlog() {
  [[ -z $serving ]] || { kill "$serving"; wait "$serving"; serving=''; }
  [[ $1 == node || $* == *--follow* ]] || { command btrlog "$@"; return; }
  rm -f served
  "$(type -P btrlog)" "$@" >served &
  serving=$!
  until [[ -s served ]]; do kill -0 "$serving"; sleep 0.05; done
}
trap '[[ ! -e data/postmaster.pid ]] || pg_ctl stop -D data -m immediate' EXIT
"""
NODES = "btrlog dev --journal-size 64M & btrlog create first\n"
SECRET = "btrlog key init --out etc-btrlog/secret\n"
JOURNAL = """
btrlog node --store bucket --dir var-btrlog
command btrlog create --store bucket orders --replicas 1
{ seq 3; sleep 600; } | "$(type -P btrlog)" append --store bucket orders --acks >acks &
until [[ -s acks ]]; do sleep 0.05; done
kill -KILL $! "$serving"; serving=''
btrlog create orders-saved
"""
# What a block takes for granted, by a word in it.
PRELUDES = {
    "set orders --mode": NODES + "btrlog create orders\n",
    "create orders --fallback": NODES,
    "node.toml": SECRET,
    "limit set": NODES,
    "inspect": JOURNAL,
}


def _invocations(block: Block) -> list[list[str]]:
    found = []
    for line in block.code.split("\n"):
        line = re.sub(r'"\$\(.*\)"', '"2020-01-01 00:00:00Z"', line)
        line = re.sub(r"run --rm (-T )?client ", "-- btrlog ", line).replace("cargo run --release -- ", "btrlog ")
        for match in re.finditer(r"(?:^|\| |-- )btrlog (?=(.*?)(?: -- | [&<>#]|$))", line):
            found.append(shlex.split(match[1]))
    return found


def _parse(site: Site, pages: list[Block]) -> None:
    commands = [words for block in pages for words in _invocations(block)]
    demand(commands, "the release documents no command")
    for words in commands:
        site.run(site.new, *words, "--help")
    print(f"  {len(commands)} commands parse", flush=True)


def _compare_lists(site: Site) -> None:
    """The tests hold each version's lists to its binary."""
    kept = {line for file in site.new.source.glob("compatibility/api/*") for line in file.read_text().split("\n")}
    for file in site.old.source.glob("compatibility/api/*"):
        if not file.name.startswith("btrlog"):
            gone = set(file.read_text().split("\n")) - kept
            demand(not gone, f"the new code lacks these of {file.name}: {sorted(gone)}")


def _localise(site: Site, text: str) -> str:
    for old, new in {
        "s3://bucket/wal": "bucket",
        "/var/lib/btrlog": "var-btrlog",
        "/etc/btrlog": "etc-btrlog",
        # An address of its own, so that the ports can stay.
        "10.0.0.1": f"127.1.{os.getpid() // 250 % 250}.{os.getpid() % 250 + 1}",
        "crates/": f"{site.old.source}/crates/",
        "target/debug/examples": str(site.new.built),
    }.items():
        text = text.replace(old, new)
    return text


def _script(story: list[Block]) -> str:
    lines = [line for block in story for line in block.code.split("\n") if not LEFT_OUT.match(line)]
    code = "\n".join(lines)
    code = re.sub(r"^(.*\S) +# exit (\d+)$", r"\1 && false || [[ $? == \2 ]]", code, flags=re.MULTILINE)
    return "".join(prelude for word, prelude in PRELUDES.items() if word in code) + code


def _run(site: Site, name: str, script: str) -> None:
    folder = site.folder / name
    (folder / "etc-btrlog").mkdir(parents=True)
    [config] = blocks.in_pages(site.old.source, "toml")
    # Its paths count from the file.
    config_text = re.sub(r'"(?=bucket|var-|etc-)', '"../', _localise(site, config.code))
    (folder / "etc-btrlog/node.toml").write_text(config_text)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {"PKG_CONFIG_PATH": f"{site.new.prefix}/lib/pkgconfig", "PGPORT": str(port)}
    # These beat the config file, whose node would not fit every machine.
    variables |= {"BTRLOG_JOURNAL_SIZE": "64M", "BTRLOG_THREADS": "1"}
    (folder / "script").write_text(f"cd {name}\nunset BTRLOG_STORE\n{FRAME}{_localise(site, script)}\n")
    shell = site.start(site.new, ["bash", folder / "script"], **variables)
    shell.input.close()
    try:
        shell.wait(0)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


def commands(site: Site) -> None:
    pages = blocks.in_pages(site.old.source, "sh")
    _compare_lists(site)
    _parse(site, pages)
    count = 0
    runnable = (block for block in pages if not NOT_RUN.search(block.code))
    for _, group in groupby(runnable, lambda block: block.file if block.file in STORIES else block.name):
        story = list(group)
        if script := _script(story):
            _run(site, story[0].name, script)
            count += len(story)
    print(f"  {count} of {len(pages)} shell blocks run; the others build, deploy or measure", flush=True)
