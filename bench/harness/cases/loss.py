"""A network that loses packets, while the quorum needs every answer."""

from ..cluster import cluster
from ..network import namespace
from ..process import find_program, run
from ..rig import Rig, Sample
from ..table import Result, compare

PERCENT = 1


def loss(rig: Rig) -> Result:
    """One in flight with a node down, at MTU 1,500, when 1% of the packets are lost each way. Needs root."""
    with namespace() as inside, cluster(rig, launcher=inside) as nodes:
        nft = [*inside, find_program("nft", "nftables")]
        nodes.kill(next(iter(nodes.nodes)))

        def measure(percent: int) -> Sample:
            # Dropped on arrival, since a drop on the way out would tell the sender.
            chain = f"type filter hook input priority 0; numgen random mod 1000 >= {1000 - 10 * percent} drop;"
            run(
                [*nft, f"flush ruleset; table ip loss {{ chain input {{ {chain} }}; }}" if percent else "flush ruleset"]
            )
            return nodes.append()

        clean, lossy = rig.in_turn({"no loss": lambda: measure(0), "loss": lambda: measure(PERCENT)})
    *rest, p99 = compare(lossy, "no loss", clean)
    return Result([*rest, p99.at_most(5)])
