"""The logs and databases that are upgraded. Each can be written and checked by either version."""

import base64
import json
from abc import ABC, abstractmethod

from .builds import Version
from .load import Load, payload
from .process import Command, Process, demand
from .site import Site

SMALL_SEGMENTS = ("--segment-size", "128K")


class Subject(ABC):
    key = "shop.key"

    def __init__(self, site: Site, name: str) -> None:
        self.site, self.name = site, name
        self.loads: list[Load] = []

    @abstractmethod
    def command(self, version: Version, evicts: bool) -> Command: ...

    @abstractmethod
    def check(self, version: Version) -> None:
        """Demands all that any of its loads has been told is durable, and nothing that none has sent."""

    def payload(self, writer: int, number: int) -> str:
        return payload(self.site.seed, f"{self.name}#{writer}", number)

    def line(self, writer: int, number: int) -> str:
        return self.payload(writer, number)

    def write(self, version: Version, evicts: bool = False) -> Load:
        """`evicts` says that the last writer has not closed."""
        writer = len(self.loads)
        process = self.site.start(version, self.command(version, evicts), self.key)
        self.loads.append(Load(process, lambda number: self.line(writer, number)))
        return self.loads[-1]


class Log(Subject):
    def __init__(self, site: Site, name: str) -> None:
        super().__init__(site, name)
        self.first = 1

    def command(self, version: Version, evicts: bool) -> Command:
        return [version.btrlog, "append", self.name, "--acks", *(["--take-over"] if evicts else [])]

    def acknowledged(self) -> dict[int, str]:
        records: dict[int, str] = {}
        for writer, load in enumerate(self.loads):
            for number, lsn in enumerate(map(int, load.process.lines), 1):
                demand(lsn not in records, f"{self.name}: LSN {lsn} was acknowledged twice")
                records[lsn] = self.payload(writer, number)
        return records

    def follow(self, version: Version) -> Process:
        return self.site.start(version, [version.btrlog, "read", self.name, "--follow", "--format", "jsonl"])

    def trim(self, version: Version, before: int, expected: int | None = None) -> None:
        self.first = self.site.ask(version, "trim", self.name, "--before", before)["first_lsn"]
        demand(self.first == (expected or before), f"{self.name}: a trim before {before} stopped at {self.first}")

    def compare(self, reader: Process, expected: dict[int, str]) -> range:
        """Returns the LSNs that the reader has printed."""
        records = {it["lsn"]: base64.b64decode(it["data"]).decode() for it in map(json.loads, reader.lines)}
        lsns = range(min(records, default=1), max(records, default=0) + 1)
        demand(list(records) == list(lsns), f"{reader.title} has a gap")
        demand(len(set(records.values())) == len(reader.lines), f"{reader.title} has a record twice")
        sent = {self.payload(writer, it + 1) for writer, load in enumerate(self.loads) for it in range(load.sent)}
        wrong = [lsn for lsn, data in records.items() if data not in sent or data != expected.get(lsn, data)]
        demand(not wrong, f"{reader.title} has changed records: {wrong[:10]}")
        return lsns

    def check(self, version: Version) -> None:
        expected = self.acknowledged()
        lsns = self.compare(self.site.run(version, "read", self.name, "--format", "jsonl", key="shop.key"), expected)
        lost = [lsn for lsn in expected if lsn >= self.first and lsn not in lsns]
        demand(not lost, f"{self.name} has lost {len(lost)} acknowledged records: {lost[:10]}")
        self.site.run(version, "verify", self.name)


class Chain(Log):
    def command(self, version: Version, evicts: bool) -> Command:
        return super().command(version, evicts=False)


class CLog(Log):
    def command(self, version: Version, evicts: bool) -> Command:
        return [version.c_writer, self.site.store, self.name]


class Map(Subject):
    """Each writer overwrites its own keys in turn."""

    KEYS = 61

    def line(self, writer: int, number: int) -> str:
        return f"{writer}-{number % self.KEYS}\t{self.payload(writer, number)}"

    def compare(self, scan: Process) -> None:
        found = dict(line.split("\t") for line in scan.wait(0).lines)
        for writer, load in enumerate(self.loads):
            entries = {key: found.pop(key) for key in list(found) if key.startswith(f"{writer}-")}
            last = max((int(value.split(":")[1]) for value in entries.values()), default=0)
            demand(last >= load.acknowledged, f"{scan.title} has lost commits {last + 1} to {load.acknowledged}")
            lines = (self.line(writer, it + 1) for it in range(min(last, load.sent)))
            demand(entries == dict(line.split("\t") for line in lines), f"{scan.title} has changed entries")
        demand(not found, f"{scan.title} has keys that nobody wrote")


class KeyValue(Map):
    def __init__(self, site: Site, name: str, is_on_log: bool = True) -> None:
        super().__init__(site, name)
        self.log = ["--log", name] if is_on_log else []
        self.directory = name.replace("/", "-")
        self._moves = 0

    def kv(self, *words: str) -> list[str]:
        return ["kv", "--db", self.directory, *self.log, "--checkpoint-size", "256K", *words]

    def command(self, version: Version, evicts: bool) -> Command:
        return [version.btrlog, *self.kv("import", "--acks")]

    def restore(self, version: Version) -> None:
        """Goes on in an empty directory."""
        self._moves += 1
        self.directory = f"{self.name.replace('/', '-')}-{self._moves}"
        self.site.run(version, *self.kv("restore"), key="shop.key")

    def check(self, version: Version) -> None:
        self.compare(self.site.run(version, *self.kv("scan", "--unnamed"), key="shop.key"))
        self.site.run(version, *self.kv("check"), key="shop.key")


class Slate(Map):
    key = "secret"

    def command(self, version: Version, evicts: bool) -> Command:
        return [version.slate, "put", self.site.store, "slate"]

    def check(self, version: Version) -> None:
        self.compare(self.site.start(version, [version.slate, "scan", self.site.store, "slate"], self.key))
