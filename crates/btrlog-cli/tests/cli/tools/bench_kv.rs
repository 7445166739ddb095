//! The key-value engine's benchmarks count what they should, and clean up. How fast they are, is not tested.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::eventually;

#[track_caller]
fn assert_removed(cluster: &Cluster) {
    assert_eq!(cluster.directory.path().join("d").read_dir().unwrap().count(), 0);
}

#[test]
fn deltas_and_sparse_logging_write_less_than_their_baselines() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let measure = |more: &str| {
        let common = "--dir d --records 600 --record-size 512 --cache-pages 24 --writes 200 --checkpoint-size 1M";
        let outcome = cluster.run(&format!("--json bench write-amp {common} {more}"));
        outcome.exits(0, "measuring 200 writes");
        let report = outcome.json();
        assert!(report["verified"] == 600 && report["log_syncs"] == 200, "{report}");
        move |field: &str| report[field].as_f64().unwrap()
    };
    let (ours, baseline) =
        (measure("--layout sparse --plot p.svg"), measure("--policy full-page --redo packed --buffered"));
    // Half of each value is random, and no compression gets rid of that.
    assert!([0.49, ours("data_wa"), baseline("data_wa"), baseline("logical_wa")].is_sorted());
    assert!([0.49, ours("log_wa"), 1.0, baseline("log_wa")].is_sorted() && ours("logical_log_wa") >= 8.0);
    assert!([0.49, ours("compressed_space_amp"), ours("file_amp")].is_sorted());
    assert!(ours("deltas") > 0.0 && baseline("deltas") == 0.0);
    assert!(std::fs::read_to_string(cluster.directory.path().join("p.svg")).unwrap().contains("simulated"));
    assert_removed(&cluster);
}

#[test]
fn the_default_layout_is_measured_without_a_simulation() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let report = cluster.json("bench write-amp --dir d --records 600 --record-size 512 --cache-pages 24 --writes 200");
    assert!(report["verified"] == 600 && report["compression"] == "none", "{report}");
    let figure = |field: &str| report[field].as_f64().unwrap();
    assert!(figure("data_wa") == figure("logical_wa") && figure("logical_wa") > 0.49, "{report}");
    assert!(figure("peak_space_amp") > 0.49 && figure("peak_log_space_amp") > 0.0, "{report}");
    assert_removed(&cluster);
}

#[test]
fn ycsb_runs_on_each_kind_of_log() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    for (redo, workloads) in [("local", "a,b,c,e,f,update,read,scan"), ("quorum", "f"), ("bucket", "update")] {
        let common = "--dir d --records 300 --threads 3 --duration 50ms";
        let outcome = cluster.run(&format!("--json bench ycsb {common} --redo {redo} --workload {workloads}"));
        let reports: Vec<Value> = outcome.ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(reports.iter().map(|report| &report["workload"]).eq(workloads.split(',')), "{reports:?}");
        assert!(reports.iter().all(|it| it["redo"] == redo && it["verified"].as_u64() >= Some(300)), "{reports:?}");
    }
    assert_eq!(cluster.run("list").quiet(), "");
    assert_removed(&cluster);
}

#[test]
fn an_interrupted_or_refused_run_leaves_nothing() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    for command in ["write-amp --writes 1000000000", "ycsb --redo bucket --duration 1000s"] {
        let bench = cluster.spawn(&format!("bench {command} --dir d --records 100"));
        eventually("it measures", || bench.stderr().contains("measuring"));
        bench.stop(Signal::INT).exits(1, "interrupted");
    }
    let refusals = [
        ("write-amp --record-size 8", "--record-size"),
        ("write-amp --records 1000000000 --record-size 1M", "lower --records"),
        ("write-amp --records 100 --cache 4k", "1 MiB"),
        ("ycsb --workload d", "choose a, b"),
        ("ycsb --threads 0", "--threads"),
        ("ycsb --puts-in-flight 2", "--redo bucket"),
    ];
    for (command, message) in refusals {
        cluster.run(&format!("bench {command} --dir d")).exits(2, message);
    }
    assert_eq!(cluster.run("list").quiet(), "");
    assert_removed(&cluster);
}

#[test]
fn a_replica_in_another_process_reads_each_timed_commit() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let report = cluster.json("bench lag --threads 3 --duration 100ms --dir d");
    assert!(report["mode"] == "quorum" && report["measured"].as_u64().unwrap() >= 3, "{report}");
    assert!(report["p50_us"].as_f64().unwrap() <= report["max_us"].as_f64().unwrap(), "{report}");
    cluster.run("bench lag --threads 0").exits(2, "--threads");

    assert_removed(&cluster);
    assert_eq!(cluster.run("list").quiet(), "");
}
