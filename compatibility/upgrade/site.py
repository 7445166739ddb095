"""A folder with a store and three nodes, on which either version can run."""

import hashlib
import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .builds import Version
from .process import Command, Process, demand, wait_until

NODES = (0, 1, 2)


class Site:
    def __init__(self, folder: Path, old: Version, new: Version, seed: int) -> None:
        self.folder, self.old, self.new, self.seed = folder, old, new, seed
        self.store = folder / "store"
        self.nodes: dict[int, Process] = {}
        self.has_secret = False
        self._addresses: dict[int, str] = {}
        self._processes: list[Process] = []
        (folder / "output").mkdir()

    def start(self, version: Version, command: Command, key: str = "shop.key", **more: str) -> Process:
        variables = {
            "PATH": f"{version.btrlog.parent}:{os.environ['BTRLOG_TEST_PG']}:/usr/bin:/bin",
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder),
            "LD_LIBRARY_PATH": str(version.prefix / "lib"),
            "BTRLOG_STORE": str(self.store),
        }
        if self.has_secret:
            variables["BTRLOG_KEY_FILE"] = str(self.folder / key)
        stem = self.folder / f"output/{len(self._processes):04}-{version.name}"
        self._processes.append(Process(command, self.folder, variables | more, stem))
        return self._processes[-1]

    def attempt(self, version: Version, *words: str | int | Path, key: str = "secret", text: str = "") -> Process:
        process = self.start(version, [version.btrlog, *words], key)
        with suppress(BrokenPipeError):
            process.input.write(text.encode())
        process.input.close()
        return process.wait()

    def run(self, version: Version, *words: str | int | Path, key: str = "secret", text: str = "") -> Process:
        return self.attempt(version, *words, key=key, text=text).wait(0)

    def ask(self, version: Version, *words: str | int | Path) -> Any:
        return json.loads(self.run(version, *words, "--json").lines[-1])

    def make_keys(self) -> None:
        self.run(self.old, "key", "init", "--out", "secret")
        for name in ("shop", "revoked", "spare"):
            issue = ("key", "issue", "--secret", "secret", "--prefix", "shop/", "--rights", "read,write,admin")
            self.run(self.old, *issue, "--out", f"{name}.key")
        self.has_secret = True

    def node_command(self, version: Version, index: int) -> Command:
        options = ["--journal-size", "64M", "--threads", "1", "--listen", self._addresses.get(index, "127.0.0.1:0")]
        secret = ["--secret", "secret"] if self.has_secret else []
        return [version.btrlog, "node", "--json", "--dir", f"node-{index}", *options, *secret]

    def start_nodes(self, version: Version, *indexes: int) -> None:
        for index in indexes:
            self.nodes[index] = self.start(version, self.node_command(version, index))
        for index in indexes:
            self.nodes[index].await_output()
            self._addresses[index] = json.loads(self.nodes[index].lines[0])["address"]

    def node_id(self, index: int) -> str:
        return str(json.loads(self.nodes[index].lines[0])["node_id"])

    def upgrade_nodes(self, *indexes: int) -> None:
        ids = [self.node_id(index) for index in indexes]
        for index in indexes:
            if self.nodes[index].code is None:
                self.nodes[index].stop()
        self.start_nodes(self.new, *indexes)
        demand(
            [self.node_id(index) for index in indexes] == ids,
            "a node has taken a new id, so it does not trust its journal",
        )

    def await_all_nodes(self) -> None:
        wait_until(lambda: self.ask(self.new, "status")["nodes_up"] == len(NODES), "`status` shows every node up")

    @contextmanager
    def frozen_nodes(self) -> Iterator[None]:
        """Nodes tidy when they see fit, which a comparison of files must not blame on another process."""
        running = [node for node in self.nodes.values() if node.code is None]
        for node in running:
            node.send(signal.SIGSTOP)
            os.waitid(os.P_PID, node.pid, os.WSTOPPED | os.WNOWAIT)
        try:
            yield
        finally:
            for node in running:
                node.send(signal.SIGCONT)

    def files(self, *folders: str) -> dict[str, str]:
        found = (file for folder in folders for file in (self.folder / folder).rglob("*") if file.is_file())
        return {str(file.relative_to(self.folder)): hashlib.sha1(file.read_bytes()).hexdigest() for file in found}

    def changes(self, before: dict[str, str], *folders: str) -> list[str]:
        return sorted({name for name, _ in before.items() ^ self.files(*folders).items()})

    def close(self) -> None:
        for process in self._processes:
            process.kill()
