"""Standbys: how soon one takes over, and that none does while the writer lives."""

import base64
import contextlib
import random
import select
import signal
import statistics
import time
from collections.abc import Callable
from functools import partial

from ..cluster import Cluster, cluster
from ..process import Argument, BenchError, Process
from ..rig import Rig, Runs, Sample
from ..servers import pausable_minio
from ..table import MIB, Result, Row

LEASE_MS = 1000
LOG = "busy"
STANDBYS = 2
RECORD_SIZE = 128
TRICKLE_S = 0.01
# A second winner would show within a lease. The spread keeps the end from falling in step with the renewals.
DWELL_S = (1.5, 2.0)
# A standby's pipe takes less than this, so whoever has taken more is the writer.
UNREAD_MAX = 2 * MIB
OUTAGE_MIN_S = 3.0


def _start(nodes: Cluster, stack: contextlib.ExitStack, *arguments: Argument) -> Process:
    command = [nodes.rig.binary, "append", LOG, "--standby", "--lease", f"{LEASE_MS}ms", *arguments]
    return stack.enter_context(Process(command, nodes.variables))


def _await_waiting(standby: Process) -> None:
    standby.wait_until("it stood by", lambda: "waiting until" in standby.stderr())


def _record(standby: Process, number: int) -> bytes:
    return f"{standby.pid} {number} ".encode().ljust(RECORD_SIZE, b".")


def _acked(standby: Process) -> list[int]:
    return [int(line) for line in standby.stdout().split("\n")[:-1]]


def _verify(nodes: Cluster, everyone: list[Process]) -> int:
    nodes.command("fence", LOG)
    log = {it["lsn"]: base64.b64decode(it["data"]) for it in nodes.command("read", LOG)}
    acked = [(lsn, _record(each, number)) for each in everyone for number, lsn in enumerate(_acked(each))]
    if lost := [lsn for lsn, record in acked if log.get(lsn) != record]:
        raise BenchError(f"acknowledged records are lost, from LSN {min(lost)} on: report this")
    return len(acked)


def _rounds(rig: Rig, mode: str, end: Callable[[Process], None]) -> Sample:
    """Ends the writer again and again. The winner of each round is the writer of the next."""
    dice, times_ms, winners = random.Random(1), [], []
    with cluster(rig, [()] * (3 if mode == "quorum" else 0)) as nodes, contextlib.ExitStack() as stack:
        nodes.command("create", LOG, "--mode", mode)
        everyone: list[Process] = []

        def start() -> Process:
            everyone.append(_start(nodes, stack, "--acks"))
            everyone[-1].send(_record(everyone[-1], 0) + b"\n")
            return everyone[-1]

        writer = start()
        standbys: list[Process] = []
        writer.wait_until("it had committed", writer.stdout)
        for number in range(rig.rounds + 1):
            while len(standbys) < STANDBYS:
                standbys.append(start())
                _await_waiting(standbys[-1])
            for count in range(1, round(dice.uniform(*DWELL_S) / TRICKLE_S)):
                time.sleep(TRICKLE_S)
                writer.send(_record(writer, count) + b"\n")
            winners.append(1 + sum(bool(each.stdout()) for each in standbys))
            if winners[-1] > 1:
                raise BenchError(f"round {number} had {winners[-1]} winners: report this")
            if number < rig.rounds:
                began = time.monotonic()
                end(writer)
                standbys[0].wait_until("a standby had committed", lambda: any(map(Process.stdout, standbys)), 0.001)
                times_ms.append(1000 * (time.monotonic() - began))
                writer = next(filter(Process.stdout, standbys))
                standbys.remove(writer)
        for each in [*standbys, writer]:
            each.kill(signal.SIGKILL)
        nodes.check()
        return {"times_ms": times_ms, "winners": winners[1:], "verified": _verify(nodes, everyone)}


def _hand_over(rig: Rig, end: Callable[[Process], None], limit_ms: int, note: str) -> Result:
    rows = []
    for mode in ("quorum", "bucket"):
        sample = _rounds(rig, mode, end)
        rig.history[mode] = [sample]
        slowest = Row(f"{mode}: slowest round, ms", max(sample["times_ms"]))
        rows += [
            Row(f"{mode}: median round, ms", statistics.median(sample["times_ms"])),
            slowest.aim(f"at most {limit_ms:,}", slowest.value <= limit_ms) if mode == "quorum" else slowest,
            Row(f"{mode}: rounds with exactly one winner", sample["winners"].count(1), "rounds", rig.rounds),
            Row(f"{mode}: acknowledged records, all read back", sample["verified"]),
        ]
    common = (
        f"Each process is an `append --standby` with a lease of {LEASE_MS:,} ms. The writer commits about "
        f"{1 / TRICKLE_S:.0f} records a second up to its end, and {STANDBYS} standbys each have a record ready. "
        "A second winner or a lost record would have ended the case. Mode bucket has no nodes."
    )
    return Result(rows, f"{note} {common}")


def killed(rig: Rig) -> Result:
    """From kill -9 of the writer to a standby's first commit, --rounds times."""
    note = "The clock starts before the signal is sent."
    return _hand_over(rig, lambda writer: writer.kill(signal.SIGKILL), LEASE_MS + 300, note)


def closed(rig: Rig) -> Result:
    """From the start of a clean close to a standby's first commit, --rounds times."""
    return _hand_over(
        rig, Process.end_input, 200, "The clock starts before the writer's input ends, so before it closes."
    )


class _Contenders:
    """Standbys that all have endless input, so that whichever is the writer is under full load."""

    def __init__(self, start: Callable[[], Process]) -> None:
        self._start = start
        dice, safe = random.Random(1), bytes.maketrans(b"\r\n", b"rn")
        lines = (dice.randbytes(RECORD_SIZE).translate(safe) + b"\n" for _ in range(1 << 17))
        self._input = memoryview(b"".join(lines))
        self.taken = {start(): 0 for _ in range(1 + STANDBYS)}
        self.exits: list[str] = []
        self._living = list(self.taken)

    def feed_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for each in select.select([], self._living, [], 0.05)[1]:
                try:
                    self.taken[each] += each.offer(self._input[self.taken[each] % len(self._input) :])
                except BrokenPipeError:
                    self.exits.append(each.stderr().strip())
                    self._living[self._living.index(each)] = successor = self._start()
                    self.taken[successor] = 0

    def writers(self) -> int:
        return sum(size > UNREAD_MAX for size in self.taken.values())

    def records(self) -> int:
        return sum(self.taken.values()) // (RECORD_SIZE + 1)


def _endure(rig: Rig, outage_s: float) -> Sample:
    part_s = max(rig.endurance_s - outage_s, 3 * OUTAGE_MIN_S) / 3
    with (
        pausable_minio(rig) as (variables, paused),
        cluster(rig, variables=variables) as nodes,
        contextlib.ExitStack() as stack,
    ):
        nodes.command("create", LOG, "--retain-size", "256MiB")
        contenders = _Contenders(partial(_start, nodes, stack, "--timeout", outage_s + 60))

        def rate(seconds: float) -> float:
            before = contenders.records()
            contenders.feed_for(seconds)
            return (contenders.records() - before) / seconds

        sample: Sample = {"healthy": rate(part_s)}
        nodes.kill(next(iter(nodes.nodes)))
        sample["two_nodes"] = rate(part_s)
        with paused():
            sample["outage"] = rate(outage_s)
        sample["afterwards"] = rate(part_s)
        nodes.check()
        if contenders.writers() == 0:
            raise BenchError(f"nobody has written: {contenders.exits}")
        info = nodes.command("info", LOG)[0]
        return sample | {"failovers": contenders.writers() - 1, "exits": contenders.exits, "info": info}


def endurance(rig: Rig) -> Result:
    """Full load for --endurance seconds with two standbys, while a node is killed and the store goes down."""
    outage_s = max(rig.endurance_s / 10, OUTAGE_MIN_S)
    rig.history["endurance"] = [_endure(rig, outage_s)]
    runs, exits = Runs(rig.history["endurance"]), rig.history["endurance"][0]["exits"]
    rows = [
        Row("failovers", runs["failovers"]).aim("none", runs["failovers"] == 0),
        Row("writers or standbys that exited", len(exits)).aim("none", not exits),
        Row("appends/s with three nodes", runs["healthy"]),
        Row("appends/s with two", runs["two_nodes"]),
        Row("appends/s with two, and no store", runs["outage"]),
        Row("appends/s with two, and the store back", runs["afterwards"]).aim("above 0", runs["afterwards"] > 0),
    ]
    note = (
        f"One run. Each process is an `append --standby` with a lease of {LEASE_MS:,} ms, whose input never runs dry, "
        "and a `--timeout` that outlasts the outage. Rates are of the input that they took, with datagrams of the "
        f"default size. The node stays dead. The store is MinIO, stopped with SIGSTOP for {outage_s:g} s, during which "
        "the writer stalls once the nodes' journals are full."
    )
    return Result(rows, " ".join([note, *(f"One said: {' '.join(said.split())}" for said in exits[:3])]))
