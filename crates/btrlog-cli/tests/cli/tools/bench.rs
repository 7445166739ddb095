//! Each benchmark checks what it wrote and cleans up. How fast it is, is not tested.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::eventually;

crate::end_to_end!(a_run_is_verified_plotted_and_removed);

/// The plot `p.svg` has this text, and no log is left.
#[track_caller]
fn assert_plotted_and_removed(cluster: &Cluster, text: &str) {
    assert!(std::fs::read_to_string(cluster.directory.path().join("p.svg")).unwrap().contains(text));
    assert_eq!(cluster.run("list").quiet(), "");
}

fn a_run_is_verified_plotted_and_removed(setup: Setup) {
    let cluster = Cluster::in_memory(setup);
    let report = cluster.json("bench append --logs 3 --in-flight 8 --duration 200ms --max-datagram 1472 --plot p.svg");
    let number = |field: &str| report[field].as_f64().unwrap();
    assert!(number("acked") >= 24.0 && number("verified") == number("acked") && number("ops_per_s") > 0.0, "{report}");
    assert!([0.1, number("p50_us"), number("p99_us"), number("p999_us")].is_sorted(), "{report}");
    assert_eq!(report["mode"], "quorum");
    assert_plotted_and_removed(&cluster, "Percentile");
}

#[test]
fn a_run_that_is_cut_short_is_removed_too() {
    let mut cluster = Cluster::in_memory(Setup::AUTO);
    let start = |cluster: &Cluster| {
        let bench = cluster.spawn("bench append --duration 60s --timeout 3s");
        eventually("its log is open", || cluster.json("list")["open"] == true);
        bench
    };
    start(&cluster).stop(Signal::INT).exits(1, "interrupted");
    assert_eq!(cluster.run("list").quiet(), "");
    let bench = start(&cluster);
    cluster.kill(0..2);
    bench.wait().exits(6, "bench-");
    assert_eq!(cluster.run("list").quiet(), "");
}

#[test]
fn an_open_loop_sheds_what_exceeds_its_bound() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let outcome =
        cluster.run("--json bench append --rate 500000 --logs 40 --in-flight 1 --duration 300ms --interval 100ms");
    outcome.exits(0, "measuring for 300ms");
    let report = outcome.json();
    let number = |field: &str| report[field].as_f64().unwrap();
    assert!(number("shed") > 0.0 && number("acked") >= 40.0 && number("verified") == number("acked"), "{report}");
    assert!(number("stall_max_us") <= number("max_us") * 1.01 && number("lag_p50_us") <= number("max_us"), "{report}");
    let intervals = report["intervals"].as_array().unwrap();
    let commits: f64 = intervals.iter().map(|interval| interval["commits"].as_f64().unwrap()).sum();
    assert!(intervals.len() >= 3 && commits <= number("measured"), "{report}");
}

#[test]
fn an_open_loop_gives_up_without_a_quorum() {
    let mut cluster = Cluster::in_memory(Setup::AUTO);
    let bench = cluster.spawn("bench append --rate 1000 --duration 1h --timeout 2s");
    eventually("it measures", || bench.stderr().contains("measuring"));
    cluster.kill(0..2);
    bench.wait().exits(6, "committed nothing for 2s");
}

#[test]
fn a_sweep_reports_each_rate() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let rates = |arguments: &str| -> Vec<f64> {
        let lines = cluster.run(&format!("--json bench sweep --duration 50ms --plot p.svg {arguments}")).ok();
        let steps = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let steps = steps.inspect(|step| assert!(step["acked"] != 0 && step["acked"] == step["verified"], "{step}"));
        steps.map(|step| step["rate"].as_f64().unwrap()).collect()
    };
    assert_eq!(rates("--rates 100,2000"), [100.0, 2000.0]);
    let chosen = rates("--steps 2 --in-flight 8");
    assert!(chosen.len() == 2 && chosen.is_sorted(), "{chosen:?}");
    assert_plotted_and_removed(&cluster, "p99");
}

#[test]
fn a_scan_is_set_beside_downloads_of_all_its_objects() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let report = cluster.json("bench scan --total 1M --size 1008 --segment-size 256K --compression none --plot p.svg");
    assert!(report["verified"] == 1024 && report["scan_bytes"] == 1 << 20, "{report}");
    assert!(report["get_bytes"].as_u64().unwrap() > 1 << 20, "{report}");
    assert_plotted_and_removed(&cluster, "Plain GETs");
}

#[test]
fn json_rows_take_little_room_and_one_is_read_without_its_segment() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let report = cluster.json("bench scan --payload json --total 3M --segment-size 2M --parallel 4");
    let number = |field: &str| report[field].as_f64().unwrap();
    assert!(report["payload"] == "json" && report["compression"] == "zstd", "{report}");
    assert!([number("zstd_bytes"), number("get_bytes"), number("scan_bytes") / 2.0].is_sorted(), "{report}");
    for cost in ["read", "seek"] {
        assert!([1.0, number(&format!("{cost}_requests")), 20.0].is_sorted(), "{report}");
        assert!([1000.0, number(&format!("{cost}_bytes")), number("get_bytes") / 4.0].is_sorted(), "{report}");
    }
}

#[test]
fn a_takeover_has_a_tail_just_under_a_segment() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let files = || cluster.directory.path().read_dir().unwrap().count();
    let before = files();
    let report = cluster.json("bench takeover --size 1008 --segment-size 256K --plot p.svg");
    assert!(report["verified"] == 255 && report["tail_bytes"] == 255 << 10, "{report}");
    assert_eq!(files(), before + 1, "only the plot is new");
    assert_plotted_and_removed(&cluster, "One synced file");
}

#[test]
fn idle_logs_are_open_while_it_measures() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let bench = cluster.spawn("bench idle --logs 40 --duration 1h");
    eventually("it measures", || bench.stderr().contains("measuring"));
    assert_eq!(cluster.run("--json list").ok().matches(r#""open":true"#).count(), 40);
    bench.stop(Signal::INT).exits(1, "interrupted");
    assert_eq!(cluster.json("bench idle --logs 3 --duration 1ms --plot p.svg")["verified"], 3);
    assert_eq!(cluster.json("bench idle --logs 3 --duration 1ms --lease 1h")["leases_held"], 3);
    assert_plotted_and_removed(&cluster, "3 logs");
}

#[test]
fn the_modes_without_nodes_are_measured_too() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    for mode in ["bucket", "chain"] {
        for (arguments, least) in [
            ("append --logs 3 --in-flight 8 --duration 100ms --puts-in-flight 16 --puts-per-second 5000", 24),
            ("append --rate 500 --duration 100ms --payload json", 1),
            ("sweep --rates 500 --duration 50ms", 1),
            ("scan --total 1M --size 1008 --segment-size 256K", 1024),
            ("takeover --size 1008 --segment-size 256K", 255),
            ("idle --logs 3 --duration 1ms", 3),
        ] {
            let report = cluster.json(&format!("bench {arguments} --mode {mode}"));
            assert!(report["mode"] == mode && report["verified"].as_u64().unwrap() >= least, "{arguments}: {report}");
        }
    }
    assert!(cluster.run("bench append --duration 10ms").ok().contains("1 log in mode bucket"));
    cluster.run("bench append --mode bucket --puts-in-flight 65").exits(2, "64");
    assert_eq!(cluster.run("list").quiet(), "");
}

#[test]
fn bad_settings_are_refused_before_any_node_is_needed() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    for (arguments, message) in [
        ("append --rate 0", "a rate must be from 1"),
        ("append --rate NaN", "a rate must be from 1"),
        ("append --interval 1ms", "--interval must be at least 10ms"),
        ("append --interval 6s", "no longer than --duration"),
        ("sweep --rates 100,0", "a rate must be from 1"),
        ("sweep --steps 0", "--steps"),
        ("append --payload text", "random, json"),
        ("append --payload json --size 1K", "leave --size out"),
        ("scan --compression gzip", "zstd, none"),
        ("scan --total 100", "--total"),
        ("scan --parallel 4,0", "--parallel"),
        ("takeover --size 2K --segment-size 1K", "smaller than a segment"),
        ("takeover --segment-size 1T", "256 MiB"),
        ("takeover --dir missing", "give another --dir"),
        ("idle --logs 0", "--logs"),
    ] {
        cluster.run(&format!("bench {arguments}")).exits(2, message);
    }
}
