"""Everything that a user of the release can have, under load on one cluster."""

from .builds import Version
from .load import Load, advance
from .postgres import Postgres
from .site import NODES, Site
from .subjects import SMALL_SEGMENTS, Chain, CLog, KeyValue, Log, Slate, Subject

HOLD_LSN = 15
LIMITS = {"logs": 50, "bytes_per_second": 1 << 30}


class Estate:
    def __init__(self, site: Site, has_secret: bool) -> None:
        self.site, old = site, site.old
        if has_secret:
            site.make_keys()
        site.start_nodes(old, *NODES)
        if has_secret:
            site.run(old, "key", "revoke", "revoked.key", "--secret", "secret")
        site.run(old, "limit", "set", "shop/", "--logs", LIMITS["logs"], "--bytes-per-second", "1G")
        for name, options in {
            "quorum": "--mode quorum",
            "fallback": "--mode quorum --fallback bucket",
            "bucket": "--mode bucket",
            "chain": "--mode chain",
            "shards": "--mode quorum --shards 2",
            "kv-bucket": "--mode bucket",
        }.items():
            site.run(old, "create", f"shop/{name}", *options.split(), *SMALL_SEGMENTS, key="shop.key")
        # With the default size, nothing is archived while it is open.
        site.run(old, "create", "shop/c", key="shop.key")

        self.logs = [Log(site, f"shop/{name}") for name in ("quorum", "fallback", "bucket", "shards/@0", "shards/@1")]
        self.logs += [Chain(site, "shop/chain"), CLog(site, "shop/c")]
        self.local = KeyValue(site, "local", is_on_log=False)
        self.primaries = [KeyValue(site, "shop/kv"), KeyValue(site, "shop/kv-bucket")]
        self.slate, self.postgres = Slate(site, "slatedb/shop"), Postgres(site, "shop/pg")
        self.subjects: list[Subject] = [*self.logs, self.local, *self.primaries, self.slate, self.postgres]

        # A closed epoch, a trim and a snapshot each, before the writers that the upgrade meets.
        advance(self.write(old), 40)
        self.backup = self.postgres.back_up(old)
        self.finish()
        for log in self.logs:
            site.run(old, "hold", "set", log.name, "audit", "--at", HOLD_LSN)
            log.trim(old, 5)
        for primary in self.primaries:
            site.run(old, *primary.kv("snapshot"))
        self.followers = [log.follow(old) for log in self.logs]
        advance(self.write(old), 80)

    @property
    def loads(self) -> list[Load]:
        return [subject.loads[-1] for subject in self.subjects]

    def write(self, version: Version, evicts: bool = False) -> list[Load]:
        return [subject.write(version, evicts) for subject in self.subjects]

    def finish(self) -> None:
        for load in self.loads:
            load.end_input()
        for load in self.loads:
            load.finish()
        self.postgres.bridge.stop()

    def kill(self) -> None:
        for load in self.loads:
            load.kill()
        self.postgres.bridge.kill()

    def check(self) -> None:
        for subject in self.subjects:
            subject.check(self.site.new)
        for log, follower in zip(self.logs, self.followers, strict=True):
            log.compare(follower, log.acknowledged())

    def go_on(self, evicts: bool = False) -> None:
        """New writers add to everything. Then all of it is checked, also as restored from the store."""
        advance(self.write(self.site.new, evicts), 40)
        self.finish()
        self.check()
        for primary in self.primaries:
            primary.restore(self.site.new)
            primary.check(self.site.new)
