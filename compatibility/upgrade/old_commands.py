"""The release's commands and nodes, started on what has been upgraded."""

from .estate import Estate
from .process import demand
from .site import NODES, Site

ON_A_LOG = (
    "append {}",
    "append {} --take-over",
    "read {}",
    "info {}",
    "verify {}",
    "tidy {}",
    "trim {} --before 70",
    "hold set {} late --at 70",
    "hold release {} audit",
    "set {} --segment-size 1M",
    "fence {}",
    "force-close {}",
    "delete {} --yes",
)


def _commands(estate: Estate) -> list[list[str]]:
    node, postgres = estate.site.node_id(0), estate.postgres
    names = [log.name for log in estate.logs if "@" not in log.name] + ["shop/kv", postgres.name, estate.slate.name]
    lines = [line.format(name) for name in names for line in ON_A_LOG]
    lines += [line.format("shop/shards/@0") for line in ON_A_LOG if not line.startswith(("set", "delete"))]
    lines += ["create shop/late", "limit set shop/ --logs 1", "limit remove shop/", f"drain {node}", f"forget {node}"]
    lines += ["key revoke spare.key --secret secret", "status", "kv --db late --log shop/kv restore"]
    lines += [f"pg prune {postgres.name} --keep 1", f"pg restore {postgres.name} --pgdata late-pg"]
    # These come last, since they concern every shard.
    lines += [line.format("shop/shards") for line in ON_A_LOG if line.startswith(("set", "fence", "force", "delete"))]
    commands = [postgres.pg("stream"), postgres.pg("backup"), postgres.pg("backup", "--keep", "1")]
    for database in (estate.local, *estate.primaries):
        actions = ["put a b", "scan", "shrink", *(["snapshot", "--take-over put a b"] if database.log else [])]
        commands += [database.kv(*action.split()) for action in actions]
    return commands + [line.split() for line in lines]


def demand_refusals(site: Site, commands: list[list[str]], folders: list[str]) -> None:
    """Each must ask for an upgrade, and leave every file in `folders` as it is."""
    complaints = []
    with site.frozen_nodes():
        before = site.files(*folders)
        for command in commands:
            process = site.attempt(site.old, *command, "--timeout", "5s", text="late\n")
            if process.code == 0 or not process.asks_for_upgrade:
                complaints.append(f"it does not ask for an upgrade: {process.describe()}")
            if changes := site.changes(before, *folders):
                complaints.append(f"{process.title} has changed {changes}")
                before = site.files(*folders)
    demand(not complaints, "\n".join(complaints))


def refuse_old_commands(estate: Estate) -> None:
    folders = ["store", *(database.directory for database in (estate.local, *estate.primaries))]
    demand_refusals(estate.site, _commands(estate), folders)


def refuse_old_nodes(site: Site) -> None:
    for index in NODES:
        site.nodes[index].stop()
    folders = ["store", *(f"node-{index}" for index in NODES)]
    before = site.files(*folders)
    # The last has an empty directory.
    for index in (*NODES, len(NODES)):
        node = site.start(site.old, site.node_command(site.old, index)).wait(1)
        demand(node.asks_for_upgrade, node.describe())
        demand(not site.changes(before, *folders), f"{node.title} has changed {site.changes(before, *folders)}")
    site.upgrade_nodes(*NODES)
