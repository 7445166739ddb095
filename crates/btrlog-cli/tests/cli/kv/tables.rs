//! Named tables, range deletes and scans of keys.

use serde_json::json;

use super::local::{entries, without_nodes};

#[test]
fn an_export_has_every_table_or_fails() {
    let cluster = without_nodes();
    cluster.run("kv --db a put k unnamed").quiet();
    cluster.run("kv --db a --table sold put k 1").quiet();
    cluster.pipe("kv --db a import --table st\"ock", "k\t7\nl\t8\n").quiet();
    assert_eq!(cluster.run("kv --db a tables").quiet(), "sold\nst\"ock\n");
    assert_eq!(cluster.run("kv --db a get k --table sold").quiet(), "1\n");
    cluster.run("kv --db a get l --table sold").exits(3, "no key \"l\" in the table \"sold\"");
    assert_eq!(cluster.run("kv --db a scan --table st\"ock --keys --reverse").quiet(), "l\nk\n");

    assert_eq!(cluster.run("kv --db a scan").exits(2, "left out 2 named tables: add --all-tables"), "k\tunnamed\n");
    for flags in ["--unnamed", "--prefix k", "--limit 5"] {
        assert_eq!(cluster.run(&format!("kv --db a scan {flags}")).quiet(), "k\tunnamed\n");
    }
    let export = cluster.run("kv --db a scan --all-tables").quiet();
    assert_eq!(cluster.pipe("kv --db b import --format jsonl", &export).quiet(), "imported 4 lines\n");
    assert_eq!(cluster.run("kv --db b scan --all-tables").quiet(), export);
    let last = cluster.json("kv --db b scan --all-tables --reverse --keys --limit 1");
    assert_eq!(last, json!({ "table": "st\"ock", "key": "bA==" }));
    let checked = cluster.json("kv --db b check");
    assert!(checked["tables"] == 2 && checked["entries"] == 4, "{checked}");

    cluster
        .pipe("kv --db c import --format jsonl --table sold", &export)
        .exits(1, "line 3 of the input is for the table");
    cluster.pipe("kv --db c import --format jsonl", r#"{"table":"","key":"","value":""}"#).exits(2, "has a bad table");
    for (arguments, words) in [
        ("put k v --table=", "1 to 64 bytes"),
        ("check --table sold", "no use for --table"),
        ("scan --all-tables --format lines", "cannot name its table"),
        ("scan --all-tables --table sold", "exclude each other"),
        ("delete-range", "every key"),
        ("delete-range --prefix=", "every key"),
    ] {
        cluster.run(&format!("kv --db a {arguments}")).exits(2, words);
    }
    assert_eq!(cluster.run("kv --db a scan --all-tables").quiet(), export);
}

#[test]
fn ranges_and_tables_are_deleted_with_their_space_and_show_in_the_feed() {
    let cluster = without_nodes();
    cluster.run("create shop --mode bucket").ok();
    let kv = |arguments: &str| cluster.run(&format!("kv --db a --log shop {arguments}"));
    cluster.pipe("kv --db a --log shop import --table t", entries(1..=5000)).ok();
    let position = kv("put k v --json").json()["position"].clone();
    kv("delete-range --table t --from key00000003 --to key00004999").quiet();
    assert_eq!(kv("scan --table t").quiet(), entries(1..=2) + &entries(5000..=5000));
    assert_eq!(kv("check --json").json()["pages"], 2);
    kv("drop-table t").quiet();
    kv("drop-table t").exits(3, "there is no table \"t\"");
    assert_eq!(kv("scan").quiet(), "k\tv\n");
    kv("delete-range --all").quiet();

    let changes = kv(&format!("changes --after {position}")).quiet();
    let deeds: Vec<_> = changes.lines().map(|line| line.splitn(3, ' ').last().unwrap()).collect();
    let first = r#"delete-range "key00000003" "key00004999\0" in "t""#;
    assert_eq!(deeds, [first, r#"delete-range "" - in "t""#, r#"delete-range "" -"#]);
    assert_eq!(kv(&format!("changes --after {position} --table t")).quiet().lines().count(), 2);
}
