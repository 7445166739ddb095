//! `cost`, which needs no store. The model has its own tests.

use serde_json::Value;

use crate::harness::cluster::{Cluster, Setup};

fn bill<'a>(report: &'a Value, name: &str, zones: u32) -> &'a Value {
    report["bills"].as_array().unwrap().iter().find(|bill| bill["name"] == name && bill["zones"] == zones).unwrap()
}

#[test]
fn the_documented_command_gives_the_figures_of_the_paper() {
    const COMMAND: &str = "cost --rate 100M/month --size 1000 --replicas 6";
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let report = cluster.json(COMMAND);
    let quorum = bill(&report, "quorum", 3);
    assert!(quorum["cross_zone"] == 4.0 && quorum["cross_zone_unrelayed"] == 8.0, "{quorum}");
    let (table, page) = (cluster.run(COMMAND).quiet(), include_str!("../../../../../docs/operating/cost.md"));
    assert!(table.contains("8.00 without relays") && page.contains(&format!("$ btrlog {COMMAND}\n{table}")), "{table}");
    assert_eq!(cluster.directory.path().read_dir().unwrap().count(), 0, "it opens no store");
}

#[test]
fn the_printed_prices_can_be_edited_and_used() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let edited = cluster.run("cost --print-prices").quiet().replace("hour = 0.156", "hour = 1");
    let write = |text: &str| std::fs::write(cluster.directory.path().join("p.toml"), text).unwrap();
    write(&edited);
    assert_eq!(bill(&cluster.json("cost --prices p.toml"), "quorum", 1)["nodes"], 3.0 * 720.0);
    write(&edited.replace("hour = 1", "hour = -1"));
    cluster.run("cost --prices p.toml").exits(2, "price file p.toml: line");
}

#[test]
fn what_cannot_sustain_the_load_has_no_price() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let report = cluster.json("cost --rate 100k");
    assert!(bill(&report, "gp3", 1)["total"].is_null() && bill(&report, "io2", 1)["total"].is_number(), "{report}");
    assert!(cluster.run("cost --rate 100k").quiet().contains("cannot: a log needs 100000 IOPS"));
}

#[test]
fn a_compression_ratio_lowers_the_bill_for_storage() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let storage = |command| bill(&cluster.json(command), "quorum", 1)["storage"].as_f64().unwrap();
    assert!((storage("cost") / storage("cost --compression-ratio 2.5") - 2.5).abs() < 1e-4);
    assert!(cluster.run("cost --compression-ratio 2.5").quiet().contains("compressed 2.5 times"));
}

#[test]
fn bad_settings_are_refused() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    for (arguments, message) in [
        ("--rate 0", "--rate must be from 1/month"),
        ("--rate -5", "negative"),
        ("--size 9M", "at most 8 MiB"),
        ("--compression-ratio 0.25", "--compression-ratio must be from 1 to 1000"),
        ("--compression-ratio -1", "--compression-ratio must be from 1 to 1000"),
        ("--compression-ratio NaN", "--compression-ratio must be from 1 to 1000"),
        ("--compression-ratio inf", "--compression-ratio must be from 1 to 1000"),
        ("--logs 0", "--logs must be from 1"),
        ("--logs -1", "--logs"),
        ("--replicas 10", "--replicas must be from 1 to 9"),
        ("--puts-in-flight 0", "--puts-in-flight"),
        ("--provider azure", "one of gcs, r2, s3, s3-express, tigris"),
        ("--prices missing.toml", "missing.toml: it cannot be read"),
    ] {
        cluster.run(&format!("cost {arguments}")).exits(2, message);
    }
}
