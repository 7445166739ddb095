"""Three NATS servers with one JetStream stream that syncs every write, driven by publish.c."""

import contextlib
import json
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .process import BenchError, Process, find_program, free_ports, run
from .rig import Rig, Sample

STREAM = "log"
PAGE_SIZE = 4096
SETTINGS = """
server_name: {name}
listen: "127.0.0.1:{port}"
jetstream {{ store_dir: {directory}, sync_interval: always }}
cluster {{ name: bench, listen: "127.0.0.1:{route_port}", routes: {routes} }}
"""


def _ask(port: int, verb: str, request: Sample | None = None) -> Sample | None:
    """A call of the JetStream API about the stream. None if it fails, as it does until there is a leader."""
    body = json.dumps(request) if request else ""
    call = f"PUB $JS.API.STREAM.{verb}.{STREAM} answer {len(body)}\r\n{body}\r\n"
    with (
        contextlib.suppress(OSError),
        socket.create_connection(("127.0.0.1", port), timeout=2) as connection,
        connection.makefile("rb") as lines,
    ):
        connection.sendall(f'CONNECT {{"verbose":false}}\r\nSUB answer 1\r\n{call}'.encode())
        for line in lines:
            if line.startswith(b"MSG "):
                answer: Sample = json.loads(lines.read(int(line.split()[-1])))
                return None if "error" in answer else answer
    return None


def _written(server: Process) -> int:
    """The bytes of the pages that it has made dirty. A page counts again only once it has been written out."""
    fields = dict(line.split(": ") for line in Path(f"/proc/{server.pid}/io").read_text().splitlines())
    return int(fields["write_bytes"])


@dataclass
class Nats:
    rig: Rig
    version: str
    # By the server's name.
    ports: dict[str, int]
    servers: list[Process]

    def _written(self) -> list[int]:
        return list(map(_written, self.servers))

    def _settled(self) -> Sample:
        """The stream's state, once it has a leader and two followers that have stopped writing."""
        infos: list[Sample] = []

        def is_settled() -> bool:
            # A follower counts as current while it still copies from its Raft log to the stream.
            written = self._written()
            time.sleep(0.2)
            infos[:] = filter(None, [_ask(next(iter(self.ports.values())), "INFO")])
            cluster = infos[0]["cluster"] if infos else {}
            current = [follower for follower in cluster.get("replicas", []) if follower["current"]]
            return "leader" in cluster and len(current) == 2 and self._written() == written

        self.servers[0].wait_until("the stream had three current replicas", is_settled)
        return infos[0]

    def append(self, in_flight: int) -> Sample:
        """Publishes go straight to the stream's leader."""
        before, written = self._settled(), self._written()
        port = self.ports[before["cluster"]["leader"]]
        sample: Sample = json.loads(run([self.rig.compile("publish"), port, STREAM, self.rig.seconds, in_flight]))
        # Waiting for the followers also keeps their backlog out of the next contender's time.
        stored = self._settled()["state"]["last_seq"] - before["state"]["last_seq"]
        if stored != sample["acknowledged"]:
            raise BenchError(f"NATS acknowledged {sample['acknowledged']} publishes and stored {stored}")
        # With one in flight, a sync for each publish writes a page for each. Without syncs, many share a page.
        least = min(now - then for now, then in zip(self._written(), written, strict=True))
        if in_flight == 1 and least < stored * PAGE_SIZE:
            raise BenchError(f"a NATS server wrote only {least} bytes for {stored} publishes, so it did not sync each")
        return {**sample, "version": self.version}


@contextlib.contextmanager
def nats(rig: Rig) -> Iterator[Nats]:
    program = find_program("nats-server", "nats-server", [Path("/usr/sbin")])
    version = run([program, "--version"]).split()[-1].removeprefix("v")
    if [int(part) for part in version.split(".")[:2]] < [2, 10]:
        raise BenchError(f"nats-server {version} cannot sync every write: install 2.10 or later, as Debian 13 has")
    ports = free_ports(6)
    clients, routes = {f"n{index}": port for index, port in enumerate(ports[:3])}, ports[3:]
    urls = json.dumps([f"nats://127.0.0.1:{port}" for port in routes])
    with rig.directory() as directory, contextlib.ExitStack() as stack:
        servers = []
        for (name, port), route_port in zip(clients.items(), routes, strict=True):
            file, store = directory / f"{name}.conf", json.dumps(str(directory / name), ensure_ascii=False)
            file.write_text(SETTINGS.format(name=name, port=port, directory=store, route_port=route_port, routes=urls))
            servers.append(stack.enter_context(Process([program, "--config", file])))
            # Servers that dial each other at the same moment may never learn that they can hold a replica.
            servers[-1].wait_until("it was ready", lambda: "Server is ready" in servers[-1].stderr(), pause_s=0.3)
        stream = {"name": STREAM, "subjects": [STREAM], "storage": "file", "num_replicas": 3}
        servers[0].wait_until("the stream was created", lambda: _ask(ports[0], "CREATE", stream), 0.2, patience_s=45)
        yield Nats(rig, version, clients, servers)
