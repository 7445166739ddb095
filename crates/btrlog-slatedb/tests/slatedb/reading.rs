use std::time::Duration;

use slatedb::DbReaderMode;
use slatedb::config::DbReaderOptions;
use slatedb::wal::{WalError, WalReader};

use crate::rig::*;

#[tokio::test]
async fn a_reader_follows_across_takeovers_and_trims() {
    let rig = Rig::start();
    let db = rig.open().await;
    let options = DbReaderOptions { manifest_poll_interval: Duration::from_millis(20), ..Default::default() };
    let builder = rig.wal().await.reader_builder().with_reader_mode(DbReaderMode::FollowLatest);
    let reader = builder.with_options(options).build().await.unwrap();
    put(&db, 0..10).await;
    flush_memtable(&db).await;
    rig.collect(Duration::ZERO, false).await;
    put(&rig.open().await, 10..20).await;
    eventually("it has the last key", async || reader.get(19_u32.to_be_bytes()).await.unwrap().is_some()).await;
    expect(&reader, 0..20).await;
}

#[tokio::test]
async fn a_reader_does_not_open_without_the_writes_that_only_the_nodes_have() {
    let mut rig = Rig::start();
    let db = rig.open().await;
    put(&db, 0..10).await;
    (0..3).for_each(|index| rig.cluster.stop_node(index));
    let builder = rig.wal().await.reader_builder();
    let mut opening = std::pin::pin!(builder.build());
    assert!(tokio::time::timeout(Duration::from_secs(3), &mut opening).await.is_err(), "it did not wait");
    (0..3).for_each(|index| rig.cluster.start_node(index).unwrap());
    expect(&opening.await.unwrap(), 0..10).await;
}

#[tokio::test]
async fn an_open_range_waits_for_writes() {
    let rig = Rig::start();
    let (db, wal) = (rig.open().await, rig.wal().await);
    let first = wal.last_wal_file_id(0).await.unwrap() + 1;
    let mut batches = wal.iterator((first..).into()).await.unwrap();
    for key in 0..3_u32 {
        let (batch, ()) = tokio::join!(batches.next(), put(&db, key..key + 1));
        let batch = batch.unwrap().unwrap();
        assert_eq!(batch.rows[0].key[..], key.to_be_bytes());
        assert_eq!(batch.last_consumed_wal_file_id, first + u64::from(key));
    }
    flush_memtable(&db).await;
    rig.collect(Duration::ZERO, false).await;
    let trimmed = wal.iterator((first..).into()).await.unwrap().next().await;
    assert!(matches!(trimmed, Err(WalError::WalTruncated(id)) if id == first));
}

#[tokio::test]
async fn trimming_spares_what_a_checkpoint_needs() {
    let rig = Rig::start();
    let db = rig.open().await;
    put(&db, 0..10).await;
    flush_memtable(&db).await;
    // This one needs no record, and so keeps none.
    checkpoint(&db).await;
    put(&db, 10..20).await;
    let id = checkpoint(&db).await.id;
    put(&db, 20..30).await;
    flush_memtable(&db).await;
    put(&db, 30..40).await;

    let first_lsn = async |min_age, dry_run| {
        rig.collect(min_age, dry_run).await;
        rig.log().await.info().await.unwrap().first_lsn
    };
    assert_eq!(first_lsn(Duration::ZERO, true).await, 1);
    assert_eq!(first_lsn(Duration::from_secs(3600), false).await, 1);
    assert_eq!(first_lsn(Duration::from_nanos(1), false).await, 11);
    let wal = rig.wal().await;
    expect(&wal.reader_builder().with_reader_mode(DbReaderMode::Checkpoint(id)).build().await.unwrap(), 0..20).await;

    wal.admin_builder().await.unwrap().build().delete_checkpoint(id).await.unwrap();
    assert_eq!(first_lsn(Duration::ZERO, false).await, 30);
    assert_eq!(rig.root.path().join("db/wal").read_dir().unwrap().count(), 2, "the first fence and the last guard");
    expect(&rig.open().await, 0..40).await;
}
