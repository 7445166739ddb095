//! Nodes on IPv6, on both families at once, and under host names.

use std::net::SocketAddr;
use std::process::Command;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::load::Load;
use crate::harness::process::{Process, eventually};

crate::end_to_end!(a_cluster_runs_on_ipv6, a_cluster_mixes_ipv4_and_ipv6);

/// Starts a node for each pair of arguments and the IP address that it must then register.
fn start(setup: Setup, namespace: Option<&str>, nodes: &[(&str, &str)]) -> Cluster {
    let mut cluster = Cluster::start_with(setup, 0, "--memory-only");
    cluster.namespace = namespace.map(str::to_owned);
    for (arguments, ip) in nodes {
        let index = cluster.add(cluster.namespace.clone(), arguments);
        let address: SocketAddr = cluster.nodes[index].address().parse().unwrap();
        assert_eq!(address.ip().to_string(), *ip);
        assert_eq!(cluster.nodes[index].ready["ports"][0], address.port());
        assert_eq!(cluster.status_of(index)["address"], address.to_string());
    }
    cluster
}

/// Every commit needs every node, each of which moves the log from port to port. Then the log is taken over.
fn every_thread_serves(cluster: &Cluster, writer_arguments: &str) {
    let count = cluster.nodes.len();
    let mut load = Load::start(cluster, 1, &format!("--replicas {count} --write-quorum {count}"));
    load.namespace = cluster.namespace.clone();
    let writer = load.writer(cluster, writer_arguments);
    writer.await_commits();
    eventually("each node has moved the log about", || {
        (0..count).all(|index| cluster.status_of(index)["log_moves"].as_u64().is_some_and(|moves| moves >= 10))
    });
    writer.await_commits();
    writer.kill();
    let successor = load.writer(cluster, writer_arguments);
    successor.await_commits();
    successor.finish();
    load.check(cluster);
}

fn a_cluster_runs_on_ipv6(setup: Setup) {
    every_thread_serves(&start(setup.restless(), None, &[("--listen [::1]:0", "::1"); 3]), "");
}

/// The two in one zone cannot relay to each other, so the writer must reach each by itself.
fn a_cluster_mixes_ipv4_and_ipv6(setup: Setup) {
    let nodes = [
        ("--listen 127.0.0.1:0 --zone far", "127.0.0.1"),
        ("--listen [::1]:0 --zone far", "::1"),
        ("--listen [::ffff:127.0.0.1]:0 --zone near", "127.0.0.1"),
    ];
    every_thread_serves(&start(setup.restless(), None, &nodes), "--zone near");
}

#[test]
fn host_names_are_resolved() {
    let nodes = [
        ("--listen localhost:0", "127.0.0.1"),
        ("--listen 127.0.0.1:0 --advertise localhost", "127.0.0.1"),
        ("--listen localhost:0 --advertise localhost:0", "127.0.0.1"),
    ];
    let cluster = start(Setup::AUTO.restless(), None, &nodes);
    every_thread_serves(&cluster, "");
    let drained = cluster.json(&format!("drain localhost:{}", cluster.nodes[1].ready["ports"][0]));
    assert_eq!(drained["node_id"], cluster.nodes[1].id());
}

/// A host with nothing but its loopback device, so that a wildcard address opens no port to the outside.
struct Host(String);

impl Host {
    fn new(name: &str) -> Host {
        let host = Host(format!("btrlog-{}-{name}", std::process::id()));
        for arguments in [format!("netns add {}", host.0), format!("-netns {} link set lo up", host.0)] {
            let ip = Command::new("ip").args(arguments.split(' ')).output().unwrap();
            assert!(ip.status.success(), "`ip {arguments}` takes root: {ip:?}");
        }
        host
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["netns", "delete", &self.0]).status();
    }
}

#[test]
#[ignore = "needs root, iproute2 and io_uring"]
fn dual_stack_nodes_advertise_either_family() {
    let scenario: fn(Setup) = |setup| {
        let host = Host::new("dual");
        let nodes = [
            ("--listen [::]:0 --advertise 127.0.0.2 --zone far", "127.0.0.2"),
            ("--listen [::]:0 --advertise ::1 --zone far", "::1"),
            ("--listen [::]:7400 --thread-ports 7401 --advertise [::1]:7400 --zone near", "::1"),
        ];
        every_thread_serves(&start(setup.restless().secure(), Some(&host.0), &nodes), "--zone near");
    };
    scenario(Setup::PORTABLE);
    scenario(Setup::URING);
}

#[test]
#[ignore = "needs root, iproute2, nftables and io_uring"]
fn a_node_on_a_wildcard_address_answers_through_a_firewall_that_tracks_connections() {
    let scenario: fn(Setup) = |setup| {
        let host = Host::new("sources");
        // The route prefers another address, and any datagram from that one to a client is dropped.
        let script =
            "for n in 2 3; do ip address add 2001:db8::$n dev lo; ip -6 route del local 2001:db8::$n table local
            ip -6 route add local 2001:db8::$n dev lo table local src ::1; done
            nft 'table inet t { chain c { type filter hook input priority 0;
                ct state new udp sport 7400-7499 udp dport != 7400-7499 drop; }; }'";
        Process::spawn(Command::new("ip").args(["netns", "exec", &host.0, "sh", "-ec", script])).wait().ok();
        let nodes = [
            ("--listen 0.0.0.0:7400 --thread-ports 7401 --advertise 127.0.0.2", "127.0.0.2"),
            ("--listen [::]:7410 --thread-ports 7411 --advertise 127.0.0.3", "127.0.0.3"),
            ("--listen [::]:7420 --thread-ports 7421 --advertise 2001:db8::2", "2001:db8::2"),
            ("--listen [::]:7430 --thread-ports 7431 --advertise 2001:db8::3", "2001:db8::3"),
        ];
        every_thread_serves(&start(setup.restless().secure(), Some(&host.0), &nodes), "");
    };
    scenario(Setup::PORTABLE);
    scenario(Setup::URING);
}

#[test]
#[ignore = "needs root and iproute2"]
fn an_address_that_cannot_work_is_refused() {
    let host = Host::new("refusals");
    let cluster = start(Setup::AUTO, Some(&host.0), &[]);
    for (arguments, message) in [
        ("--listen [::]:0", "--advertise"),
        ("--listen [::]:0 --advertise ::", "--advertise"),
        ("--listen [2001:db8::2]:0", "another --listen"),
        ("--listen nowhere.invalid:0", "--listen"),
        ("--advertise nowhere.invalid", "--advertise"),
    ] {
        let mut command =
            cluster.command(&format!("node --exit-with-stdin --insecure --memory-only --dir node {arguments}"));
        Process::spawn(&mut command).wait().exits(2, message);
    }
}
