//! With a btrlog log, in mode `bucket` on a directory. The `btrlog` command's tests cover nodes and takeovers.

use std::time::Duration;

use btrlog::LogOptions;
use btrlog::blocking::{Client, Log};
use btrlog_kv::internal::{OptionsExt, Tuning};
use btrlog_kv::{Durability, ErrorKind, Options};
use tempfile::TempDir;

use crate::model::{self, Map};
use crate::shop::LEASE;

fn new_log() -> (TempDir, Log) {
    let directory = tempfile::tempdir().unwrap();
    let client = Client::connect(directory.path().join("store").to_str().unwrap()).unwrap();
    (directory, client.create("shop", Default::default()).unwrap())
}

#[test]
fn a_checkpoint_never_keeps_what_the_log_has_refused() {
    let (directory, log) = new_log();
    // Without threads, nothing learns of the fence before the checkpoint.
    let options =
        Options::default().log(log.clone()).lease(LEASE).tuning(Tuning { threads: false, ..Tuning::default() });
    let options = options.durability(Durability::Interval(Duration::MAX));
    let db = options.open(directory.path().join("db")).unwrap();
    db.put("kept", "1").and_then(|()| db.sync()).unwrap();
    log.fence().unwrap();
    db.put("lost", "2").unwrap();
    let error = db.checkpoint().unwrap_err();
    assert_eq!((error.kind(), error.needs_reopen()), (ErrorKind::Fenced, true));
    assert_eq!(db.get("kept").unwrap_err().kind(), ErrorKind::Fenced);
    drop(db);
    let db = options.open(directory.path().join("db")).unwrap();
    model::assert_holds(&db, &Map::from([("kept".into(), "1".into())]));
}

/// The first LSN, and that of the database's hold.
fn kept(log: &Log) -> (u64, u64) {
    let info = log.info().unwrap();
    (info.first_lsn, info.holds["kv"])
}

#[test]
fn retention_and_a_trim_by_hand_take_nothing_that_a_restore_needs() {
    let (directory, log) = new_log();
    let options = Options::default().log(log.clone());
    let db = options.open(directory.path().join("old")).unwrap();
    assert_eq!(kept(&log), (1, 1));
    log.hold("own", 2).unwrap();
    db.put("a", "1").and_then(|()| db.put("b", "1")).unwrap();
    assert_eq!((db.upload_snapshot().unwrap().lsn, kept(&log)), (2, (2, 3)));
    db.put("c", "1").unwrap();
    db.close().unwrap();

    // Each opening puts back a hold that was released or moved ahead.
    for harm in [|log: &Log| log.release("kv"), |log: &Log| log.hold("kv", 100)] {
        harm(&log).unwrap();
        options.open(directory.path().join("old")).unwrap().close().unwrap();
        assert_eq!(kept(&log), (2, 3));
    }
    log.release("own").unwrap();
    log.configure(LogOptions::default().retain_age(Some(Duration::from_secs(1)))).unwrap();
    let has_expired = (0..6000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        log.info().unwrap().blocking_hold.is_some()
    });
    assert!(has_expired);
    log.tidy().unwrap();
    assert_eq!(log.trim(4).unwrap(), 3);
    let db = options.restore(directory.path().join("new")).unwrap();
    model::assert_holds(&db, &["a", "b", "c"].map(|key| (key.into(), "1".into())).into());
}

#[test]
fn a_fenced_primary_neither_trims_nor_moves_its_hold() {
    let (directory, log) = new_log();
    let db = Options::default().log(log.clone()).lease(LEASE).open(directory.path().join("db")).unwrap();
    db.put("a", "1").unwrap();
    // The database must not trim in the name of this writer, though it has the same client.
    let _successor = log.take_over().unwrap();
    assert_eq!(db.upload_snapshot().unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(kept(&log), (1, 1));
}

#[test]
fn a_restore_needs_room_for_the_data_and_not_for_its_past() {
    let (directory, log) = new_log();
    let options = Options::default().log(log).durability(Durability::Interval(Duration::MAX));
    let db = options.open(directory.path().join("old")).unwrap();
    for round in 0..400u32 {
        db.put("large", round.to_le_bytes().repeat(1200)).unwrap();
        (0..5).for_each(|index| db.put(format!("queue{round:03}{index}"), [1; 2000]).unwrap());
        (0..5).for_each(|index| db.delete(format!("queue{round:03}{index}")).unwrap());
    }
    db.close().unwrap();
    let db = options.restore(directory.path().join("new")).unwrap();
    let stats = db.stats();
    assert!(stats.pages_used + stats.pages_free < 100, "{stats:?}");
    model::assert_holds(&db, &Map::from([("large".into(), 399u32.to_le_bytes().repeat(1200))]));
}
