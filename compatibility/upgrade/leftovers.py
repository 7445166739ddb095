"""Writers and nodes of the release that somebody has forgotten to stop."""

import signal

from .estate import Estate
from .load import Load, advance
from .process import Process, demand, wait_until
from .site import NODES, Site


def _needs_no_nodes(estate: Estate) -> list[Load]:
    return [it.loads[-1] for it in estate.subjects if it.name.endswith(("bucket", "chain", "fallback", "local"))]


def _replace_writers(estate: Estate) -> None:
    """A directory has one process, so a primary's successor starts from the log."""
    site = estate.site
    for primary in estate.primaries:
        primary.restore(site.new)
    site.attempt(site.new, *estate.local.kv("put", "a", "b")).wait(4)
    estate.local.loads[-1].kill()
    advance(estate.write(site.new, evicts=True), 40)


def _left_behind(estate: Estate) -> list[Process]:
    others = [it.loads[-1].process for it in estate.subjects if it not in (estate.local, estate.postgres)]
    return [*others, estate.postgres.bridge]


def writers_run_on(site: Site) -> None:
    estate = Estate(site, has_secret=True)
    left, client = _left_behind(estate), estate.postgres.loads[-1]
    site.upgrade_nodes(*NODES)
    # These write to the store alone, so nothing has told them yet.
    advance(_needs_no_nodes(estate))
    # A bucket's writer fills its slots without reading the manifest, even once that is of the new version.
    for log in estate.logs:
        site.run(site.new, "hold", "set", log.name, "new", "--at", 20)
        site.run(site.new, "tidy", log.name)
    advance([it.loads[-1] for it in estate.subjects if it.name.endswith("bucket")], 200)

    _replace_writers(estate)
    client.finish()
    _finish(estate, left)


def writers_sleep(site: Site) -> None:
    """They wake when their epochs are closed, trimmed and tidied away, and know nothing of that."""
    estate = Estate(site, has_secret=False)
    left, client = _left_behind(estate), estate.postgres.loads[-1]
    for process in left:
        process.send(signal.SIGSTOP)
    site.upgrade_nodes(*NODES)
    _replace_writers(estate)
    client.finish()
    for log in estate.logs:
        site.run(site.new, "hold", "release", log.name, "audit")
        log.trim(site.new, max(log.acknowledged()) - 10)
        site.run(site.new, "tidy", log.name)
    for process in left:
        process.send(signal.SIGCONT)
    _finish(estate, left)


def _finish(estate: Estate, left: list[Process]) -> None:
    *writers, bridge = left
    for process in [*writers, *estate.followers]:
        # SlateDB's own manifest may tell its writer first.
        if "Closed(Fenced)" not in process.wait().errors:
            process.demand_refusal()
    # A bridge tries for ever. It must not keep the next ones from the slot.
    wait_until(lambda: bridge.asks_for_upgrade, f"{bridge.title} asks for an upgrade")
    advance(estate.loads)
    estate.finish()
    estate.check()
    estate.go_on()


def one_node(site: Site) -> None:
    """The others make a quorum."""
    estate = Estate(site, has_secret=True)
    for index in NODES[1:]:
        site.nodes[index].kill()
    estate.kill()
    site.upgrade_nodes(*NODES[1:])
    estate.go_on(evicts=True)
    wait_until(lambda: site.nodes[0].asks_for_upgrade, "the release's node asks for an upgrade")
    # Its supervisor starts it again, on a directory that is still the release's.
    site.nodes[0].stop()
    with site.frozen_nodes():
        before = site.files("store")
        site.start(site.old, site.node_command(site.old, 0)).demand_refusal()
        demand(not site.changes(before, "store"), "the release's node has changed the store")

    # It comes late, with a journal full of epochs that were closed without it, and then has to count.
    site.upgrade_nodes(0)
    site.await_all_nodes()
    site.nodes[1].kill()
    estate.go_on()


def most_nodes(site: Site, has_secret: bool) -> None:
    """As after the first step of a rolling upgrade. The release's writers still have a quorum, and the new node must
    not end their epochs where its own journal ends."""
    estate = Estate(site, has_secret)
    site.upgrade_nodes(0)
    advance(estate.loads, 600)
    for words in (["append", "--take-over"], ["fence"], ["force-close", "--yes"]):
        site.attempt(site.new, *words, "shop/c", "--timeout", "5s").demand_refusal()
    for index in NODES[1:]:
        site.nodes[index].kill()
    estate.kill()
    site.upgrade_nodes(*NODES[1:])
    estate.go_on(evicts=True)


def commands_come_first(site: Site) -> None:
    """The nodes are new and hold the only copy of the last records, but the manifests are still the release's."""
    estate = Estate(site, has_secret=False)
    for node in site.nodes.values():
        node.kill()
    estate.kill()
    site.upgrade_nodes(*NODES)
    lines = [f"{verb} {log.name}" for log in estate.logs for verb in ("force-close", "fence", "tidy")]
    lines += ["kv --db late --log shop/kv restore", f"pg restore {estate.postgres.name} --pgdata late-pg"]
    lines += [f"pg prune {estate.postgres.name} --keep 1"]
    # All at once, before the nodes close the abandoned epochs.
    for process in [site.start(site.old, [site.old.btrlog, *line.split()], "secret") for line in lines]:
        process.demand_refusal()
    estate.go_on(evicts=True)
