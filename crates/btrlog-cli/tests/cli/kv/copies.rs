//! `kv copy`, `backup`, `changes` and `info`.

use std::iter::successors;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files;
use crate::harness::process::PATIENCE;
use crate::kv::faults::{count_entries, feed};
use crate::kv::local::{entries, without_nodes};
use crate::kv::log::on;

#[test]
fn a_bad_delete_is_found_and_undone_beside_the_primary() {
    let cluster = Cluster::in_memory(Setup::AUTO.secure());
    cluster.run("key issue --secret secret --prefix shop --rights read --out reader").quiet();
    on(&cluster, "a", "put stock/apples 7 --retain 7d").ok();
    for command in ["put other 1", "delete stock/apples", "snapshot"] {
        on(&cluster, "a", command).quiet();
    }
    let mut primary = cluster.spawn("kv --db a --log shop import --acks");
    let info = cluster.json("kv info --log shop --key reader");
    assert!(info["retain_seconds"] == 604_800.0 && info["earliest_position"] == 0, "{info}");
    assert!(cluster.run("kv info --log shop").quiet().contains("7d"));

    let feed = cluster.spawn("kv changes --log shop --prefix stock/ --follow --json --key reader");
    let (put, delete) = (feed.json_line(), feed.json_line());
    assert_eq!(delete["changes"], json!([{ "key": "c3RvY2svYXBwbGVz", "value": Value::Null }]));
    assert_eq!(primary.commit("stock/\"pears\"\t\u{1b}8"), 1);
    assert_eq!(feed.json_line()["position"], cluster.json("info shop")["committed_lsn"]);
    let text = cluster.run(&format!("kv changes --log shop --after {}", delete["position"])).quiet();
    assert!(text.ends_with("Z put \"stock/\\\"pears\\\"\" \"\\u{1b}8\"\n") && text.lines().count() == 1, "{text}");

    let at = delete["position"].as_u64().unwrap() - 1;
    assert_eq!(on(&cluster, "b", &format!("copy --position {at} --key reader --json")).json()["position"], at);
    assert_eq!(cluster.run("kv --db b scan").quiet(), "other\t1\nstock/apples\t7\n");
    on(&cluster, "c", &format!("copy --at {}", put["time"].as_str().unwrap())).quiet();
    assert_eq!(cluster.run("kv --db c scan").quiet(), "stock/apples\t7\n");
    assert_eq!(primary.commit("stock/apples\t7"), 2);
    primary.finish("").quiet();

    on(&cluster, "a", "snapshot --retain none").quiet();
    on(&cluster, "d", &format!("copy --position {at}")).exits(7, "give the primary --retain");
    cluster.run("kv changes --log shop --after 0").exits(7, "--retain");
    assert_eq!(cluster.run("kv changes --log shop").quiet(), "");
}

#[test]
fn mistakes_with_copies_change_nothing() {
    let cluster = without_nodes();
    on(&cluster, "a", "put k v").ok();
    cluster.run("kv --db local put k local").quiet();
    cluster.run("create plain").ok();
    cluster.pipe("append plain", "record\n").ok();
    let before = files::fingerprint(cluster.directory.path());
    for (arguments, code, words) in [
        ("--db a --log shop copy", 4, "choose an empty one"),
        ("--db local --log shop copy", 4, "choose an empty one"),
        ("--db store --log shop copy", 2, "choose an empty directory"),
        ("--db new copy", 2, "add --log"),
        ("--db new --log shpo copy", 3, "not found in this store"),
        ("--db new --log plain copy", 3, "no database"),
        ("--db new --log shop copy --position 2", 3, "has not reached position 2"),
        ("--db new --log shop copy --at 1d", 3, "no commit by that time"),
        ("--db new --log shop copy --at 2999-01-01T00:00:00Z", 2, "future"),
        ("--db new --log shop copy --at 2026-01-01T00:00:00", 2, "zone"),
        ("--db new --log shop copy --position 1 --at 1s", 2, "cannot be used with"),
        ("--db new --log shop copy --take-over", 2, "no use for --take-over"),
        ("--db local backup a", 4, "choose an empty one"),
        ("--db local backup local", 4, "choose an empty one"),
        ("--db local backup store", 2, "choose an empty directory"),
        ("--db new backup local", 3, "no database"),
        ("--db a backup new", 2, "commits to log"),
        ("--db local changes", 2, "add --log"),
        ("--log plain changes", 3, "no database"),
        ("--log shop changes --after 2 --follow", 3, "has not reached position 2"),
        ("--log shop --store absent changes", 3, "check --store"),
        ("--log plain info", 3, "no database"),
    ] {
        cluster.run(&format!("kv {arguments}")).exits(code, words);
    }
    assert_eq!(files::fingerprint(cluster.directory.path()), before);
    assert!(!cluster.directory.path().join("new").exists());
}

#[test]
fn a_local_database_is_backed_up_while_another_process_writes() {
    let cluster = without_nodes();
    let mut importer = cluster.spawn("kv --db live import --acks --checkpoint-size 16K");
    let feeder = feed(&mut importer);
    (1..=100).for_each(|line| assert_eq!(importer.line(), line.to_string()));
    let backups = ["one", "two", "two"].map(|target| cluster.spawn(&format!("kv --db live backup {target}")));
    let mut codes = backups.map(|backup| backup.wait().code);
    codes.sort();
    assert_eq!(codes, [0, 0, 4].map(Some));
    importer.stop(Signal::TERM).ends_by(Signal::TERM);
    feeder.join().unwrap();
    let last = count_entries(&cluster, "--db live");
    for name in ["one", "two"] {
        assert!((100..=last).contains(&count_entries(&cluster, &format!("--db {name}"))));
        cluster.run(&format!("kv --db {name} put k v")).quiet();
    }
}

#[test]
fn an_interrupted_copy_or_backup_is_never_served_and_can_be_repeated() {
    let cluster = without_nodes();
    cluster.pipe("kv --db a --log shop import", entries(1..=3000)).ok();
    for (name, command) in [("b", "--db b --log shop copy"), ("c", "--db b backup c")] {
        // Each attempt gets a little further before it is killed.
        let is_done = |delay: Duration| {
            let attempt = cluster.spawn(&format!("kv {command}"));
            std::thread::sleep(delay);
            assert!(matches!(attempt.stop(Signal::KILL).code, None | Some(0)));
            let scan = cluster.run(&format!("kv --db {name} scan"));
            assert!(
                scan.code == Some(0) || matches!(scan.code, Some(3 | 4)) && scan.stdout.is_empty(),
                "{}",
                scan.stderr
            );
            scan.code == Some(0)
        };
        let mut delays =
            successors(Some(Duration::from_millis(4)), |delay| Some(*delay * 3 / 2).filter(|it| *it < PATIENCE));
        assert!(delays.any(is_done));
        assert_eq!(count_entries(&cluster, &format!("--db {name}")), 3000);
    }
}
