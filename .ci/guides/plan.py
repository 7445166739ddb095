"""What happens to each shell block of the guides: a story runs it, or `NOT_RUN` says why none does.

A story is one reader's terminal. It gets each block as if pasted, with no pause after a command that ends in `&`.
"""

from steps import Ends, NotRun, Run, Step

# Regular expressions. Nothing else in a command is changed. The hosts db, db1 and db2 are in `sandbox.HOSTS`.
SUBSTITUTIONS = [
    # What stands for the reader's own
    (r"s3://", "/run/reader/buckets/"),
    (r"\b10\.0\.0\.1\b", "127.0.0.1"),
    (r"/(etc|var/lib)/btrlog\b", r"/run/reader/\1/btrlog"),
    (r"^produce\b", "seq 3"),
    # The build is given
    (r"^cargo run --release --", "btrlog"),
    # Less memory and time
    (r"\bbtrlog (dev|node)\b", r"btrlog \1 --journal-size 128M"),
    (r"\bstore bench(?= .*--save)", "store bench --phases cas,chain-1 --warm-up 10ms --duration 100ms"),
    (r"\bstore check\b", "store check --rounds 2"),
    (r"\bbench append\b", "bench append --duration 200ms"),
]

README = "README.md"
USING = "docs/using/{}.md".format
OPERATING = "docs/operating/{}.md".format
IS_BUILT = "the check is given a build"

NODES = """
btrlog dev &
until [[ $(btrlog --json status) == *'"tolerates":1'* ]]; do sleep 0.1; done
"""
# certificate NAME: NAME.crt and NAME.key for the example hosts, from ca.crt.
CERTIFICATES = """
new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2)
"${new[@]}" -subj /CN=ca -keyout ca.key -out ca.crt
certificate() {
  "${new[@]}" -subj /CN=db -CA ca.crt -CAkey ca.key -keyout "$1.key" -out "$1.crt" -addext basicConstraints=CA:FALSE \\
    -addext "subjectAltName=DNS:db,DNS:db1,DNS:db2,DNS:$HOSTNAME"
}
"""
# The server db, whose commits wait for a bridge.
PRIMARY = """
initdb --no-sync --data-checksums --username postgres -D primary
echo 'CREATE ROLE btrlog LOGIN REPLICATION' | postgres --single -D primary postgres
printf '%s\\n' "synchronous_standby_names = btrlog" "unix_socket_directories = ''" >>primary/postgresql.conf
echo 'wal_keep_size = 64MB' >>primary/postgresql.conf
"""

STORIES: dict[str, list[Step]] = {
    "postgresql": [
        Run(USING("postgresql"), "initdb data"),
        Ends("pg stream", 5),
        Run(USING("postgresql-standbys"), "pg restore main --standby"),
        Ends("pg stream", 5),
        Run(USING("postgresql"), "--target-time"),
        "pg_ctl start -D copy -l copy.log -o '-p 5434' && until pg_isready -q -p 5434; do sleep 0.1; done",
        "psql -p 5434 -c 'TABLE t'    # prints 43",
    ],
    "postgresql-failover": [
        NODES,
        PRIMARY,
        "pg_ctl start -D primary -l primary.log",
        "btrlog pg stream main --source 'host=db1 user=btrlog' &",
        Run(USING("postgresql-backups"), "--checkpoint spread"),
        Run(OPERATING("postgresql-monitoring"), "pg check"),
        "rm -r copy && btrlog pg restore main --standby --pgdata second",
        "btrlog pg send main &",
        "pg_ctl start -D second -l second.log -o '-h db2'",
        Run(USING("postgresql-standbys"), "pg promote main --source 'host=db2"),
        Ends("pg stream", 5),
        "btrlog pg stream main --source 'host=db2 user=btrlog' &",
        "psql -h db2 -U postgres -c 'CREATE TABLE t AS SELECT 42'",
        "pg_ctl stop -D primary -m immediate && mkdir db1 && mv primary db1/data",
        "export BTRLOG_STORE=$PWD/btrlog-data && cd db1",
        Run(USING("postgresql-standbys"), "pg_rewind"),
        "pg_ctl start -D data -l data.log -o '-h db1'",
        "until psql -h db1 -U postgres -c 'TABLE t'; do sleep 0.1; done    # prints 42",
    ],
    "postgresql-connections": [
        PRIMARY,
        CERTIFICATES,
        "certificate primary/server && pg_ctl start -D primary -l primary.log -o '-c ssl=on'",
        "printf '%s\\n' '[production]' host=db user=btrlog >.pg_service.conf",
        "pg_basebackup -h db -U btrlog -D standby -R --checkpoint fast --no-sync",
        "btrlog create main",
        Run(USING("postgresql-connections"), "service=", until={"pg stream": "streaming"}),
    ],
    "readme": [
        Run(README, "-- demo", without={"cargo test": ".ci/run does that"}),
        Run(README, "btrlog create orders", without={"cargo install": "see .ci/check-install"}),
        Run(USING("cli"), "--consumer"),
        "tail -n 1 orders.txt    # prints 1000",
        Run(USING("kv"), "btrlog kv"),
    ],
    "bench": [
        Run(USING("cli"), "bench append"),
        "test -s latency.svg",
    ],
    "slatedb": [
        Run(USING("slatedb"), "--example counter", without={"cargo build": IS_BUILT}),
    ],
    "sqlite": [
        Run(USING("sqlite"), "btrlog dev", without={"cargo build": IS_BUILT}),
        "btrlog info app    # prints quorum",
        Run(USING("sqlite"), "--copy"),
        Run(USING("sqlite"), "role=replica"),
    ],
    "modes": [
        NODES,
        Run(USING("modes"), "--puts-in-flight"),
        Run(USING("modes"), "--mode chain"),
        Run(USING("modes"), "--shards"),
        Run(USING("modes"), "set orders --mode"),
        Run(USING("modes"), "--fallback"),
        Run(USING("failover"), "--standby"),
        "btrlog create accounts",
        Run(USING("records"), "--atomic"),
        Run(USING("records"), "--since"),
        Run(USING("records"), "--retain-age"),
        Run(USING("kv-copies"), "changes"),
    ],
    "gateway": [
        Run(USING("gateway"), "btrlog dev --serve"),
        'until curl -sf "$S2_BASIN_ENDPOINT/health"; do sleep 0.1; done',
        Run(USING("gateway"), "curl"),
        "btrlog read shop-prod/orders    # prints from curl",
    ],
    "security": [
        Run(OPERATING("security"), "key init"),
        "export BTRLOG_KEY_FILE=secret && rm shop.key",
        Run(OPERATING("tenants"), "limit set"),
        CERTIFICATES,
        "certificate gateway",
        Run(USING("gateway"), "--tls-cert", serves={"btrlog serve": "8080"}),
        'curl -sf --cacert ca.crt -X PUT https://db:8080/v1/basins/shop-prod --oauth2-bearer "$S2_ACCESS_TOKEN"',
    ],
    "nodes": [
        "mkdir -p /etc/btrlog && btrlog key init --out /etc/btrlog/secret",
        "printf '%s = \"%s\"\\n' store s3://bucket/wal dir /var/lib/btrlog secret secret >/etc/btrlog/node.toml",
        Run(OPERATING("nodes"), "btrlog node", until={"btrlog node": "ready"}),
        Run(OPERATING("monitoring"), "/readyz", serves={"btrlog node": "ready"}),
        "export BTRLOG_STORE=s3://bucket/wal BTRLOG_KEY_FILE=/etc/btrlog/secret",
        "btrlog create orders --replicas 1 && btrlog create orders-saved --replicas 1",
        "{ seq 3 && sleep infinity; } | btrlog append orders &",
        "until [[ $(btrlog read orders) == *3 ]]; do sleep 0.1; done",
        Run(OPERATING("diagnostics"), "--records"),
        "btrlog read orders-saved    # prints 3",
        Run(OPERATING("diagnostics"), "inspect /var/lib/btrlog\n"),
        Run(OPERATING("diagnostics"), "doctor"),
    ],
    "deployment": [
        Run(OPERATING("deployment"), "btrlog node", serves={"btrlog node": "ready"}),
    ],
    "stores": [
        Run(OPERATING("stores"), "store check"),
        Run(OPERATING("store-bench"), "--compare"),
        Run(OPERATING("cost"), "--print-prices"),
    ],
}

BACKUPS = "crates/btrlog-cli/tests/cli/history/guide.rs"
NOT_RUN = [
    *(
        NotRun(OPERATING("backups"), fragment, "it needs steps on the nodes in between", BACKUPS)
        for fragment in (
            "cp -a store backup",
            "cp -a backup drill",
            "rm -rf store",
            "store verify orders",
            "repair --registry",
            "fence --",
            "cp -a store new",
            "new repair",
        )
    ),
    NotRun(OPERATING("deployment"), "docker build", "it needs Docker", "deploy/checks/image"),
    NotRun(OPERATING("deployment"), "docker compose", "it needs Docker", "deploy/checks/compose"),
    NotRun(OPERATING("deployment"), "systemctl", "it needs systemd", "deploy/checks/systemd"),
    NotRun(OPERATING("deployment"), "kubectl apply", "it needs Kubernetes", "deploy/checks/kubernetes"),
    NotRun(OPERATING("deployment"), "btrlog-gateway-tls", "it needs Kubernetes", "deploy/checks/kubernetes"),
    NotRun(OPERATING("postgresql-monitoring"), "systemctl", "it needs systemd", None),
    NotRun(OPERATING("stores"), ".ci/with-garage", "it builds and runs tests", ".ci/run"),
    NotRun(USING("c"), "install --prefix", "it builds the library", ".ci/check-c"),
    NotRun(USING("c"), "btrlog-static", "it needs that library", ".ci/check-c"),
    NotRun(USING("openraft"), "cargo test", "it builds and runs tests", ".ci/run"),
]
