//! Nodes with several threads.

use std::fs;
use std::net::UdpSocket;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::load::Load;
use crate::harness::process::{Process, eventually};

crate::end_to_end!(logs_move_under_load_and_survive_a_total_crash);

fn logs_move_under_load_and_survive_a_total_crash(setup: Setup) {
    let mut cluster = Cluster::start(setup.restless());
    let mut load = Load::start(&cluster, 1, "");
    let writer = load.writer(&cluster, "");
    eventually("each node has moved the log about", || {
        (0..3).all(|index| cluster.status_of(index)["log_moves"].as_u64().is_some_and(|moves| moves >= 20))
    });
    writer.await_commits();
    assert_eq!(cluster.status_of(0)["threads"], 3);
    let ids: Vec<_> = cluster.nodes.iter().map(|node| node.id()).collect();
    cluster.kill(0..3);
    writer.kill();
    fs::remove_file(cluster.node_directory(2).join("identity")).unwrap();
    cluster.restart(0..3);
    assert_eq!([0, 1, 2].map(|index| cluster.nodes[index].id() == ids[index]), [true, true, false]);
    assert_eq!(cluster.nodes[2].ready["ports"].as_array().unwrap().len(), 3, "it has found its regions");
    load.check(&cluster);
}

#[test]
fn a_pinned_and_spinning_node_serves() {
    let cluster = Cluster::start_with(Setup::AUTO, 1, "--pin --spin 200us");
    cluster.run("create a --replicas 1").ok();
    cluster.pipe("append a", "one\n").ok();
    assert_eq!(cluster.run("read a").quiet(), "one\n");
    let tasks = fs::read_dir(format!("/proc/{}/task", cluster.nodes[0].process().pid())).unwrap();
    let statuses = tasks.filter_map(|task| fs::read_to_string(task.unwrap().path().join("status")).ok());
    let worker = statuses.into_iter().find(|status| status.contains("btrlog-node-0")).unwrap();
    let cores = worker.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    assert!(cores.trim().parse::<u32>().is_ok(), "it may run on {cores}");
}

#[test]
fn impossible_threads_are_refused() {
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let in_use = format!("--threads 2 --journal-size 1G --thread-ports {}", taken.local_addr().unwrap().port());
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    for (arguments, code, message) in [
        ("--threads 0", 2, "from 1 to 256"),
        ("--threads 2 --journal-size 100M", 2, "raise --journal-size to 128MiB"),
        ("--threads 3 --thread-ports 65535 --journal-size 1G", 2, "lower --thread-ports"),
        ("--spin 1h", 2, "at most 1s"),
        (&in_use, 4, "give another --thread-ports"),
    ] {
        let mut command = cluster.command(&format!("node --exit-with-stdin --memory-only --dir node {arguments}"));
        Process::spawn(&mut command).wait().exits(code, message);
    }
}

#[test]
fn too_many_threads_to_pin_are_refused_before_the_journal_is_formatted() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    // The node inherits this thread's one core.
    btrlog_io::pin_thread(btrlog_io::allowed_cores().unwrap()[0]).unwrap();
    let node = |threads: usize| {
        let arguments =
            format!("node --exit-with-stdin --json --dir node --journal-size 128M --pin --threads {threads}");
        Process::spawn(&mut cluster.command(&arguments))
    };
    node(2).wait().exits(2, "2 threads cannot be pinned");
    assert!(node(1).line().contains("\"ports\""));
}
