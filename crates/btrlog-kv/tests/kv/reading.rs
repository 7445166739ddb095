//! Openings that create nothing, and those that change nothing. The crash test reads after each of its crashes too.

use std::fs;

use btrlog_kv::ErrorKind::{InUse, Invalid, NotFound};
use btrlog_kv::internal::{OptionsExt, Tuning};
use btrlog_kv::{Db, Options};

use crate::dice::Dice;
use crate::disk::Fault;
use crate::model::{self, Map, refusal};
use crate::workload::{fill, new_disk, plain_options, tiny};

#[test]
fn a_missing_database_is_not_created() {
    let (directory, options) = (tempfile::tempdir().unwrap(), Options::default());
    for path in [directory.path(), &directory.path().join("typo/db")] {
        for opened in [options.open_existing(path), options.open_read_only(path), options.open_without_log(path)] {
            refusal(opened, NotFound, "no database");
        }
    }
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    Db::open(&directory).unwrap().put("key", "value").unwrap();
    options.open_existing(&directory).unwrap().delete("key").unwrap();
}

#[test]
fn a_reader_refuses_every_change_and_goes_on() {
    let disk = new_disk();
    disk.open(&plain_options()).unwrap().put("key", "value").unwrap();
    let db = disk.read(&plain_options()).unwrap();
    for result in [
        db.put("key", "other"),
        db.delete("key"),
        db.transact(|transaction| transaction.put("key", "other")),
        db.sync(),
        db.checkpoint(),
        db.shrink(),
        db.upload_snapshot().map(drop),
    ] {
        assert!(!refusal(result, Invalid, "read-only").needs_reopen());
    }
    model::assert_holds(&db, &Map::from([("key".into(), "value".into())]));
    db.close().unwrap();
}

#[test]
fn readers_share_a_directory_only_with_each_other_even_without_its_lock_file() {
    let (directory, options) = (tempfile::tempdir().unwrap(), plain_options());
    let writer = options.open(&directory).unwrap();
    refusal(options.open_read_only(&directory), InUse, "another process");
    drop(writer);
    fs::remove_file(directory.path().join("kv.lock")).unwrap();
    let readers = [(); 2].map(|()| options.open_read_only(&directory).unwrap());
    assert!(!directory.path().join("kv.lock").exists());
    refusal(options.open(&directory), InUse, "another process");
    drop(readers);
    options.open(&directory).unwrap();
}

#[test]
fn a_reader_replays_more_than_its_memory_holds() {
    const CACHE_SIZE: usize = 1 << 20;
    let (disk, mut map) = (new_disk(), Map::new());
    let options = Options::default().cache_size(CACHE_SIZE).tuning(Tuning { cache_pages: None, ..tiny() });
    let db = disk.open(&options).unwrap();
    fill(&db, &mut map, 0..10_000, 1500, &mut Dice::new(0));
    assert_eq!(db.stats().checkpoints, 1);
    disk.crash(Fault::PowerCut);
    drop(db);
    let mut db = None;
    let heap = allocation_counter::measure(|| db = Some(disk.read(&options).unwrap()));
    assert!((heap.bytes_max as usize) < 5 * CACHE_SIZE, "{heap:?}");
    model::assert_holds(&db.unwrap(), &map);
}
