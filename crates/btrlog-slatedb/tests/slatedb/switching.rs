//! From SlateDB's own WAL to a log, and back.

use slatedb::{DbReader, DbReaderMode, ErrorKind};

use crate::rig::*;

#[tokio::test]
async fn a_log_takes_over_from_a_live_native_writer() {
    let rig = Rig::without_nodes();
    let native = rig.open_native().await.unwrap();
    put(&native, 0..5).await;
    let id = checkpoint(&native).await.id;
    put(&native, 5..10).await;
    let wal = rig.wal().await;
    expect(&wal.reader_builder().build().await.unwrap(), 0..10).await;

    let db = rig.open().await;
    assert_fenced(try_put(&native, 99).await);
    put(&db, 10..15).await;
    expect(&wal.reader_builder().build().await.unwrap(), 0..15).await;
    expect(&wal.reader_builder().with_reader_mode(DbReaderMode::Checkpoint(id)).build().await.unwrap(), 0..5).await;
    assert!(rig.open_native().await.is_err());
    expect(&rig.open().await, 0..15).await;
}

#[tokio::test]
async fn a_database_does_not_open_without_the_writes_in_its_log() {
    let rig = Rig::without_nodes();
    for key in [0, 2, 4] {
        let db = rig.open().await;
        put(&db, key..key + 1).await;
        flush_memtable(&db).await;
        put(&db, key + 1..key + 2).await;
        stop(db).await;
        let error = rig.open_native().await.err().expect("it opened without its log");
        assert_eq!(error.kind(), ErrorKind::Data, "{error}");
        assert!(
            DbReader::builder("db", rig.store()).with_reader_mode(DbReaderMode::FollowLatest).build().await.is_err()
        );
        assert_refused(rig.wal().await.detach().await, "only in the log");
    }
    expect(&rig.open().await, 0..6).await;
}

#[tokio::test]
async fn a_native_opener_that_misses_nothing_fences_the_writer() {
    let rig = Rig::without_nodes();
    let db = rig.open().await;
    put(&db, 0..5).await;
    flush_memtable(&db).await;
    let native = rig.open_native().await.unwrap();
    assert_fenced(try_put(&db, 99).await);
    put(&native, 5..10).await;
    stop(native).await;

    assert_refused(rig.try_open().await, "Wal::detach");
    rig.wal().await.detach().await.unwrap();
    expect(&rig.open().await, 0..10).await;
}

#[tokio::test]
async fn a_detached_database_goes_back_and_forth() {
    let rig = Rig::without_nodes();
    let wal = rig.wal().await;
    for key in [0, 20] {
        let db = rig.open().await;
        put(&db, key..key + 5).await;
        let id = checkpoint(&db).await.id;
        // Writes that are in flight at the close leave the replay point before the log's end.
        for key in key + 5..key + 10 {
            db.put(key.to_be_bytes(), key.to_string()).await.unwrap();
        }
        db.close().await.unwrap();
        assert_refused(wal.detach().await, "a checkpoint needs");
        wal.admin_builder().await.unwrap().build().delete_checkpoint(id).await.unwrap();
        rig.open().await.close().await.unwrap();
        wal.detach().await.unwrap();
        assert!(rig.client().await.list("").await.unwrap().is_empty());

        let native = rig.open_native().await.unwrap();
        put(&native, key + 10..key + 20).await;
        expect(&native, 0..key + 20).await;
        native.close().await.unwrap();
    }
}
