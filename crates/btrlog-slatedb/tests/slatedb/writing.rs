use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use btrlog::{ClientOptions, RECORD_SIZE_MAX};
use btrlog_slatedb::Wal;
use slatedb::wal::{WalError, WalFileRange, WalReader, WriterInit, WriterInitResult, WriterManifest};
use slatedb::{Settings, WriteBatch};
use tokio::sync::Barrier;

use crate::rig::*;

#[tokio::test]
async fn a_deposed_writer_gets_no_more_acknowledgements() {
    for rig in [Rig::start(), Rig::without_nodes()] {
        let old = rig.open().await;
        put(&old, 0..10).await;
        let new = rig.open().await;
        assert_fenced(try_put(&old, 99).await);
        assert_fenced(old.flush().await);
        put(&new, 10..20).await;
        stop(new).await;
        expect(&rig.open().await, 0..20).await;
    }
}

/// Stops after it has won its epoch, and before it comes to the log.
struct Late(Wal, Arc<Barrier>);

#[async_trait]
impl WriterInit for Late {
    async fn fence_and_init(&self, manifest: &mut WriterManifest) -> Result<WriterInitResult, WalError> {
        self.1.wait().await;
        self.1.wait().await;
        self.0.fence_and_init(manifest).await
    }
}

#[tokio::test]
async fn a_late_opener_does_not_evict_its_successor() {
    let (rig, barrier) = (Rig::start(), Arc::new(Barrier::new(2)));
    let wal = rig.wal().await;
    let late = wal.db_builder(settings()).with_wal_writer(Box::new(Late(wal.clone(), barrier.clone())));
    let (late, rightful) = tokio::join!(late.build(), async {
        barrier.wait().await;
        let rightful = rig.open().await;
        put(&rightful, 0..5).await;
        barrier.wait().await;
        rightful
    });
    assert_fenced(late);
    put(&rightful, 5..10).await;
    expect(&rig.open().await, 0..10).await;
}

#[tokio::test]
async fn an_outage_delays_a_write_and_does_not_repeat_it() {
    let mut rig = Rig::start();
    let db = {
        let client = rig.client_with(ClientOptions::default().timeout(Duration::from_secs(2))).await;
        Wal::new(client, "db", rig.store()).db_builder(settings()).build().await.unwrap()
    };
    put(&db, 0..1).await;
    (0..2).for_each(|index| rig.cluster.stop_node(index));
    let write = db.put(1_u32.to_be_bytes(), "1").await.unwrap();
    // Long enough for a `sync` to fail as unavailable.
    let either = async { tokio::select!(it = write.await_durable() => it, it = db.flush() => it) };
    assert!(tokio::time::timeout(Duration::from_secs(3), either).await.is_err(), "it ended without a quorum");
    assert!(db.status().durable_seq < write.seqnum());

    (0..2).for_each(|index| rig.cluster.start_node(index).unwrap());
    write.await_durable().await.unwrap();
    assert_eq!(rig.log().await.fence().await.unwrap(), 2);
    expect(&rig.open().await, 0..2).await;
}

#[tokio::test]
async fn writes_wait_once_too_much_is_not_durable() {
    let mut rig = Rig::start();
    let db = rig.open().await;
    (0..2).for_each(|index| rig.cluster.stop_node(index));
    db.put("large", vec![7; 16 << 20]).await.unwrap();
    let mut next = std::pin::pin!(db.put("small", "1"));
    assert!(tokio::time::timeout(Duration::from_millis(300), &mut next).await.is_err(), "it did not wait");
    (0..2).for_each(|index| rig.cluster.start_node(index).unwrap());
    next.await.unwrap().await_durable().await.unwrap();
    assert_eq!(rig.open().await.get("large").await.unwrap().unwrap().len(), 16 << 20);
}

#[tokio::test]
async fn a_batch_larger_than_a_record_is_all_or_nothing() {
    let rig = Rig::start();
    let (db, large) = (rig.open().await, Vec::from_iter((0..RECORD_SIZE_MAX + 1).map(|at| (at % 251) as u8)));
    let mut batch = WriteBatch::new();
    [("a", &b"first"[..]), ("b", &large), ("c", b"last")].into_iter().for_each(|(key, value)| batch.put(key, value));
    db.write(batch).await.unwrap().await_durable().await.unwrap();
    stop(db).await;
    let db = rig.open().await;
    assert!(db.get("b").await.unwrap().unwrap() == large);

    // The batch has the ID of its last record, so a range that begins there has all of it.
    let wal = rig.wal().await;
    let id = wal.last_wal_file_id(0).await.unwrap();
    let mut batches = wal.iterator(WalFileRange::from(id..id + 1)).await.unwrap();
    assert_eq!(batches.next().await.unwrap().unwrap().rows.len(), 3);
    db.delete("a").await.unwrap().await_durable().await.unwrap();
    stop(db).await;

    // What a crash leaves of such a batch: its first records. This one would bring "a" back.
    let log = rig.log().await;
    let (writer, mut records) = (log.take_over_in_term(2).await.unwrap(), log.scan(1..4));
    while let Some(record) = records.next().await.unwrap() {
        let mut data = record.data().to_vec();
        if record.lsn() == 1 {
            data[15] = 3; // the first row's sequence number
        }
        writer.append(&data).await.unwrap();
    }
    writer.close().await.unwrap();
    for round in ["1", "2"] {
        let db = rig.open().await;
        assert_eq!(db.get("a").await.unwrap(), None);
        assert_eq!(db.get("c").await.unwrap().unwrap(), if round == "1" { "last" } else { "1" });
        db.put("c", round).await.unwrap().await_durable().await.unwrap();
        stop(db).await;
    }
}

#[tokio::test]
async fn a_replay_may_fill_many_memtables() {
    let rig = Rig::start();
    let db = rig.open().await;
    put(&db, 0..100).await;
    stop(db).await;
    let small = Settings { l0_sst_size_bytes: 512, ..settings() };
    let db = rig.wal().await.db_builder(small).build().await.unwrap();
    eventually("the replay is flushed", async || db.manifest().last_l0_seq() > 50).await;
    stop(db).await;
    assert!(rig.open_native().await.is_err());
    expect(&rig.open().await, 0..100).await;
}
