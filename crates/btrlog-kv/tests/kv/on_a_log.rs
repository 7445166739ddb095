//! With a btrlog log, in mode `bucket` on a directory. The `btrlog` command's tests cover nodes and takeovers.

use std::time::Duration;

use btrlog::blocking::{Client, Log};
use btrlog_kv::{Durability, ErrorKind, Options};
use tempfile::TempDir;

use crate::model::{self, Map};

fn new_log() -> (TempDir, Log) {
    let directory = tempfile::tempdir().unwrap();
    let client = Client::connect(directory.path().join("store").to_str().unwrap()).unwrap();
    (directory, client.create("shop", Default::default()).unwrap())
}

#[test]
fn a_checkpoint_never_keeps_what_the_log_has_refused() {
    let (directory, log) = new_log();
    let options = Options::default().log(log.clone()).durability(Durability::Interval(Duration::MAX));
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
