//! `kv snapshot`, and what `kv restore` makes of snapshots.

use std::fs;
use std::iter::successors;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use btrlog::blocking::Client;
use btrlog_kv::internal::{OptionsExt, Tuning};
use btrlog_kv::{Db, Options};
use rustix::process::Signal;

use crate::harness::cluster::Cluster;
use crate::harness::files;
use crate::harness::process::{PATIENCE, eventually};
use crate::kv::faults::count_entries;
use crate::kv::local::{entries, without_nodes};
use crate::kv::log::{in_both_modes, on};

in_both_modes!(
    the_log_is_trimmed_behind_the_snapshot_and_no_further,
    a_snapshot_among_transfers_keeps_their_sum,
    a_growing_log_leads_to_snapshots,
);

fn snapshot_objects(cluster: &Cluster) -> Vec<PathBuf> {
    files::find(&cluster.store, "/kv/snapshot/")
}

/// How far the log grew while the newest snapshot was taken.
fn records_during_snapshot(cluster: &Cluster) -> u64 {
    let catalog = fs::read_to_string(&files::find(&cluster.store, "/.catalog.doc/body-")[0]).unwrap();
    let catalog: serde_json::Value = serde_json::from_str(catalog.lines().nth(1).unwrap()).unwrap();
    catalog["snapshot"]["until"].as_u64().unwrap() - catalog["snapshot"]["lsn"].as_u64().unwrap()
}

/// Opens the directory `a` in this process, with snapshots of many objects.
fn open(cluster: &Cluster, tuning: Tuning) -> Db {
    cluster.run("create shop").ok();
    let log = Client::connect(&cluster.store).unwrap().log("shop").unwrap();
    let options = Options::default().log(log).lease(Duration::from_millis(300));
    let options = options.tuning(Tuning { snapshot_object_size: 16 << 10, ..tuning });
    options.open(cluster.directory.path().join("a")).unwrap()
}

fn put_entries(db: &Db, lines: &str) {
    let pairs = || lines.lines().map(|line| line.split_once('\t').unwrap());
    db.transact(|transaction| pairs().try_for_each(|(key, value)| transaction.put(key, value))).unwrap();
}

fn the_log_is_trimmed_behind_the_snapshot_and_no_further(cluster: Cluster) {
    let first_lsn = || cluster.json("info shop")["first_lsn"].as_u64().unwrap();
    let trim_all = || {
        let end = cluster.json("info shop")["committed_lsn"].as_u64().unwrap();
        cluster.run(&format!("trim shop --before {}", end + 1)).quiet()
    };
    cluster.pipe("kv --db a --log shop import", entries(1..=100)).ok();
    assert!(trim_all().contains("stopped the trim"));
    assert_eq!(first_lsn(), 1);

    let made = on(&cluster, "a", "snapshot --json").json();
    assert!(made["entries"] == 100 && made["lsn"] == first_lsn() - 1 && first_lsn() > 1, "{made}");
    let older = snapshot_objects(&cluster);
    assert_eq!(made["objects"], older.len());
    cluster.pipe("kv --db a --log shop import", entries(101..=200)).quiet();
    assert!(trim_all().contains("stopped the trim"));
    on(&cluster, "b", "restore").quiet();
    assert_eq!(count_entries(&cluster, "--db b --log shop"), 200);

    let made = on(&cluster, "b", "snapshot --json").json();
    assert!(made["entries"] == 200 && made["lsn"] == first_lsn() - 1, "{made}");
    let newer = snapshot_objects(&cluster);
    assert!(made["objects"] == newer.len() && !newer.contains(&older[0]), "{newer:?}");
    assert_ne!(on(&cluster, "b", "snapshot --json").json()["lsn"], made["lsn"]);
    cluster.run("tidy shop").quiet();
    cluster.run("verify shop").quiet();
    assert_eq!(count_entries(&cluster, "--db c --log shop --take-over"), 200);

    cluster.run("delete shop --yes").quiet();
    assert_eq!(snapshot_objects(&cluster), Vec::<PathBuf>::new());
}

fn a_snapshot_among_transfers_keeps_their_sum(cluster: Cluster) {
    const ACCOUNTS: u64 = 2000;
    let db = open(&cluster, Tuning::default());
    put_entries(&db, &(0..ACCOUNTS).map(|account| format!("{account:04}\t{:0100}\n", 1000)).collect::<String>());
    // It empties one account into another, so that keys also come and go.
    let transfer = |from: u64, to: u64| {
        db.transact(|transaction| {
            let (from, to) = (format!("{:04}", from % ACCOUNTS), format!("{:04}", to % ACCOUNTS));
            let parse = |value: Option<Vec<u8>>| value.map_or(0, |it| str::from_utf8(&it).unwrap().parse().unwrap());
            let amount: u64 = parse(transaction.get(&from)?);
            transaction.delete(&from)?;
            let balance = parse(transaction.get(&to)?) + amount;
            transaction.put(&to, format!("{balance:0100}"))
        })
    };
    let (is_done, transfers) = (AtomicBool::new(false), AtomicU64::new(0));
    let uploaded = std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    let number = transfers.fetch_add(1, Ordering::Relaxed);
                    transfer(number * 617, number * 389 + 1000).unwrap();
                }
            });
        }
        let overlapping =
            (0..1000).map(|_| db.upload_snapshot()).find(|it| it.is_err() || records_during_snapshot(&cluster) > 2);
        is_done.store(true, Ordering::Relaxed);
        overlapping.unwrap().unwrap()
    });
    assert!(uploaded.objects > 4, "{uploaded:?}");
    let lines = db.range(..).map(Result::unwrap).flat_map(|it| [it.key(), b"\t", it.value(), b"\n"].concat());
    let expected = String::from_utf8(lines.collect()).unwrap();

    let restored = on(&cluster, "b", "scan --take-over").quiet();
    assert_eq!(restored.lines().map(|line| line[5..].parse::<u64>().unwrap()).sum::<u64>(), ACCOUNTS * 1000);
    assert!(restored == expected);
    // The old primary can neither replace the snapshot nor commit.
    let objects = snapshot_objects(&cluster);
    assert_eq!(db.upload_snapshot().unwrap_err().kind(), btrlog_kv::ErrorKind::Fenced);
    assert_eq!(db.put("too", "late").unwrap_err().kind(), btrlog_kv::ErrorKind::Fenced);
    assert!(objects.iter().all(|path| path.exists()));
}

fn a_growing_log_leads_to_snapshots(cluster: Cluster) {
    let db = open(&cluster, Tuning { snapshot_after: 32 << 10, ..Tuning::default() });
    let mut first_lsn = 1;
    for _ in 0..2 {
        eventually("a snapshot trims the log", || {
            (0..5).for_each(|_| put_entries(&db, &entries(1..=300)));
            let now = cluster.json("info shop")["first_lsn"].as_u64().unwrap();
            std::mem::replace(&mut first_lsn, now) < now
        });
    }
    put_entries(&db, &entries(301..=310));
    db.close().unwrap();
    assert_eq!(count_entries(&cluster, "--db b --log shop --take-over"), 310);
}

/// The open primary of 1,000 entries in a snapshot, and 100 after it.
fn with_snapshot(cluster: &Cluster) -> Db {
    let db = open(cluster, Tuning::default());
    put_entries(&db, &entries(1..=1000));
    db.upload_snapshot().unwrap();
    put_entries(&db, &entries(1001..=1100));
    db
}

#[test]
fn a_damaged_snapshot_exits_8_and_fences_nobody() {
    let cluster = without_nodes();
    let db = with_snapshot(&cluster);
    let objects = snapshot_objects(&cluster);
    let (victim, intact) = (&objects[3], fs::read(&objects[3]).unwrap());
    let harms: [&dyn Fn(); 4] = [
        &|| files::flip(victim, intact.len() as u64 / 2, 4),
        &|| files::truncate(victim, intact.len() as u64 - 1),
        &|| _ = fs::copy(&objects[2], victim).unwrap(),
        &|| fs::remove_file(victim).unwrap(),
    ];
    for harm in harms {
        harm();
        on(&cluster, "b", "restore").exits(8, "snapshot");
        cluster.run("verify shop").exits(8, "the snapshot's object");
        fs::write(victim, &intact).unwrap();
    }
    // Half a database must never be served.
    assert_eq!(on(&cluster, "b", "scan").exits(4, "restore"), "");
    assert_eq!(cluster.run("kv --db b scan").exits(2, "log"), "");

    fs::remove_file(victim).unwrap();
    put_entries(&db, &entries(1101..=1200));
    db.upload_snapshot().unwrap();
    on(&cluster, "b", "restore").quiet();
    assert_eq!(count_entries(&cluster, "--db b --log shop"), 1200);
}

#[test]
fn verify_reads_all_that_a_restore_needs() {
    let cluster = without_nodes();
    with_snapshot(&cluster).close().unwrap();
    let (objects, found) = (snapshot_objects(&cluster), cluster.json("verify shop"));
    assert!(found["ok"] == true && found["kv"]["snapshot"]["objects"] == objects.len(), "{found}");
    let problems = |words: &str| {
        let found: serde_json::Value =
            serde_json::from_str(&cluster.run("verify shop --json").exits(8, words)).unwrap();
        assert!(found["ok"] == false && found["problem_count"] == found["kv"]["problems"].as_array().unwrap().len());
        found["problem_count"].as_u64().unwrap()
    };
    files::flip(&objects[0], 100, 1);
    fs::remove_file(objects.last().unwrap()).unwrap();
    assert_eq!(problems("is missing"), 2);

    on(&cluster, "a", "snapshot").quiet();
    on(&cluster, "a", "put k v").quiet();
    cluster.run("verify shop").quiet();
    let end = cluster.json("info shop")["committed_lsn"].as_u64().unwrap();
    cluster.run("hold release shop kv").ok();
    cluster.run(&format!("trim shop --before {}", end + 1)).ok();
    assert_eq!(problems("a restore needs every record after"), 1);

    let catalog = files::find(&cluster.store, "/.catalog.doc/body-").remove(0);
    files::flip(&catalog, 60, 1);
    assert_eq!(problems("catalog is damaged"), 1);
    fs::remove_dir_all(catalog.parent().unwrap()).unwrap();
    assert_eq!(problems("has lost"), 1);
}

#[test]
fn verify_misses_a_catalog_only_where_there_was_a_database() {
    let cluster = without_nodes();
    cluster.run("create plain").ok();
    cluster.pipe("append plain", "record\n").ok();
    cluster.run("hold set plain kv --at 1").ok();
    assert!(cluster.json("verify plain").get("kv").is_none());

    on(&cluster, "a", "put k v").ok();
    assert!(cluster.json("verify shop")["kv"]["snapshot"].is_null());
    fs::remove_dir_all(files::find(&cluster.store, "/.catalog.doc/body-")[0].parent().unwrap()).unwrap();
    cluster.run("verify shop").exits(8, "has lost");
}

#[test]
fn an_interrupted_restore_can_be_repeated() {
    let cluster = without_nodes();
    with_snapshot(&cluster).close().unwrap();
    // Each attempt gets a little further before it is killed, until one ends by itself.
    let attempt = |delay: Duration| {
        let restore = cluster.spawn("kv --db b --log shop restore --lease 100ms");
        std::thread::sleep(delay);
        restore.stop(Signal::KILL)
    };
    let delays = successors(Some(Duration::from_millis(1)), |delay| Some(*delay * 5 / 4).filter(|it| *it < PATIENCE));
    let last = delays.map(attempt).find(|outcome| outcome.code.is_some()).unwrap();
    // The one before may have been killed only after its work was done.
    last.exits(if last.stderr.contains("already holds a database: restore") { 4 } else { 0 }, "");
    assert_eq!(count_entries(&cluster, "--db b --log shop"), 1100);
    on(&cluster, "b", "check").quiet();
}
