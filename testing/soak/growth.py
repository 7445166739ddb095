"""Memory and open files of the processes that live through the whole run."""

import os
from contextlib import suppress
from pathlib import Path
from statistics import median

from rig import Failure, Process, Rig

# With fewer rounds, the second quarter is still warming up.
ROUNDS_MIN = 40
# How much a value swings from round to round without growing.
SLACK = {"MiB": 4, "files": 8}


def quarters(values: list[float]) -> list[float]:
    return [median(values[len(values) * part // 4 : len(values) * (part + 1) // 4]) for part in range(4)]


class Growth:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.rounds = 0
        self.samples: dict[Process, dict[str, list[float]]] = {}

    def sample(self) -> None:
        self.rounds += 1
        for process in filter(Process.is_alive, self.rig.processes):
            # They have none of btrlog in them.
            if process.name.startswith(("postgres-", "pg-client")):
                continue
            # A deposed writer may end at any moment.
            with suppress(FileNotFoundError, ProcessLookupError):
                home = Path(f"/proc/{process.child.pid}")
                _, resident, of_files, *_ = map(int, (home / "statm").read_text().split())
                files = len(os.listdir(home / "fd"))
                samples = self.samples.setdefault(process, {"MiB": [], "files": []})
                # The pages of files come and go with the machine's cache, and would hide a leak.
                samples["MiB"].append((resident - of_files) * os.sysconf("SC_PAGE_SIZE") / 2**20)
                samples["files"].append(files)

    def judge(self) -> None:
        print(f"\n{'median in each quarter':24}{'anonymous memory, MiB':>28}{'open files':>24}")
        grown = []
        for process, samples in sorted(self.samples.items(), key=lambda it: it[0].name):
            if len(samples["MiB"]) < self.rounds:
                continue
            medians = {unit: quarters(values) for unit, values in samples.items()}
            print(
                f"{process.name:24}",
                *(f"{it:6.1f}" for it in medians["MiB"]),
                *(f"{it:5.0f}" for it in medians["files"]),
            )
            grown += [f"{process.name} ({unit})" for unit, it in medians.items() if it[3] > it[1] * 1.25 + SLACK[unit]]
        if self.rounds < ROUNDS_MIN:
            print(f"Growth is not judged in fewer than {ROUNDS_MIN} rounds.")
        elif grown:
            raise Failure(f"these keep growing: {', '.join(grown)}")
