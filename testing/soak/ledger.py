"""What a load has sent and what was acknowledged. It is kept outside btrlog, and judges what btrlog gives back."""

import hashlib
import threading
from collections.abc import Iterable

from rig import Failure

# A row is `KEY<TAB>VALUE`. The number is its LSN, if its source has one.
Rows = Iterable[tuple[str, int | None]]


def lines(text: str) -> Rows:
    return ((line, None) for line in text.splitlines())


class Ledger:
    def __init__(self, name: str, seed: int) -> None:
        self.name, self.seed = name, seed
        self.sent = 0
        self.acknowledged: list[tuple[int, int | None]] = []
        self.comparisons = 0
        self.lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.acknowledged)

    def row(self, key: int) -> str:
        digest = hashlib.sha256(f"{self.seed} {self.name} {key}".encode()).digest()
        # One in 256 takes more than a datagram or a page.
        repeats = 200 if digest[0] == 0 else 1 + digest[1] % 4
        return f"{key}\t{digest.hex() * repeats}"

    def take(self, count: int) -> range:
        """New keys. None is sent twice, so one that is there twice is the product's doing."""
        with self.lock:
            self.sent += count
            return range(self.sent - count, self.sent)

    def acknowledge(self, key: int, lsn: int | None) -> None:
        self.acknowledged.append((key, lsn))

    def compare(self, source: str, rows: Rows, count: int | None = None) -> None:
        """The rows must have the first `count` acknowledgements, or all. Others may be there if they were sent."""
        found: dict[int, int | None] = {}
        for row, lsn in rows:
            text = row.partition("\t")[0]
            if not text.isdecimal() or int(text) >= self.sent or row != self.row(int(text)):
                raise Failure(f"{self.name}: {source} has a row that was never sent: {row[:100]!r}")
            if int(text) in found:
                raise Failure(f"{self.name}: {source} has key {text} twice")
            found[int(text)] = lsn
        expected = self.acknowledged[:count]
        if missing := [key for key, _ in expected if key not in found]:
            raise Failure(f"{self.name}: {source} lacks {len(missing)} acknowledged keys, from {missing[:10]} on")
        for key, lsn in expected:
            if found[key] != lsn:
                raise Failure(f"{self.name}: key {key} was acknowledged at {lsn}, and {source} has it at {found[key]}")
        self.comparisons += 1
