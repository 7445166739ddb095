//! Bad arguments, bad settings and bad directories: each gets a clear error, and nothing is lost.

use std::fs;
use std::path::Path;
use std::time::Duration;

use btrlog_kv::ErrorKind::{Corrupt, InUse, Invalid};
use btrlog_kv::{Db, Durability, KEY_SIZE_MAX, Layout, Options, Policy, TRANSACTION_SIZE_MAX, VALUE_SIZE_MAX};
use tempfile::TempDir;

use crate::dice::Dice;
use crate::model::{self, Map, refusal};
use crate::workload::{LAYOUTS, file_of_pages, files};
use crate::workload::{fill, new_db, new_disk, plain_options};

/// A closed database in a real directory.
fn stored() -> (TempDir, Map) {
    let (directory, mut map) = (tempfile::tempdir().unwrap(), Map::new());
    let db = plain_options().open(&directory).unwrap();
    fill(&db, &mut map, 0..300, 200, &mut Dice::new(0));
    db.close().unwrap();
    (directory, map)
}

fn count_files(directory: &Path) -> usize {
    fs::read_dir(directory).unwrap().count()
}

#[test]
fn an_oversized_key_or_value_is_refused_and_changes_nothing() {
    let (db, key, value) = (new_db(), vec![b'k'; KEY_SIZE_MAX + 1], vec![0; VALUE_SIZE_MAX + 1]);
    let mut transaction = db.begin_write().unwrap();
    transaction.put(&key[1..], "kept").unwrap();
    for result in [db.put(&key, ""), db.delete(&key), transaction.put(&key, ""), transaction.delete(&key)] {
        assert!(!refusal(result, Invalid, "1025").needs_reopen());
    }
    for result in [db.put(&key[1..], &value), transaction.put(&key[1..], &value)] {
        assert!(!refusal(result, Invalid, "67108865").needs_reopen());
    }
    transaction.commit().unwrap();
    model::assert_holds(&db, &Map::from([(key[1..].to_vec(), "kept".into())]));
}

#[test]
fn a_transaction_is_refused_more_than_its_limit_and_can_go_on() {
    let (db, value) = (new_db(), vec![0; TRANSACTION_SIZE_MAX / 4]);
    let mut transaction = db.begin_write().unwrap();
    ["a", "b", "c"].into_iter().for_each(|key| transaction.put(key, &value).unwrap());
    refusal(transaction.put("d", &value), Invalid, "256 MiB");
    // A value that is replaced no longer counts.
    transaction.put("a", "small").unwrap();
    transaction.put("e", &value).unwrap();
    ["b", "c", "e"].into_iter().for_each(|key| transaction.delete(key).unwrap());
    transaction.commit().unwrap();
    model::assert_holds(&db, &Map::from([("a".into(), "small".into())]));
}

#[test]
fn bad_settings_are_refused_before_anything_is_created() {
    let (directory, options) = (tempfile::tempdir().unwrap(), Options::default);
    let path = directory.path().join("db");
    let paper = |threshold, segment_size| options().policy(Policy::Paper { threshold, segment_size });
    for (options, words) in [
        (options().cache_size((1 << 20) - 1), "cache"),
        (options().cache_size(usize::MAX), "cache"),
        (options().page_size(0), "page size"),
        (options().page_size(4096), "page size"),
        (paper(4097, 128), "threshold"),
        (paper(2048, 0), "segment size"),
        (paper(2048, 100), "segment size"),
        (paper(2048, 2048), "segment size"),
        (options().checkpoint_size(0), "checkpoint size"),
        (options().checkpoint_interval(Duration::ZERO), "checkpoint interval"),
        (options().durability(Durability::Interval(Duration::ZERO)), "sync interval"),
    ] {
        refusal(options.open(&path), Invalid, words);
    }
    refusal(options().restore(&path), Invalid, "log");
    refusal(options().take_over(&path), Invalid, "log");
    assert_eq!(count_files(directory.path()), 0);
    refusal(new_db().upload_snapshot(), Invalid, "log");
}

#[test]
fn the_extremes_of_each_setting_work() {
    let smallest = Options::default().cache_size(1 << 20).page_size(16384).history_size(0).checkpoint_size(16 << 10);
    let largest = Options::default().history_size(usize::MAX).checkpoint_size(u64::MAX);
    for (options, time) in [(smallest, Duration::from_nanos(1)), (largest, Duration::MAX)] {
        let (disk, mut map) = (new_disk(), Map::new());
        let options = options.checkpoint_interval(time).durability(Durability::Interval(time));
        let db = disk.open(&options).unwrap();
        fill(&db, &mut map, 0..1000, 200, &mut Dice::new(0));
        db.close().unwrap();
        model::assert_holds(&disk.open(&options).unwrap(), &map);
    }
}

#[test]
fn the_page_size_is_remembered_and_cannot_change() {
    let disk = new_disk();
    disk.open(&plain_options().page_size(16384)).unwrap().put("key", "value").unwrap();
    refusal(disk.open(&plain_options().page_size(8192)), Invalid, "16");
    let db = disk.open(&plain_options()).unwrap();
    assert_eq!((db.stats().page_size, db.get("key").unwrap()), (16384, Some("value".into())));
}

#[test]
fn a_second_handle_is_refused_until_the_first_is_closed() {
    let (directory, map) = stored();
    let first = Db::open(&directory).unwrap();
    refusal(Db::open(&directory), InUse, "another process");
    refusal(Db::open(directory.path().join(".")), InUse, "another process");
    model::assert_holds(&first, &map);
    drop(first);
    model::assert_holds(&Db::open(&directory).unwrap(), &map);
}

#[test]
fn a_directory_of_other_files_is_left_alone() {
    for name in ["notes.txt", "packed", "pages", "super"] {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join(name);
        fs::write(&file, "precious").unwrap();
        refusal(Db::open(&directory), Invalid, name);
        assert_eq!(fs::read(&file).unwrap(), b"precious");
        assert_eq!(count_files(directory.path()), 1);
        refusal(Db::open(&file), Invalid, "not a directory");
    }
    refusal(Db::open(""), Invalid, "not a directory");
}

#[test]
fn a_missing_or_truncated_file_is_reported_and_can_be_put_back() {
    LAYOUTS.into_iter().for_each(cut_files_short);
}

fn cut_files_short(layout: Layout) {
    let (directory, map) = stored();
    Options::default().convert(&directory, layout).unwrap();
    let read = |name| fs::read(directory.path().join(name)).unwrap();
    let files = files(layout).iter().map(|&name| (name, read(name))).collect::<Vec<_>>();
    let mut refused = Vec::new();
    for (name, bytes) in &files {
        for length in [None, Some(0), Some(100), Some(4096)].into_iter().filter(|&length| length < Some(bytes.len())) {
            let path = directory.path().join(name);
            length.map_or_else(|| fs::remove_file(&path), |length| fs::write(&path, &bytes[..length])).unwrap();
            let opened = plain_options().open(&directory);
            match opened.and_then(|db| Ok((model::collect(db.range(..))?, db.check()?))) {
                // The spare map and the second superblock are not needed.
                Ok((found, _)) => model::assert_same(&found, &map),
                error => {
                    refusal(error, Corrupt, "restore");
                    refused.push((*name, length));
                    fs::write(&path, bytes).unwrap();
                    model::assert_holds(&plain_options().open(&directory).unwrap(), &map);
                }
            }
            files.iter().for_each(|(name, bytes)| fs::write(directory.path().join(name), bytes).unwrap());
        }
    }
    // Without its log, nobody can tell that the database has lost no commit.
    for name in ["super", file_of_pages(layout), "redo"] {
        assert!([None, Some(0), Some(100)].iter().all(|&length| refused.contains(&(name, length))), "{refused:?}");
    }
    assert!(layout == Layout::Packed || refused.iter().any(|(name, _)| name.starts_with("map")), "{refused:?}");
}
