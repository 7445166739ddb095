"""The changelog's steps, and all that must work afterwards."""

import json
import shutil

from .estate import HOLD_LSN, LIMITS, Estate
from .load import advance
from .old_commands import refuse_old_commands, refuse_old_nodes
from .postgres import Postgres
from .process import demand, wait_until
from .site import NODES, Site


def as_written(site: Site) -> None:
    estate = Estate(site, has_secret=True)
    slots = estate.postgres.slots()

    # Step 1
    estate.finish()
    for follower in estate.followers:
        follower.kill()
    for log in map(json.loads, site.run(site.old, "list", "--json").lines):
        if log["open"]:
            site.run(site.old, "fence", log["name"])
    # Step 2
    for node in site.nodes.values():
        node.stop()
    shutil.copytree(site.store, site.folder / "backup")
    shutil.copytree(site.folder / estate.local.directory, site.folder / "local-backup")
    # Step 3
    site.upgrade_nodes(*NODES)
    site.await_all_nodes()
    # Step 4
    for primary in estate.primaries:
        site.run(site.new, *primary.kv("import"), key="shop.key")
    estate.check()
    # Step 5
    _everything_goes_on(estate)
    demand(estate.postgres.slots() == slots, "the bridge has changed its slot")

    _settings_hold(estate)
    refuse_old_commands(estate)
    refuse_old_nodes(site)
    _restart_in_turn(estate)
    _lose_the_machines(estate)
    _the_release_reads_the_backup(estate)


def after_a_crash(site: Site) -> None:
    """Nothing has closed, so records are only in journals, slots and redo logs of the release."""
    estate = Estate(site, has_secret=False)
    for node in site.nodes.values():
        node.kill()
    estate.kill()
    for follower in estate.followers:
        follower.kill()
    site.upgrade_nodes(*NODES)
    estate.check()
    _everything_goes_on(estate, evicts=True)
    _lose_the_machines(estate)


def during_a_restore(site: Site) -> None:
    """The release has restored two servers, which have opened, but which no bridge has streamed yet."""
    old, new = site.old, site.new
    site.start_nodes(old, *NODES)
    to_the_end, to_a_point = Postgres(site, "end"), Postgres(site, "point")
    for postgres in (to_the_end, to_a_point):
        load = postgres.write(old)
        postgres.back_up(old)
        load.advance()
        load.finish()
    target = ("--target-lsn", to_a_point.position())
    to_a_point.query("CREATE TABLE unwanted ()")
    for postgres, options in ((to_the_end, ()), (to_a_point, target)):
        postgres.lose_machine(old, *options)
        postgres.server = postgres.start_server(old, postgres.directory)
    site.upgrade_nodes(*NODES)

    # The release's catalog does not say where a restore has left the log, so this one needs the changelog's step.
    site.attempt(new, *to_a_point.pg("stream")).wait(4)
    to_a_point.lose_machine(new, *target)
    to_a_point.server = to_a_point.start_server(new, to_a_point.directory)
    for postgres in (to_the_end, to_a_point):
        load = postgres.write(new)
        load.advance()
        load.finish()
        postgres.check(new)


def _everything_goes_on(estate: Estate, evicts: bool = False) -> None:
    followers = [log.follow(estate.site.new) for log in estate.logs]
    estate.go_on(evicts)
    for log, follower in zip(estate.logs, followers, strict=True):
        expected = log.acknowledged()
        follower.await_output(max(expected) - log.first + 1)
        demand(log.compare(follower, expected).start == log.first, f"{follower.title} began late")
        follower.kill()


def _settings_hold(estate: Estate) -> None:
    site, new = estate.site, estate.site.new
    limits = site.ask(new, "limit", "list")
    demand(LIMITS.items() <= limits.items(), f"the limits have changed: {limits}")
    site.attempt(new, "create", "shop/many", "--shards", LIMITS["logs"], key="shop.key").wait(10)
    site.attempt(new, "create", "bank/accounts", key="shop.key").wait(9)
    site.attempt(new, "append", "shop/quorum", key="revoked.key", text="refused\n").wait(9)
    for log in estate.logs:
        log.trim(new, 30, expected=HOLD_LSN)
        site.run(new, "hold", "release", log.name, "audit")
        log.trim(new, 60)
        site.run(new, "tidy", log.name)
        log.check(new)


def _restart_in_turn(estate: Estate) -> None:
    """As the operations guide says. `finish` demands that no append has failed."""
    site = estate.site
    loads = estate.write(site.new)
    advance(loads)
    for index in NODES:
        wait_until(lambda: site.ask(site.new, "status")["tolerates"] >= 1, "`status` tolerates a failure")
        site.nodes[index].stop()
        advance(loads)
        site.upgrade_nodes(index)
        site.await_all_nodes()
    advance(loads)
    estate.finish()
    estate.check()


def _lose_the_machines(estate: Estate) -> None:
    site, new, postgres = estate.site, estate.site.new, estate.postgres
    for primary in estate.primaries:
        site.run(new, *primary.kv("snapshot"))
        primary.restore(new)
        primary.check(new)
    # The release's backup, through the WAL of both bridges.
    postgres.lose_machine(new, "--backup", estate.backup)
    postgres.server = postgres.start_server(new, postgres.directory)
    load = postgres.write(new)
    load.advance()
    postgres.back_up(new)
    load.advance()
    load.finish()
    postgres.check(new, "--backup", estate.backup)
    # The copies have pinned it.
    demand(
        site.ask(new, "pg", "prune", postgres.name, "--keep", 1, "--force")["removed"] == 1,
        "the old backup was not pruned",
    )
    postgres.check(new)
    site.run(new, "verify", postgres.name)


def _the_release_reads_the_backup(estate: Estate) -> None:
    """It is whole without any node."""
    site = estate.site
    # Only the first two writers of each came before it.
    for subject in estate.subjects:
        del subject.loads[2:]
    estate.local.compare(site.run(site.old, "kv", "--db", "local-backup", "scan"))
    for primary in estate.primaries:
        site.run(site.old, "set", primary.name, "--mode", "bucket", "--store", "backup")
        elsewhere = ("kv", "--store", "backup", "--db", f"{primary.directory}-back", *primary.log)
        primary.compare(site.run(site.old, *elsewhere, "--take-over", "scan"))
    for log in estate.logs:
        expected = log.acknowledged()
        lsns = log.compare(site.run(site.old, "read", log.name, "--store", "backup", "--format", "jsonl"), expected)
        demand(lsns.stop == max(expected) + 1, f"the backup of {log.name} ends before {lsns.stop}")
