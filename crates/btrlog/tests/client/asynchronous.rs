use std::future::Future;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use btrlog::{Client, ClientOptions, LogOptions};

use crate::cluster::{Cluster, OneLog, contents};

#[tokio::test(flavor = "multi_thread")]
async fn many_tasks_commit_through_one_writer() {
    let cluster = Cluster::start().unwrap();
    let log = Client::connect(cluster.store()).await.unwrap().create("log", LogOptions::default()).await.unwrap();
    let writer = Arc::new(log.open().await.unwrap());
    let mut follower = log.follow(..=2000);
    let append = |task| {
        let writer = writer.clone();
        tokio::spawn(async move {
            let mut committed = Vec::new();
            for count in 0..20 {
                let record = format!("{task} {count}").into_bytes();
                let lsn = writer.append(&record).await.unwrap();
                writer.sync(lsn).await.unwrap();
                assert!(writer.committed_lsn() >= lsn);
                committed.push((lsn, record));
            }
            committed
        })
    };
    let mut committed = Vec::new();
    for task in (0..100).map(append).collect::<Vec<_>>() {
        committed.extend(task.await.unwrap());
    }
    committed.sort();
    for (lsn, data) in committed {
        let record = follower.next().await.unwrap().unwrap();
        assert_eq!((record.lsn(), record.data()), (lsn, &data[..]));
    }
    assert_eq!(follower.next().await.unwrap(), None);
}

#[test]
fn dropped_futures_leave_no_hole_and_cancel_no_record() {
    let mut cluster = Cluster::start().unwrap();
    let store = cluster.store();
    let writer = pollster::block_on(async {
        let client = Client::connect_with(store, ClientOptions::default().window_size(1)).await.unwrap();
        client.create("log", LogOptions::default()).await.unwrap().open().await.unwrap()
    });
    (0..2).for_each(|index| cluster.stop_node(index));
    assert_eq!(writer.try_append(b"first").unwrap(), Some(1));
    let mut context = Context::from_waker(Waker::noop());
    assert!(pin!(writer.append(b"dropped")).poll(&mut context).is_pending());
    assert!(pin!(writer.sync(1)).poll(&mut context).is_pending());

    cluster.start_node(0).unwrap();
    pollster::block_on(async {
        assert_eq!(writer.append(b"second").await.unwrap(), 2);
        writer.close().await.unwrap();
    });
    assert_eq!(contents(&cluster.log()), [&b"first"[..], b"second"]);
}

/// The lists in `compatibility/api` do not show this.
#[expect(dead_code, reason = "it only has to compile")]
fn every_future_is_send(client: &Client, log: &btrlog::Log, writer: &btrlog::Writer, scan: &mut btrlog::Scan) {
    fn is_send(_: impl Send) {}
    is_send((Client::connect(""), Client::connect_with("", ClientOptions::default()), client.list("")));
    is_send((client.create("", LogOptions::default()), client.create_if_missing("", LogOptions::default())));
    is_send((client.log(""), log.open(), log.take_over(), log.take_over_in_term(1), log.fence(), log.info()));
    is_send((log.append(&[b""]), log.append_at(1, &[b""]), log.read(1), log.trim(1), log.shard(0), log.delete()));
    is_send((log.hold("", 1), log.release(""), log.configure(LogOptions::default()), scan.next()));
    is_send((writer.append(b""), writer.sync(1), writer.confirm(), writer.read(1), writer.close()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sync_that_is_woken_and_never_polled_holds_nobody_back() {
    let cluster = Cluster::start().unwrap();
    let log = Client::connect(cluster.store()).await.unwrap().create("log", LogOptions::default()).await.unwrap();
    let writer = log.open().await.unwrap();
    let mut neglected = Vec::new();
    for _ in 0..50 {
        let mut sync = Box::pin(writer.sync(writer.append(b"neglected").await.unwrap()));
        let _ = sync.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        neglected.push(sync);
        for _ in 0..2 {
            writer.sync(writer.append(b"awaited").await.unwrap()).await.unwrap();
        }
    }
    drop(neglected);
    writer.sync(writer.append(b"last").await.unwrap()).await.unwrap();
    assert_eq!(writer.committed_lsn(), 151);
}

#[tokio::test(flavor = "multi_thread")]
async fn syncs_of_old_records_do_not_keep_a_new_one_back() {
    let cluster = Cluster::start().unwrap();
    let log = Client::connect(cluster.store()).await.unwrap().create("log", LogOptions::default()).await.unwrap();
    let writer = log.open().await.unwrap();
    let idle = &mut Context::from_waker(Waker::noop());
    let mut neglected = Box::pin(writer.sync(writer.append(b"neglected").await.unwrap()));
    let _ = neglected.as_mut().poll(idle);
    writer.sync(1).await.unwrap();

    let mut held = Box::pin(writer.sync(writer.append(b"held").await.unwrap()));
    // Were the record never sent, this would end with the client's timeout.
    let outcome = loop {
        writer.sync(1).await.unwrap();
        if writer.committed_lsn() == 2 {
            break Ok(());
        } else if let std::task::Poll::Ready(outcome) = held.as_mut().poll(idle) {
            break outcome;
        }
    };
    outcome.unwrap();
}
