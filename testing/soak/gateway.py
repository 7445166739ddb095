"""Two gateways, and four HTTP clients that append to two streams through both."""

import json
import random
import time
from collections import Counter
from functools import partial
from http.client import HTTPConnection, HTTPException
from typing import Any

from load import Fault, Load
from rig import PATIENCE_S, Failure, Process, Rig
from writer import PACE_S

BASIN = "soak-basin"
STREAMS = ["even", "odd"]
CLIENTS = 4


class Gateway(Load):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig, "gateway", [f"{BASIN}/{stream}" for stream in STREAMS])
        self.token = rig.key.read_text().splitlines()[-1]
        self.addresses = [rig.free_address(), rig.free_address()]
        self.gateways = [self.start(0), self.start(1)]
        for path in [f"basins/{BASIN}", *(f"streams/{stream}" for stream in STREAMS)]:
            self.demand(0, "PUT", path)
        self.is_finishing = False
        self.answers: Counter[int] = Counter()
        self.clients = [rig.spawn(partial(self.append, client)) for client in range(CLIENTS)]

    def start(self, index: int) -> Process:
        options = ("--listen", self.addresses[index], "--secret", self.rig.secret)
        return self.rig.serve(f"gateway-{index}", "serve", *options)[0]

    def request(self, index: int, method: str, path: str, body: object = None) -> tuple[int, Any]:
        connection = HTTPConnection(self.addresses[index], timeout=PATIENCE_S)
        headers = {"Authorization": f"Bearer {self.token}", "S2-Basin": BASIN}
        try:
            if body is None:
                connection.request(method, f"/v1/{path}", headers=headers)
            else:
                connection.request(
                    method, f"/v1/{path}", json.dumps(body), headers | {"Content-Type": "application/json"}
                )
            response = connection.getresponse()
            return response.status, json.loads(response.read())
        finally:
            connection.close()

    def demand(self, index: int, method: str, path: str) -> Any:
        status, answer = self.request(index, method, path)
        if status >= 300:
            raise Failure(f"gateway-{index} answered {method} {path} with {status}: {answer}")
        return answer

    def append(self, client: int) -> None:
        """Each stream has a client on each gateway, so one of them is passed on. A failed append is not repeated."""
        dice = random.Random(f"{self.rig.seed} client {client}")
        index, stream = client % 2, STREAMS[client // 2]
        while not self.is_finishing:
            time.sleep(2 * PACE_S)
            keys = self.ledger.take(dice.randint(1, 4))
            body = {"records": [{"body": self.ledger.row(key)} for key in keys]}
            try:
                status, answer = self.request(index, "POST", f"streams/{stream}/records", body)
            except (ConnectionError, HTTPException):
                continue
            if status == 200:
                for number, key in enumerate(keys, answer["start"]["seq_num"]):
                    self.ledger.acknowledge(key, number)
                self.answers[client] += 1
            elif status != 503:
                raise Failure(f"gateway-{index} answered an append with {status}: {answer}")

    def faults(self) -> list[Fault]:
        return [self.pause_first, self.kill_second]

    def pause_first(self) -> None:
        """That hands its streams to the second. It is never killed, so that a leak has time to show."""
        with self.gateways[0].paused():
            self.await_answers(range(1, CLIENTS, 2))

    def kill_second(self) -> None:
        self.gateways[1].stop()
        time.sleep(self.dice.uniform(0, 4))
        self.gateways[1] = self.start(1)

    def await_answers(self, clients: range) -> None:
        # The first answer may have been on its way.
        earlier = self.answers.copy()
        self.rig.wait("the HTTP clients", lambda: all(self.answers[it] > earlier[it] + 1 for it in clients))

    def settle(self) -> None:
        self.await_answers(range(CLIENTS))

    def read(self, index: int, stream: str) -> list[tuple[str, int]]:
        tail = self.demand(index, "GET", f"streams/{stream}/records/tail")["tail"]["seq_num"]
        rows: list[tuple[str, int]] = []
        while len(rows) < tail:
            page = self.demand(index, "GET", f"streams/{stream}/records?seq_num={len(rows)}")["records"]
            if not page:
                raise Failure(f"gateway-{index} has no record {len(rows)} of {stream}, whose tail is {tail}")
            rows += [(record["body"], record["seq_num"]) for record in page]
        return rows

    def finish(self) -> None:
        self.is_finishing = True
        self.rig.wait("the HTTP clients to end", lambda: not any(it.is_alive() for it in self.clients))
        for index in (0, 1):
            self.ledger.compare(f"gateway-{index}", [row for stream in STREAMS for row in self.read(index, stream)])
