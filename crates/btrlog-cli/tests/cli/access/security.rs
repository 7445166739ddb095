//! A cluster with a secret: who gets in, what the network sees, and replacing keys while it runs.

use std::fs;
use std::net::{SocketAddr, UdpSocket};

use btrlog_mock::{MockStore, Quirks};
use btrlog_proto::wire::{Envelope, Notice, Reason, Versions};
use serde_json::json;

use crate::access::keys::material;
use crate::harness::cluster::{Cluster, Setup};
use crate::harness::load::Load;
use crate::harness::process::{Outcome, Process, eventually, is_running, numbered};
use crate::harness::scrape::Endpoint;

const LONG_TIMEOUT: &str = "--timeout 1h";

fn issue(cluster: &Cluster, file: &str, prefix: &str, rights: &str) {
    cluster
        .run(&format!("key issue --secret secret --prefix={prefix} --rights {rights} --out {file} --replace"))
        .quiet();
}

fn is_refused(cluster: &Cluster, key: &str, command: &str, message: &str) {
    cluster.pipe(&format!("{command} --key={key} {LONG_TIMEOUT}"), "intruder\n").exits(9, message);
}

#[test]
fn a_missing_foreign_or_weak_key_gets_exit_9_and_disturbs_nobody() {
    let cluster = Cluster::in_memory(Setup::AUTO.secure());
    for (file, prefix, rights) in [("a", "a/", "read,write"), ("reader", "a/", "read"), ("b", "b/", "admin")] {
        issue(&cluster, file, prefix, rights);
    }
    cluster.run("key init --out foreign").ok();
    cluster.run("create a/log --key a").ok();
    cluster.run("create b/log --key b").ok();
    let mut writer = cluster.spawn("append a/log --acks --key a");
    assert_eq!(writer.commit("1"), 1);

    let reads = ["read a/log", "info a/log", "verify a/log", "list a/", "hold list a/log"];
    let writes = [
        "fence a/log",
        "append a/log --take-over",
        "create a/new",
        "trim a/log --before 1",
        "hold set a/log h --at 1",
        "set a/log --mode bucket",
        "tidy a/log",
        "delete a/log --yes",
        "force-close a/log --yes",
    ];
    for command in reads.iter().chain(&writes) {
        is_refused(&cluster, "", command, "needs a key");
        is_refused(&cluster, "foreign", command, "no node of this cluster has");
        is_refused(&cluster, "b", command, "only for logs whose names start with \"b/\"");
    }
    writes.iter().for_each(|command| is_refused(&cluster, "reader", command, "only `read` rights"));
    let node = cluster.nodes[0].id();
    for command in [&format!("drain {node}"), &format!("forget {node}"), "limit set b/ --logs 9", "key revoke a"] {
        is_refused(&cluster, "a", command, "this takes `admin`");
        is_refused(&cluster, "b", command, "the whole cluster");
        is_refused(&cluster, "", command, "needs a key");
    }
    is_refused(&cluster, "", "status", "needs a key");

    assert_eq!(writer.commit("2"), 2);
    eventually("the reader sees both", || cluster.run("read a/log --key reader").ok() == numbered(1..=2));
    assert_eq!(cluster.run("list --key reader").quiet(), "a/log\n");
    assert_eq!(cluster.json("status --key reader")["nodes_up"], 3);
    assert_eq!(cluster.json("bench append --duration 50ms --key a")["mode"], "quorum");
    assert_eq!(cluster.json("fence a/log --key a")["end_lsn"], 2);
}

#[test]
fn a_key_or_a_limit_does_not_reach_a_neighbour_whose_name_starts_alike() {
    let cluster = Cluster::in_memory(Setup::AUTO.secure());
    issue(&cluster, "shop", "shop", "write");
    cluster.run("limit set shop --logs 3").quiet();
    cluster.run("limit set shopify/ --appends-per-second 1k").quiet();
    for name in ["shop", "shop/a", "shop2", "shop-eu/a", "shop.a", "shopify/a"] {
        cluster.run(&format!("create {name}")).ok();
    }
    for command in ["read shopify/a", "append shop2", "create shop-eu/b", "list shopi"] {
        is_refused(&cluster, "shop", command, "only for the log \"shop\" and logs whose names start with \"shop/\"");
    }
    for prefix in ["", "sh", "shop"] {
        assert_eq!(cluster.run(&format!("list {prefix} --key shop")).quiet(), "shop\nshop/a\n");
    }
    assert_eq!(cluster.json("limit list --key shop")["prefix"], "shop");
    ["shop", "shop/a"].iter().for_each(|name| _ = cluster.pipe(&format!("append {name} --key shop"), "1\n").ok());
    cluster.run("bench append --duration 50ms --key shop").ok();
    cluster.run("create shop/b --shards 2").exits(10, "would make 4");
}

#[test]
fn a_node_or_a_key_that_does_not_fit_the_cluster_is_refused() {
    let cluster = Cluster::start_with(Setup::AUTO.secure(), 1, "--memory-only");
    cluster.run("key init --out foreign").ok();
    cluster.run("node --memory-only --dir other --secret foreign").exits(9, "have another secret");
    Process::spawn(cluster.node_command(1).env_remove("BTRLOG_SECRET")).wait().exits(9, "have a secret");

    let open = Cluster::start_with(Setup::AUTO, 1, "--memory-only");
    open.run("key init --out secret").ok();
    is_refused(&open, "secret", "create a", "would speak in the clear");
}

/// Carries a client's datagrams to one node and back, and keeps those of the client.
struct Tap {
    socket: UdpSocket,
    requests: Vec<Vec<u8>>,
    replies: Vec<Vec<u8>>,
    client: Option<SocketAddr>,
}

impl Tap {
    fn new() -> Tap {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        Tap { socket, requests: Vec::new(), replies: Vec::new(), client: None }
    }

    /// One node that clients reach only through the tap, and the address that it really has.
    fn cluster(&self, setup: Setup) -> (Cluster, SocketAddr) {
        let arguments =
            format!("--memory-only --metrics 127.0.0.1:0 --advertise {}", self.socket.local_addr().unwrap());
        let cluster = Cluster::start_with(setup, 1, &arguments);
        let port = cluster.nodes[0].ready["ports"][0].as_u64().unwrap() as u16;
        (cluster, ([127, 0, 0, 1], port).into())
    }

    /// Until `process` has ended. `answer` may answer a request in the node's place.
    fn carry(&mut self, node: SocketAddr, process: &Process, answer: impl Fn(&[u8]) -> Option<Vec<u8>>) {
        let mut buffer = vec![0; 1 << 16];
        eventually("the command has ended", || {
            while let Ok((size, from)) = self.socket.recv_from(&mut buffer) {
                let bytes = buffer[..size].to_vec();
                if from == node {
                    self.socket.send_to(&bytes, self.client.unwrap()).unwrap();
                    self.replies.push(bytes);
                } else {
                    let (to, sent) = answer(&bytes).map_or((node, bytes.clone()), |answer| (from, answer));
                    self.socket.send_to(&sent, to).unwrap();
                    self.client = Some(from);
                    self.requests.push(bytes);
                }
            }
            !is_running(process.pid())
        });
    }

    fn append(
        &mut self,
        cluster: &Cluster,
        node: SocketAddr,
        record: &str,
        answer: impl Fn(&[u8]) -> Option<Vec<u8>>,
    ) -> Outcome {
        cluster.run("create payroll --replicas 1").ok();
        let mut writer = cluster.spawn(&format!("append payroll {LONG_TIMEOUT}"));
        writer.send(record);
        drop(writer.take_stdin());
        self.carry(node, &writer, answer);
        writer.wait()
    }

    fn has_seen(&self, text: &str) -> bool {
        self.requests.iter().chain(&self.replies).any(|bytes| bytes.windows(text.len()).any(|it| it == text.as_bytes()))
    }
}

#[test]
fn the_network_sees_no_name_and_no_record_and_gains_nothing_from_a_replay() {
    let mut tap = Tap::new();
    let (cluster, node) = tap.cluster(Setup::AUTO);
    tap.append(&cluster, node, "salary", |_| None).ok();
    assert!(tap.has_seen("payroll") && tap.has_seen("salary"), "without a secret, the tap does see them");

    let mut tap = Tap::new();
    let (cluster, node) = tap.cluster(Setup::AUTO.secure());
    tap.append(&cluster, node, "salary", |_| None).ok();
    assert!(!tap.has_seen("payroll") && !tap.has_seen("salary"));

    let endpoint = Endpoint::of(&cluster.nodes[0]);
    endpoint.reaches("btrlog_open_logs", 0.0);
    let junk = endpoint.scrape().sum("btrlog_junk_datagrams_total");
    let sealed =
        tap.requests.iter().filter(|bytes| matches!(Envelope::parse(bytes), Some(Envelope::EncryptedRequest(_))));
    let altered = |bytes: &Vec<u8>| [bytes.clone(), [&bytes[..19], &[1], &bytes[20..]].concat()];
    let copies: Vec<_> = sealed.flat_map(altered).collect();
    copies.iter().for_each(|bytes| _ = tap.socket.send_to(bytes, node).unwrap());
    let count = copies.len();
    assert!(count >= 6);
    endpoint.reaches("btrlog_junk_datagrams_total", junk + count as f64);
    assert_eq!(endpoint.scrape().sum("btrlog_appended_records_total"), 1.0);
}

#[test]
fn a_node_of_another_version_is_named_and_a_node_says_which_it_speaks() {
    for setup in [Setup::AUTO, Setup::AUTO.secure()] {
        let mut tap = Tap::new();
        let (cluster, node) = tap.cluster(setup);
        let newer = |request: &[u8]| Notice::about(request, Reason::Version, Versions { oldest: 3, newest: 4 });
        tap.append(&cluster, node, "a", |request| Some(newer(request)?.encode().into()))
            .exits(1, "speaks versions 3 to 4 of the protocol, and this btrlog version 2: upgrade this btrlog");

        let (mut request, mut answer) = (tap.requests[0].clone(), [0; 100]);
        // The version of a datagram in the clear, and the oldest that a hello offers.
        request[if setup.is_secure { 12 } else { 3 }] = 3;
        let socket = Tap::new().socket;
        socket.send_to(&request, node).unwrap();
        let mut size = 0;
        eventually("the node answers", || socket.recv(&mut answer).map(|received| size = received).is_ok());
        assert_eq!(answer[..size], Notice::about(&request, Reason::Version, Versions::OURS).unwrap().encode());
    }
}

#[test]
fn a_flood_of_hellos_takes_no_memory_and_stops_no_writer() {
    let mut tap = Tap::new();
    let (cluster, node) = tap.cluster(Setup::AUTO.secure());
    tap.append(&cluster, node, "a", |_| None).ok();
    let (hello, endpoint) = (tap.requests[0].clone(), Endpoint::of(&cluster.nodes[0]));
    let (flooder, mut size_before) = (UdpSocket::bind("127.0.0.1:0").unwrap(), 0);
    for round in 0..10_u64 {
        let mut writer = cluster.spawn("append payroll --format raw");
        drop(writer.take_stdin());
        for index in 0..5000 {
            let id = if index % 2 == 0 { hello[4..12].to_vec() } else { (round << 32 | index).to_le_bytes().into() };
            flooder.send_to(&[&hello[..4], &id, &hello[12..]].concat(), node).unwrap();
        }
        tap.carry(node, &writer, |_| None);
        writer.wait().ok();
        if round == 1 {
            size_before = cluster.nodes[0].process().resident_size();
        }
    }
    let page = endpoint.scrape();
    assert!(page.sum("btrlog_handshakes_total") > 2000.0 && page.sum("btrlog_sessions") < 30.0, "{}", page.0);
    assert!(cluster.nodes[0].process().resident_size() < size_before + (4 << 20));
}

#[test]
fn a_key_is_replaced_under_a_running_writer_and_a_revoked_one_stops_it() {
    let cluster = Cluster::in_memory(Setup::AUTO.secure().restless());
    issue(&cluster, "a", "a/", "write");
    cluster.run("create a/log").ok();
    let mut writer = cluster.spawn(&format!("append a/log --acks --key a {LONG_TIMEOUT}"));
    let follower = cluster.spawn(&format!("read a/log --follow --key a {LONG_TIMEOUT}"));
    assert_eq!((writer.commit("1"), follower.line()), (1, "1".into()));

    fs::copy(cluster.directory.path().join("a"), cluster.directory.path().join("old")).unwrap();
    issue(&cluster, "a", "a/", "write");
    assert_eq!(cluster.json("key revoke old")["unconfirmed"], json!([]));
    assert_eq!((writer.commit("2"), follower.line()), (2, "2".into()));
    is_refused(&cluster, "old", "read a/log", "has been revoked");

    let id = cluster.json("key show a")["id"].as_str().unwrap().to_owned();
    cluster.run(&format!("key revoke {id} --secret secret --key=")).quiet();
    follower.wait().exits(9, "has been revoked");
    writer.send("3\n");
    assert_eq!(writer.wait().exits(9, "has been revoked"), "");
    assert_eq!(cluster.json("fence a/log")["end_lsn"], 2);
    cluster.run("key revoke 0123456789abcdef").exits(3, "does not come from a secret");
}

#[test]
fn a_revocation_outlasts_a_restart_while_the_store_is_down() {
    let mock = MockStore::with(Quirks::default());
    let mut cluster = Cluster::start_with(Setup::AUTO.secure(), 0, "").on_mock(&mock);
    cluster.add(None, "");
    issue(&cluster, "a", "a/", "write");
    cluster.run("create a/log --replicas 1").ok();
    let mut writer = cluster.spawn(&format!("append a/log --acks --key a {LONG_TIMEOUT}"));
    assert_eq!(writer.commit("1"), 1);
    cluster.run("key revoke a").quiet();

    mock.set(Quirks { lacks_bucket: true, ..Quirks::default() });
    cluster.set_arguments(0, &format!("--listen {}", cluster.nodes[0].address()));
    cluster.restart([0]);
    writer.send("2\n");
    assert_eq!(writer.wait().exits(9, "has been revoked"), "");

    // A secret that is revoked while its node is away stops that node as soon as it hears of it.
    cluster.kill([0]);
    mock.set(Quirks::default());
    let secret = cluster.json("key show secret")["fingerprint"].as_str().unwrap().to_owned();
    cluster.run(&format!("key revoke {secret} --force --key=")).exits(0, "has not confirmed it");
    mock.set(Quirks { lacks_bucket: true, ..Quirks::default() });
    cluster.restart([0]);
    mock.set(Quirks::default());
    cluster.await_exit(0).exits(9, "its secret has been revoked");
}

#[test]
fn the_secret_is_replaced_under_load_with_no_restart_and_is_never_printed() {
    let mut cluster = Cluster::start_with(Setup::AUTO.secure(), 3, "--log-level debug");
    let (old, old_material) = (cluster.json("key show secret")["fingerprint"].clone(), material(&cluster, "secret"));
    issue(&cluster, "old", "", "admin");
    let mut load = Load::start(&cluster, 1, "");
    let writer = load.writer(&cluster, "");
    writer.await_commits();

    let revoke = format!("key revoke {}", old.as_str().unwrap());
    cluster.run(&revoke).exits(4, "has no other secret");
    cluster.run("key rotate --secret secret").quiet();
    issue(&cluster, "new", "", "admin");
    eventually("every node has the new secret", || cluster.run(&format!("{revoke} --key new")).code == Some(0));
    is_refused(&cluster, "old", "status", "has been revoked");
    writer.await_commits();
    // The other two must reach each other with the new secret, or they would take each other for down.
    let logs = cluster.terminate(0).stderr;
    writer.await_commits();
    writer.finish();
    load.check(&cluster);
    assert!(logs.contains("the secrets have changed"), "{logs}");
    let registry = fs::read_to_string(cluster.node_directory(1).join("policy")).unwrap();
    assert!(registry.contains(old.as_str().unwrap()), "{registry}");
    for secret in [old_material, material(&cluster, "secret")] {
        assert!(!logs.contains(&secret[..16]) && !registry.contains(&secret[..16]));
    }
}

/// Runs commands with credentials that a policy of `deploy/s3` confines.
fn under_policy(cluster: &Cluster, file: &str) -> impl Fn(&str) -> Outcome {
    let policy = fs::read_to_string(format!("{}/../../deploy/s3/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let (bucket, root) = cluster.store.trim_start_matches("s3://").split_once('/').unwrap();
    let policy = policy.replace(":::bucket", &format!(":::{bucket}")).replace("wal/", &format!("{root}/"));
    let variable = |name| std::env::var(name).unwrap();
    let mut assume = std::process::Command::new("curl");
    assume.args(["--silent", "--aws-sigv4", &format!("aws:amz:{}:sts", variable("AWS_REGION")), "--user"]);
    assume.arg(format!("{}:{}", variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY")));
    assume.args(["--data", "Action=AssumeRole&Version=2011-06-15", "--data-urlencode", &format!("Policy={policy}")]);
    let answer = Process::spawn(assume.arg(variable("AWS_ENDPOINT_URL") + "/")).wait().ok();
    let field = |name| answer.split(&format!("<{name}>")).nth(1).expect(&answer).split('<').next().unwrap();
    let fields = [
        ("AWS_ACCESS_KEY_ID", "AccessKeyId"),
        ("AWS_SECRET_ACCESS_KEY", "SecretAccessKey"),
        ("AWS_SESSION_TOKEN", "SessionToken"),
    ];
    let variables = fields.map(|(name, tag)| (name, field(tag).to_owned()));
    move |arguments| Process::spawn(cluster.command(arguments).envs(variables.clone())).finish("1\n2\n")
}

#[test]
#[ignore = "needs MinIO and curl: run it under .ci/with-minio"]
fn the_bucket_policy_of_a_reader_lets_it_write_only_consumers() {
    let cluster = Cluster::start_with(Setup::MINIO, 0, "");
    let as_reader = under_policy(&cluster, "reader-policy.json");
    // The last name is like the folder of another log's consumers.
    for log in ["shop/a --shards 2", "bank/a", "shop/0123456789abcdef/app/consumers/a"] {
        cluster.run(&format!("create {log}")).ok();
    }
    cluster.pipe("append shop/a/@1", "1\n2\n").ok();
    as_reader("consumer save shop/a/@1 c --at 2").quiet();
    assert_eq!(as_reader("read shop/a/@1 --consumer c").quiet(), "2\n");
    assert_eq!(as_reader("consumer show shop/a/@1 c --json").json()["next_lsn"], 3);
    as_reader("consumer remove shop/a/@1 c").quiet();
    assert_eq!(as_reader("consumer list shop/a/@1").quiet(), "");
    for command in [
        "append shop/a/@1",
        "trim shop/a/@1 --before 2",
        "delete shop/a --yes",
        "create shop/b",
        "consumer save bank/a c --at 1",
        "hold set shop/0123456789abcdef/app/consumers/a h --at 1",
    ] {
        as_reader(command).exits(9, "store");
    }
}

#[test]
#[ignore = "needs MinIO and curl: run it under .ci/with-minio"]
fn the_bucket_policy_lets_a_tenant_work_and_keeps_it_to_its_prefix() {
    let cluster = Cluster::in_memory(Setup::MINIO.secure());
    let as_tenant = under_policy(&cluster, "tenant-policy.json");

    issue(&cluster, "shop", "shop/", "write");
    cluster.run("limit set shop/ --logs 1").ok();
    for mode in ["quorum", "bucket", "chain"] {
        let create = format!("create shop/log --mode {mode}");
        for command in [
            &create,
            "append shop/log",
            "fence shop/log",
            "trim shop/log --before 2",
            "verify shop/log",
            "tidy shop/log",
            "list",
            "status",
        ] {
            as_tenant(&format!("{command} --key shop")).ok();
        }
        assert_eq!(as_tenant("read shop/log --key shop").ok(), "2\n");
        as_tenant("create shop/more --key shop").exits(10, "limit");
        as_tenant("delete shop/log --yes --key shop").ok();
    }
    // These have the secret as their key, so it is the store that refuses.
    cluster.run("create bank/log").ok();
    cluster.run("create shop --shards 2").ok();
    for command in ["read bank/log", "read shop/@0", "fence bank/log", "create shopping", "list", "limit remove shop/"]
    {
        as_tenant(command).exits(9, "store");
    }
}
