//! `demo` and `dev` work with no setup, and leave nothing running.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{BINARY, Process, btrlog, eventually, is_running, scratch};

crate::end_to_end!(dev_restarts_with_its_data);

fn pids(event: &Value) -> Vec<u64> {
    let pids: Vec<_> = event["nodes"].as_array().unwrap().iter().map(|node| node["pid"].as_u64().unwrap()).collect();
    assert_eq!(pids.len(), 3);
    pids
}

fn writer_pids(event: &Value) -> [u64; 2] {
    ["writer_pid", "standby_pid"].map(|name| event[name].as_u64().unwrap())
}

#[test]
fn the_demo_tells_the_whole_story() {
    let directory = scratch();
    let stdout = Process::spawn(btrlog(directory.path()).args(["demo", "--json"])).wait().ok();
    let events: Vec<Value> = stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let names: Vec<_> = events.iter().map(|event| event["event"].as_str().unwrap()).collect();
    let story =
        "started opened appended killed appended took_over appended refused standing_by failed_over verified done";
    assert_eq!(names.join(" "), story);
    let done = events.last().unwrap();
    assert!(done["acked"].as_u64() >= Some(3) && done["verified"] == done["acked"], "{done}");
    assert!(done["p50_us"].as_f64() > Some(0.0));
    // Each of the two processes has added a record.
    assert_eq!(done["acked"].as_u64(), events[6]["last_lsn"].as_u64().map(|lsn| lsn + 2));
    assert!(events[9]["last_lsn"] == done["acked"] && events[9]["failover_ms"].as_f64() > Some(0.0));
    assert!(!writer_pids(&events[8]).into_iter().any(is_running));
    assert!(!pids(&events[0]).into_iter().any(is_running));
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn an_interrupted_demo_cleans_up() {
    let directory = scratch();
    let demo = Process::spawn(btrlog(directory.path()).args(["demo", "--json"]));
    let nodes = pids(&demo.json_line());
    demo.stop(Signal::INT).exits(1, "interrupted");
    assert!(!nodes.into_iter().any(is_running));
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_demo_that_is_interrupted_in_its_failover_leaves_no_writer() {
    let directory = scratch();
    let demo = Process::spawn(btrlog(directory.path()).args(["demo", "--json"]));
    let event = std::iter::repeat_with(|| demo.json_line()).find(|event| event["event"] == "standing_by").unwrap();
    demo.stop(Signal::INT).exits(1, "interrupted");
    assert!(!writer_pids(&event).into_iter().any(is_running));
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

fn dev_restarts_with_its_data(setup: Setup) {
    let cluster = Cluster::start_with(setup, 0, "");
    let secret = if setup.is_secure { "--secret secret" } else { "" };
    let arguments = format!("dev --json --io {} {secret}", setup.io);
    let dev = cluster.spawn(&format!("{arguments} --journal-size 64M"));
    let nodes = pids(&dev.json_line());
    cluster.run("dev").exits(4, "another `btrlog dev`");
    cluster.run("create a").quiet();
    let mut writer = cluster.spawn("append a --acks");
    assert_eq!(writer.commit("kept"), 1);
    drop(writer);
    assert_eq!(dev.stop(Signal::KILL).code, None);
    eventually("the orphans have ended", || !nodes.iter().copied().any(is_running));

    let dev = cluster.spawn(&arguments);
    let nodes = pids(&dev.json_line());
    assert_eq!(cluster.pipe("append a --take-over", "new\n").ok(), "committed 2..2\n");
    assert_eq!(cluster.run("read a").quiet(), "kept\nnew\n");
    let status = cluster.json("status");
    let sizes: Vec<_> = status["nodes"].as_array().unwrap().iter().map(|node| node["journal_size"].as_u64()).collect();
    assert!(sizes.len() == 3 && sizes.iter().all(|size| size.is_some_and(|size| size <= 64 << 20)), "{status}");
    dev.stop(Signal::INT).ok();
    assert!(!nodes.into_iter().any(is_running));
}

#[test]
fn create_waits_for_a_dev_that_is_starting() {
    let directory = scratch();
    let _dev = Process::spawn(btrlog(directory.path()).args(["dev", "--memory-only"]));
    eventually("dev shows", || directory.path().join("btrlog-data/nodes/starting.lock").exists());
    Process::spawn(btrlog(directory.path()).args(["create", "orders"])).wait().quiet();
}

#[test]
fn dev_starts_new_nodes_on_a_detached_copy_of_its_store() {
    let directory = scratch();
    let run = |arguments: &str| Process::spawn(btrlog(directory.path()).args(arguments.split(' ')));
    let in_dev =
        |store: &str, command: &str| run(&format!("--store {store} dev --journal-size 64M -- {BINARY} {command}"));
    in_dev("store", "create a").wait().ok();
    in_dev("store", "append a").finish("1\n").ok();
    let mut copy = std::process::Command::new("cp");
    assert!(copy.args(["-a", "store", "drill"]).current_dir(directory.path()).status().unwrap().success());
    run("--store drill detach --yes --force").wait().exits(0, "nodes/detached-1");
    assert!(directory.path().join("drill/nodes/detached-1/3").is_dir());
    in_dev("drill", "append a").finish("2\n").ok();
    assert_eq!(run("--store drill read a").wait().ok(), "1\n2\n");
}

#[test]
fn dev_hands_its_store_to_a_command_and_takes_its_exit_code() {
    let directory = scratch();
    let dev = |script| {
        Process::spawn(btrlog(directory.path()).args(["dev", "--memory-only", "--", "sh", "-c", script, BINARY]))
    };
    let outcome = dev(r#"mkdir sub && cd sub && "$0" create a >&2 && "$0" append a; exit 42"#).finish("x\n");
    assert_eq!(outcome.exits(42, "3 nodes ready"), "committed 1..1\n");
    let sleeper = dev("echo $$; exec sleep 600");
    let pid = sleeper.line().parse().unwrap();
    sleeper.stop(Signal::TERM).exits(143, "");
    assert!(!is_running(pid));
}
