//! A node's metrics and probes.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use btrlog_mock::{Burst, MockStore, Quirks};
use serde_json::Value;

use crate::harness::cluster::{Cluster, JOURNAL_SIZE, Setup};
use crate::harness::process::{Process, eventually, numbered};
use crate::harness::scrape::Endpoint;

/// Every request gets a 503.
fn outage() -> Quirks {
    Quirks { burst: Some(Burst { period: 1, length: 1 }), ..Quirks::default() }
}

const METRICS: &str = "--metrics 127.0.0.1:0";

crate::end_to_end!(metrics_follow_a_log_from_append_to_archive);

fn metrics_follow_a_log_from_append_to_archive(setup: Setup) {
    let cluster = Cluster::start_with(setup, 1, &format!("{METRICS} --zone a\"b\\c"));
    let (node, endpoint) = (&cluster.nodes[0], Endpoint::of(&cluster.nodes[0]));
    let page = endpoint.scrape();
    let (address, io, id, version) = (node.address(), &node.ready["io"], node.id(), env!("CARGO_PKG_VERSION"));
    let labels = format!(r#"address="{address}",driver={io},node_id="{id}",version="{version}",zone="a\"b\\c""#);
    assert_eq!(page.sum(&format!("btrlog_node_info{{{labels}}}")), 1.0);
    assert_eq!(page.sum("btrlog_appended_records_total"), 0.0);
    assert!((0.9..=1.0).contains(&(page.sum("btrlog_journal_size_bytes") / JOURNAL_SIZE as f64)));

    cluster.run("create private --replicas 1").ok();
    let mut writer = cluster.spawn("append private --acks");
    (1..=5).for_each(|lsn| assert_eq!(writer.commit("a record"), lsn));
    let page = endpoint.scrape();
    assert!(!page.0.contains("private"));
    assert_eq!([page.sum("btrlog_appended_records_total"), page.sum("btrlog_open_logs")], [5.0, 1.0]);
    let writes = page.sum("btrlog_journal_write_seconds_count");
    assert!(writes >= 5.0 && page.sum("btrlog_journal_written_bytes_total") >= writes * 4096.0);
    for name in ["journal_write_seconds_sum", "thread_busy_seconds_total", "process_open_fds", "appended_bytes_total"] {
        assert!(page.sum(&format!("btrlog_{name}")) > 0.0, "{name}");
    }
    assert!(page.sum("btrlog_process_resident_memory_bytes") > 1e6);
    writer.finish("").quiet();
    endpoint.reaches("btrlog_open_logs", 0.0);
    endpoint.reaches("btrlog_unarchived_bytes", 0.0);
}

#[test]
fn every_thread_reports_and_a_dead_peer_shows() {
    let mut cluster = Cluster::start_with(Setup::AUTO.restless(), 3, &format!("{METRICS} --memory-only"));
    let endpoint = Endpoint::of(&cluster.nodes[0]);
    assert_eq!(endpoint.scrape().sum("btrlog_thread_up"), 3.0);
    cluster.run("create a").ok();
    let mut writer = cluster.spawn("append a --acks");
    eventually("both peers are up", || {
        writer.commit("a");
        endpoint.scrape().sum(r#"btrlog_peers{state="up"}"#) == 2.0
    });
    cluster.kill([2]);
    eventually("the log is at risk", || {
        writer.commit("a");
        let page = endpoint.scrape();
        page.sum(r#"btrlog_peers{state="down"}"#) == 1.0 && page.sum("btrlog_degraded_logs") == 1.0
    });
}

#[test]
fn the_port_is_opt_in_and_a_busy_one_fails_the_start_at_once() {
    let cluster = Cluster::start_with(Setup::AUTO, 1, "--memory-only");
    assert_eq!(cluster.nodes[0].ready.get("metrics"), None);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = cluster.node_command(1);
    command.arg(format!("--metrics={}", taken.local_addr().unwrap()));
    assert_eq!(Process::spawn(&mut command).wait().exits(4, "give another --metrics"), "");
    assert!(!cluster.node_directory(1).exists());
}

#[test]
fn a_starting_node_is_healthy_and_not_ready() {
    let mock = MockStore::with(outage());
    let arguments = format!("{METRICS} --memory-only --log-format json --timeout 1h --store {}", btrlog_mock::URL);
    let cluster = Cluster::start_with(Setup::AUTO, 0, &arguments);
    let node = Process::spawn(cluster.node_command(0).envs(mock.variables()));
    eventually("it has a port", || node.stderr().contains('\n'));
    let first: Value = serde_json::from_str(node.stderr().lines().next().unwrap()).unwrap();
    let endpoint = Endpoint(first["metrics"].as_str().unwrap().into());

    eventually("it says why", || endpoint.get("/readyz") == (503, "not ready: starting: checking the store\n".into()));
    assert_eq!(endpoint.get("/healthz"), (200, "ok: starting: checking the store\n".into()));
    assert!(endpoint.get("/metrics").1.contains("\nbtrlog_ready 0\n"));
    mock.set(Quirks::default());
    assert_eq!(node.json_line()["metrics"], endpoint.0);
    endpoint.passes("/readyz");
}

#[test]
fn a_store_outage_shows_in_metrics_and_the_log_but_fails_no_probe() {
    let mock = MockStore::with(Quirks::default());
    let arguments = format!("--memory-only --store {}", btrlog_mock::URL);
    let cluster = Cluster::start_with(Setup::AUTO, 0, &format!("{METRICS} --flush-age 10ms {arguments}"));
    let node = Process::spawn(cluster.node_command(0).envs(mock.variables()));
    let endpoint = Endpoint(node.json_line()["metrics"].as_str().unwrap().into());
    let spawn =
        |arguments| Process::spawn(crate::stores::check::command(btrlog_mock::URL, arguments).envs(mock.variables()));
    spawn("create a --replicas 1").wait().ok();
    let mut writer = spawn("append a --acks");
    writer.commit("before");
    eventually("it has flushed", || endpoint.scrape().sum("btrlog_flushes_total") > 0.0);
    assert_eq!(endpoint.scrape().sum("btrlog_store_up"), 1.0);

    mock.set(outage());
    writer.commit("during");
    endpoint.reaches("btrlog_store_up", 0.0);
    eventually("it warns", || node.stderr().contains("WARN serving without the store"));
    endpoint.passes("/healthz");
    endpoint.passes("/readyz");
    let page = endpoint.scrape();
    assert!(page.samples().any(|(series, count)| series.ends_with(r#"outcome="failed"}"#) && count > 0.0));
    assert!(page.sum("btrlog_unarchived_bytes") > 0.0 && page.sum("btrlog_unarchived_age_seconds") > 0.0);

    mock.set(Quirks::default());
    endpoint.reaches("btrlog_store_up", 1.0);
    endpoint.reaches("btrlog_unarchived_bytes", 0.0);
    eventually("it says so", || node.stderr().contains("INFO the store is back"));
}

#[test]
fn idle_and_wrong_clients_keep_out_neither_a_probe_nor_a_commit() {
    let cluster = Cluster::start_with(Setup::AUTO, 1, &format!("{METRICS} --memory-only"));
    let endpoint = Endpoint::of(&cluster.nodes[0]);
    let files = endpoint.scrape().sum("btrlog_process_open_fds");
    let connect = |index: usize| {
        let mut stream = TcpStream::connect(&endpoint.0).unwrap();
        stream.write_all(&b"GET /metrics HT"[..index % 16]).unwrap();
        stream
    };
    let mut idle: Vec<_> = (0..120).map(connect).collect();
    assert_ne!(endpoint.get("/healthz").1, "");
    assert!(endpoint.scrape().sum("btrlog_process_open_fds") < files + 80.0);
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);
    cluster.run("create a --replicas 1").ok();
    cluster.pipe("append a", numbered(1..=3)).ok();

    let huge = format!("GET /healthz HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(40_000));
    for (request, status) in [
        ("GET /nope HTTP/1.1\r\n\r\n", "404"),
        ("POST /metrics HTTP/1.1\r\nContent-Length: 999\r\n\r\n", "405"),
        ("\x16\x03\x01 no HTTP\r\n\r\n", "400"),
        ("GET /metrics?a=b HTTP/1.0\r\n\r\n", "200"),
        (&huge, "431"),
    ] {
        assert_eq!(endpoint.exchange(request).split(' ').nth(1), Some(status));
    }
    assert!(endpoint.exchange("HEAD /metrics HTTP/1.1\r\n\r\n").ends_with("\r\n\r\n"));
}

#[test]
fn a_node_that_has_moved_is_ready_only_once_the_store_has_its_address() {
    let mock = btrlog_mock::MockStore::with(Default::default());
    let mut cluster = Cluster::start_with(Setup::AUTO, 0, "--metrics 127.0.0.1:0").on_mock(&mock);
    cluster.add(None, "");
    mock.set(btrlog_mock::Quirks { lacks_bucket: true, ..Default::default() });
    for (address, status) in [(cluster.nodes[0].address(), 200), ("127.0.0.2:0".into(), 503)] {
        cluster.set_arguments(0, &format!("--listen {address}"));
        cluster.restart([0]);
        assert_eq!(Endpoint::of(&cluster.nodes[0]).get("/readyz").0, status);
    }
    mock.set(Default::default());
    Endpoint::of(&cluster.nodes[0]).passes("/readyz");
}
