//! What the log's retention, a trim by hand and a deposed writer's collector can take.

use std::time::Duration;

use btrlog::LogOptions;
use slatedb::wal::{WalAdmin, WalError};

use crate::rig::*;

/// The first LSN, and that of the database's hold.
async fn kept(rig: &Rig) -> (u64, u64) {
    let info = rig.log().await.info().await.unwrap();
    (info.first_lsn, info.holds[HOLD])
}

#[tokio::test]
async fn retention_and_a_trim_by_hand_stop_where_the_collector_has() {
    let rig = Rig::without_nodes();
    let db = rig.open().await;
    assert_eq!(kept(&rig).await, (1, 1));
    put(&db, 0..5).await;
    flush_memtable(&db).await;
    put(&db, 5..10).await;
    stop(db).await;
    let log = rig.log().await;
    log.configure(LogOptions::default().retain_age(Some(Duration::from_secs(1)))).await.unwrap();
    eventually("the records have expired", async || log.info().await.unwrap().blocking_hold.is_some()).await;
    log.tidy().await.unwrap();
    assert_eq!(log.trim(11).await.unwrap(), 1);

    // A user's hold stops the collector's trim, and what it has kept can then be trimmed by hand.
    log.hold("slatedb", 3).await.unwrap();
    rig.collect(Duration::ZERO, false).await;
    assert_eq!(kept(&rig).await, (3, 5));
    expect(&rig.open().await, 0..10).await;
    log.release("slatedb").await.unwrap();
    assert_eq!(log.trim(11).await.unwrap(), 5);

    // A collector with an older view neither fails nor loses the hold.
    let collector = rig.wal().await.garbage_collector(&"db".into());
    collector.collect(vec![(4..).into()], Duration::ZERO, false).await.unwrap();
    log.tidy().await.unwrap();
    assert_eq!(kept(&rig).await, (5, 5));
    expect(&rig.open().await, 0..10).await;
}

#[tokio::test]
async fn a_log_without_the_hold_gets_it_when_it_is_opened() {
    let rig = Rig::without_nodes();
    let db = rig.open().await;
    put(&db, 0..5).await;
    flush_memtable(&db).await;
    put(&db, 5..10).await;
    stop(db).await;
    let log = rig.log().await;
    log.release(HOLD).await.unwrap();
    assert_eq!(log.trim(3).await.unwrap(), 3);
    expect(&rig.open().await, 0..10).await;
    assert_eq!(log.trim(11).await.unwrap(), 3);
}

#[tokio::test]
async fn a_writers_client_trims_until_it_is_deposed_and_after_it_has_closed() {
    let rig = Rig::without_nodes();
    let collect = async |wal: &btrlog_slatedb::Wal| {
        let manifest = wal.admin_builder().await.unwrap().build().read_manifest(None).await.unwrap().unwrap();
        let referenced = vec![(manifest.replay_after_wal_id()..).into()];
        wal.garbage_collector(&"db".into()).collect(referenced, Duration::ZERO, false).await
    };
    let (old_wal, new_wal) = (rig.wal().await, rig.wal().await);
    let old = old_wal.db_builder(settings()).build().await.unwrap();
    put(&old, 0..3).await;
    flush_memtable(&old).await;
    collect(&old_wal).await.unwrap();
    assert_eq!(kept(&rig).await, (3, 3));
    put(&old, 3..6).await;
    flush_memtable(&old).await;
    put(&old, 6..9).await;

    let new = new_wal.db_builder(settings()).build().await.unwrap();
    assert!(matches!(collect(&old_wal).await, Err(WalError::Fenced)));
    assert_eq!(kept(&rig).await, (3, 6));

    put(&new, 9..12).await;
    let (closed, collected) = tokio::join!(new.close(), collect(&new_wal));
    closed.unwrap();
    collected.unwrap();
    collect(&new_wal).await.unwrap();
    assert_eq!(kept(&rig).await, (12, 12));
    expect(&rig.open().await, 0..12).await;
}
