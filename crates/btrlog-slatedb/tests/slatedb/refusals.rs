//! A database whose log is not as it left it.

use std::process::Command;

use btrlog::{LogOptions, Mode};
use btrlog_slatedb::Wal;
use slatedb::{Db, DbReaderMode};

use crate::rig::*;

/// Keys 0 to 4 are in a table, and 5 to 9 in the log alone.
async fn written() -> Rig {
    let rig = Rig::without_nodes();
    let db = rig.open().await;
    put(&db, 0..5).await;
    flush_memtable(&db).await;
    put(&db, 5..10).await;
    stop(db).await;
    rig
}

async fn assert_all_refuse(wal: Wal, words: &str) {
    assert_refused(wal.db_builder(settings()).build().await, words);
    assert_refused(wal.reader_builder().build().await, words);
}

#[tokio::test]
async fn another_log_is_refused() {
    let (rig, other) = (written().await, written().await);
    assert_all_refuse(rig.wal().await.log_prefix("other/"), "its writes are in log \"slatedb/db\"").await;
    for client in [Rig::without_nodes().client().await, other.client().await] {
        assert_all_refuse(Wal::new(client, "db", rig.store()), "check the store's URL").await;
    }
    let mismatched = Db::builder("db", rig.store()).with_wal_writer(Box::new(other.wal().await));
    assert_refused(mismatched.build().await, "the same path and store");
    expect(&rig.open().await, 0..10).await;
    expect(&other.open().await, 0..10).await;
}

#[tokio::test]
async fn a_deleted_log_is_refused_until_it_is_abandoned() {
    let rig = written().await;
    rig.log().await.delete().await.unwrap();
    assert_all_refuse(rig.wal().await, "Wal::abandon").await;
    rig.client().await.create("slatedb/db", LogOptions::default()).await.unwrap();
    assert_all_refuse(rig.wal().await, "Wal::abandon").await;
    assert_refused(rig.wal().await.detach().await, "Wal::abandon");

    rig.wal().await.abandon().await.unwrap();
    let db = rig.open().await;
    expect(&db, 0..5).await;
    put(&db, 5..7).await;
    expect(&rig.open().await, 0..7).await;
}

#[tokio::test]
async fn a_log_that_was_trimmed_by_hand_is_refused() {
    let rig = written().await;
    let db = rig.open().await;
    let id = checkpoint(&db).await.id;
    stop(db).await;
    rig.log().await.release(HOLD).await.unwrap();
    rig.log().await.trim(7).await.unwrap();
    let wal = rig.wal().await;
    assert_refused(wal.reader_builder().with_reader_mode(DbReaderMode::Checkpoint(id)).build().await, "trimmed");
    assert_all_refuse(wal, "LSN 6 has been trimmed").await;
}

#[tokio::test]
async fn a_log_that_was_rolled_back_is_refused() {
    let rig = written().await;
    let (logs, backup) = (rig.root.path().join("logs"), rig.root.path().join("backup"));
    assert!(Command::new("cp").arg("-a").args([&logs, &backup]).status().unwrap().success());
    let db = rig.open().await;
    put(&db, 10..15).await;
    db.close().await.unwrap();
    std::fs::remove_dir_all(&logs).unwrap();
    std::fs::rename(backup, logs).unwrap();
    assert_refused(rig.try_open().await, "but the log ends at");
}

#[tokio::test]
async fn a_database_that_is_behind_its_log_is_refused() {
    let rig = written().await;
    let writer = rig.log().await.take_over_in_term(5).await.unwrap();
    assert_refused(rig.try_open().await, "an old copy of the database");
    writer.confirm().await.unwrap();
}

#[tokio::test]
async fn a_foreign_record_is_refused() {
    let rig = written().await;
    let writer = rig.log().await.take_over_in_term(1).await.unwrap();
    writer.append(b"a record from some other program").await.unwrap();
    writer.close().await.unwrap();
    assert_all_refuse(rig.wal().await, "LSN 11 was not written by this database").await;
}

#[tokio::test]
async fn a_damaged_or_missing_binding_is_refused() {
    let rig = written().await;
    let path = rig.root.path().join("db/btrlog");
    std::fs::write(&path, "").unwrap();
    assert_all_refuse(rig.wal().await, "db/btrlog is damaged").await;
    std::fs::remove_file(path).unwrap();
    assert_all_refuse(rig.wal().await.log_prefix("new/"), "db/btrlog is missing").await;
}

#[tokio::test]
async fn chains_and_shards_are_refused() {
    for options in [LogOptions::default().mode(Mode::Chain), LogOptions::default().shards(2)] {
        let rig = Rig::without_nodes();
        assert_refused(
            rig.wal().await.log_options(options).db_builder(settings()).build().await,
            "chain or has shards",
        );
    }
}
