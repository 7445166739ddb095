"""A store with no nodes has no registry, which elsewhere turns the release away as soon as it connects."""

from .load import advance
from .old_commands import ON_A_LOG, demand_refusals
from .postgres import Postgres
from .process import demand
from .site import Site
from .subjects import SMALL_SEGMENTS, Chain, KeyValue, Log, Subject


def log_by_log(site: Site) -> None:
    old, new = site.old, site.new
    for options in ("bucket", "chain --mode chain", "shards --shards 2"):
        site.run(old, "create", *options.split(), "--segment-size", "1K")
    untouched = Log(site, "shards/@0")
    logs = [Log(site, "bucket"), Chain(site, "chain"), Log(site, "shards/@1")]
    primary, postgres = KeyValue(site, "kv"), Postgres(site, "pg")
    subjects: list[Subject] = [*logs, untouched, primary, postgres]

    # New objects appear beside manifests of the release, under its writers and its commands.
    for log in logs:
        log.write(old).advance(80)
        log.loads[-1].finish()
    for name in ("bucket", "chain", "shards"):
        site.run(old, "set", name, *SMALL_SEGMENTS)
    for log in logs:
        demand(site.ask(new, "tidy", log.name)["merged"], f"the new binary has written no segment of {log.name}")
        site.run(new, "read", log.name, "--consumer", "new")
    loads = [subject.write(old) for subject in subjects]
    advance(loads, 150)
    backup = postgres.back_up(old)
    postgres.back_up(new)
    demand_refusals(site, [["pg", "prune", "pg", "--keep", "1"], postgres.pg("backup")], [])
    demand_refusals(site, [["read", log.name] for log in logs], [])
    for log in logs:
        tidy = site.attempt(old, "tidy", log.name)
        demand(tidy.code == 0 or tidy.asks_for_upgrade, tidy.describe())
    advance(loads, 50)
    for load in loads:
        load.kill()
    postgres.bridge.kill()

    subjects.remove(untouched)
    loads = [subject.write(new, evicts=True) for subject in subjects]
    advance(loads)
    for load in loads:
        load.finish()
    postgres.bridge.stop()

    lines = [line.format(name) for name in ("bucket", "chain", "kv", "pg") for line in ON_A_LOG]
    lines += ["kv --db late --log kv restore", "pg prune pg --keep 1", "pg restore pg --pgdata late-pg"]
    commands = [primary.kv("snapshot"), primary.kv("put", "a", "b"), postgres.pg("stream"), postgres.pg("backup")]
    # One shard is new, while the other and the log's own manifest are not.
    lines += ["delete shards --yes"]
    demand_refusals(site, commands + [line.split() for line in lines], ["store", primary.directory])
    # So `set` gets as far as that manifest before it meets anything new.
    before = site.files("store")
    demand_refusals(site, [["set", "shards", "--segment-size", "1M"]], [])
    changes = site.changes(before, "store")
    demand(all(it.startswith("store/logs/shards@log/.manifest") for it in changes), f"`set` has changed {changes}")
    for subject in (*subjects, untouched):
        subject.check(new)
    postgres.check(new, "--backup", backup)
