//! `doctor`.

use std::process::Command;

use btrlog_mock::{Burst, MockStore, Quirks};
use serde_json::Value;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files;
use crate::harness::network::Network;
use crate::harness::process::{Outcome, Process};
use crate::stores::check::command;

struct Report(Vec<Value>);

impl Report {
    /// Also checks what holds for every report.
    #[track_caller]
    fn of(outcome: Outcome, code: i32) -> Report {
        println!("{}", String::from_utf8_lossy(&outcome.stdout));
        let stdout = outcome.exits(code, "");
        let mut checks: Vec<Value> = stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let summary = checks.pop().unwrap();
        assert_eq!(summary["ok"], code == 0);
        for (field, status) in
            [("passed", "ok"), ("warnings", "warning"), ("failures", "failure"), ("skipped", "skipped")]
        {
            assert_eq!(summary[field], checks.iter().filter(|check| check["status"] == status).count());
        }
        assert!(checks.iter().all(|check| check["fix"].is_null() == (check["status"] == "ok")));
        Report(checks)
    }

    #[track_caller]
    fn check(&self, name: &str) -> &Value {
        self.0.iter().find(|check| check["check"] == name).unwrap()
    }

    #[track_caller]
    fn about(&self, cluster: &Cluster, node: usize, name: &str) -> &Value {
        self.0.iter().find(|check| check["check"] == name && check["node_id"] == cluster.nodes[node].id()).unwrap()
    }
}

#[track_caller]
fn assert_says(check: &Value, status: &str, words: &str) {
    assert!(check["status"] == status && format!("{} {}", check["detail"], check["fix"]).contains(words), "{check}");
}

#[test]
fn an_empty_store_passes_and_the_rest_is_skipped() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let report = Report::of(cluster.run("doctor --json"), 0);
    assert_says(report.check("store-writes"), "ok", "compare-and-swap");
    assert_says(report.check("disk-sync"), "skipped", "--dir");
    assert_says(report.check("nodes"), "skipped", "no node is registered");
    assert!(report.check("store-latency")["p50_us"].is_u64());
    assert_eq!(files::find(&cluster.store, ""), files::find(&cluster.store, ".reserve/"));

    let has_uring = btrlog_io::Trial::run(None).err().is_none_or(|it| it.kind() != std::io::ErrorKind::Unsupported);
    assert_eq!(report.check("io-uring")["status"], if has_uring { "ok" } else { "warning" });
    let buffers = report.check("socket-buffers");
    let is_enough = ["receive_bytes", "send_bytes"].iter().all(|size| buffers[size] == buffers["wanted_bytes"]);
    assert_says(buffers, if is_enough { "ok" } else { "warning" }, if is_enough { "" } else { "sysctl -w net.core." });

    let text = cluster.run("doctor").quiet();
    assert!(text.contains("skipped  disk-sync") && text.ends_with("0 failures, 2 skipped\n"), "{text}");
}

#[test]
fn the_disk_is_timed_beside_a_live_node() {
    let cluster = Cluster::start_with(Setup::AUTO, 1, "");
    cluster.run("create a --replicas 1").ok();
    let mut writer = cluster.spawn("append a --acks");
    let report = Report::of(cluster.run("doctor --json --dir node-0"), 0);
    let sync = report.check("disk-sync");
    assert!(sync["writes"].as_u64() > Some(0) && sync["p50_us"].as_u64().unwrap() <= sync["p99_us"].as_u64().unwrap());
    assert_says(report.check("cluster-size"), "warning", "start 2 more");
    assert_eq!(writer.commit("1"), 1);
    assert_eq!(files::find(cluster.node_directory(0), "").len(), 5);

    let report = Report::of(cluster.run("doctor --json --dir not/yet"), 0);
    assert!(report.check("file-system")["detail"].as_str().unwrap().contains("would be created"));
    assert!(!cluster.directory.path().join("not").exists());
    let report = Report::of(cluster.run("doctor --json --dir node-0/journal"), 1);
    assert_says(report.check("disk-sync"), "failure", "give --dir a directory");
}

#[test]
fn a_sync_in_memory_means_nothing() {
    let (cluster, memory) = (Cluster::start_with(Setup::AUTO, 0, ""), tempfile::tempdir_in("/dev/shm").unwrap());
    let report = Report::of(cluster.run(&format!("doctor --json --dir {}", memory.path().display())), 0);
    assert_says(report.check("file-system"), "warning", "a sync means nothing");
    assert_says(report.check("disk-sync"), "warning", "reach no disk");
    assert!(files::find(memory.path(), "").is_empty());
}

#[test]
fn each_flaw_of_a_bucket_is_named() {
    let sound = Quirks::default();
    for (quirks, check, status, words) in [
        (sound, "store-writes", "ok", "compare-and-swap"),
        (Quirks { ignores_if_match: true, ..sound }, "store-writes", "failure", "If-Match"),
        (Quirks { ignores_if_none_match: true, ..sound }, "store-writes", "failure", "If-None-Match"),
        (Quirks { denies_deletes: true, ..sound }, "store-writes", "warning", "allow deletes"),
        (Quirks { denies_access: true, ..sound }, "store", "failure", "credentials"),
        (Quirks { burst: Some(Burst { period: 1, length: 1 }), ..sound }, "store", "failure", "AWS_ENDPOINT_URL"),
    ] {
        let mock = MockStore::with(quirks);
        let arguments = if quirks.burst.is_some() { "doctor --json --timeout 200ms" } else { "doctor --json" };
        let outcome = Process::spawn(command(btrlog_mock::URL, arguments).envs(mock.variables())).wait();
        assert_says(Report::of(outcome, (status == "failure").into()).check(check), status, words);
        assert!(quirks.denies_deletes || mock.keys().is_empty());
    }
    let report = Report::of(Process::spawn(&mut command("ftp://host", "doctor --json")).wait(), 1);
    assert_says(report.check("store"), "failure", "invalid store URL");
    assert_says(report.check("nodes"), "skipped", "registry");
}

#[test]
fn nodes_and_the_shape_of_the_cluster_are_judged() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 3, "--memory-only --zone west");
    let report = Report::of(cluster.run("doctor --json"), 0);
    for node in 0..3 {
        assert!(report.about(&cluster, node, "node")["round_trip_us"].is_u64());
        assert_says(report.about(&cluster, node, "path-mtu"), "ok", "arrive");
    }
    assert_says(report.check("cluster-zones"), "warning", "all nodes are in zone west");
    assert_says(report.check("cluster-size"), "warning", "--memory-only");

    cluster.kill([0, 1]);
    let report = Report::of(cluster.run("doctor --json"), 1);
    assert_says(report.about(&cluster, 1, "node"), "failure", &format!("btrlog forget {}", cluster.nodes[1].id()));
    assert_says(report.about(&cluster, 1, "path-mtu"), "skipped", "not tested");
    assert!(report.about(&cluster, 2, "node")["round_trip_us"].is_u64());
    assert_says(report.check("cluster-size"), "failure", "no quorum");
}

#[test]
fn three_nodes_with_journals_zones_and_a_secret_are_a_sound_cluster() {
    let mut cluster = Cluster::start_with(Setup::AUTO.secure(), 0, "");
    ["a", "b", "c"].into_iter().for_each(|zone| _ = cluster.add(None, &format!("--zone {zone}")));
    let report = Report::of(cluster.run("doctor --json"), 0);
    assert_says(report.check("cluster-size"), "ok", "1 more may fail");
    assert_says(report.check("cluster-zones"), "ok", "3 zones");
    assert_says(report.check("cluster-access"), "ok", "asks for a key");

    let keyless = Process::spawn(cluster.command("doctor --json").env_remove("BTRLOG_KEY_FILE")).wait();
    assert_says(Report::of(keyless, 1).check("nodes"), "failure", "--key");
}

#[test]
#[ignore = "needs root, ip and nft"]
fn narrow_paths_are_told_from_black_holes() {
    paths_are_judged(Setup::AUTO, "--insecure");
    paths_are_judged(Setup::AUTO.secure(), "");
}

fn paths_are_judged(setup: Setup, node_option: &str) {
    let network = Network::new(6);
    let on = |host, command: &str| {
        let mut ip = Command::new("ip");
        ip.args(["netns", "exec", &network.namespace(host).unwrap(), "sh", "-ec", command]);
        Process::spawn(&mut ip).wait().ok();
    };
    let address = Network::address;
    let mut cluster = Cluster::start_with(setup, 0, &format!("--memory-only {node_option}"));
    for host in 0..6 {
        // No random loss, so that the sizes are exact.
        on(host, "nft flush chain ip faults input; echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects");
    }
    for host in 0..5 {
        cluster.add(network.namespace(host), &format!("--listen {}:7400", address(host)));
    }
    cluster.namespace = network.namespace(5);
    on(5, &format!("ip route add {} dev eth0 mtu 1280", address(0)));
    // A narrower hop that says so: the first host routes to the second.
    on(0, &format!("echo 1 > /proc/sys/net/ipv4/ip_forward; ip route add {} dev eth0 mtu lock 1300", address(1)));
    on(5, &format!("ip route add {} via {}", address(1), address(0)));
    on(2, "nft add rule ip faults input ip length gt 1400 drop");

    let report = Report::of(cluster.run("doctor --json"), 0);
    for (node, status, words, kernel_mtu, mtu) in [
        (0, "ok", "", 1280, 1280),
        (1, "ok", "", 1300, 1300),
        (2, "warning", "`mtu 1400`", 1500, 1400),
        (3, "ok", "", 1500, 1500),
    ] {
        let path = report.about(&cluster, node, "path-mtu");
        assert_says(path, status, words);
        assert!(path["kernel_mtu"] == kernel_mtu && path["datagram_bytes"] == mtu - 28, "{path}");
    }
    assert_says(report.check("cluster-access"), if setup.is_secure { "ok" } else { "warning" }, "");

    on(5, &format!("ip route add {} dev eth0 mtu 1400", address(2)));
    on(4, "nft add rule ip faults input ip length gt 900 drop");
    on(5, &format!("ip route replace unreachable {}", address(1)));
    let report = Report::of(cluster.run("doctor --json"), 1);
    for (node, status, words) in
        [(1, "failure", "no route"), (2, "ok", "1372 bytes"), (4, "failure", "above 900 vanish")]
    {
        assert_says(report.about(&cluster, node, "path-mtu"), status, words);
    }

    on(5, &format!("ip route add {} dev eth0 mtu 600", address(3)));
    let report = Report::of(cluster.run("doctor --json"), 1);
    assert_says(report.about(&cluster, 3, "path-mtu"), "failure", "MTU is 600");
    assert_says(report.about(&cluster, 2, "path-mtu"), "skipped", "not tested");
}
