//! Named positions, and a scan as a stream.

use std::time::Duration;

use btrlog::blocking::Log;
use btrlog::{Client, ErrorKind, LogOptions};
use futures_util::{StreamExt, TryStreamExt};

use crate::cluster::{Cluster, OneLog, eventually};

fn positions(log: &Log) -> Vec<(String, u64)> {
    log.consumers().unwrap().into_iter().map(|it| (it.name, it.next_lsn)).collect()
}

#[test]
fn a_position_moves_either_way_under_any_name_and_keeps_no_record() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let log = cluster.create(LogOptions::default());
    (0..3).for_each(|_| _ = log.append(&["a"]).unwrap());
    for (name, lsn) in [("a", 3), ("a/b", 2), ("../é ?", 1), ("a", 2), ("gone", 1)] {
        log.save_consumer(name, lsn, None).unwrap();
    }
    log.remove_consumer("gone").unwrap();
    assert_eq!(log.trim(4).unwrap(), 4);
    assert_eq!(positions(&cluster.log()), [("../é ?".into(), 1), ("a".into(), 2), ("a/b".into(), 2)]);
    assert_eq!(log.consumer("gone").unwrap(), None);
    for name in ["", &"x".repeat(65)] {
        assert_eq!(log.save_consumer(name, 1, None).unwrap_err().kind(), ErrorKind::Invalid);
    }

    log.delete().unwrap();
    assert_eq!(log.consumer("a").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(positions(&cluster.create(LogOptions::default())), []);
}

#[test]
fn an_expired_position_is_forgotten_and_tidied_away() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let log = cluster.create(LogOptions::default());
    log.save_consumer("brief", 1, Some(Duration::from_millis(1))).unwrap();
    log.save_consumer("long", 2, Some(Duration::from_secs(3600))).unwrap();
    eventually("it has expired", || log.consumer("brief").unwrap().is_none());
    assert_eq!((log.tidy().unwrap().removed, positions(&log)), (1, vec![("long".into(), 2)]));
}

#[test]
fn processes_that_save_one_name_at_once_leave_one_of_their_positions() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let log = cluster.create(LogOptions::default());
    log.save_consumer("shared", 1, None).unwrap();
    std::thread::scope(|scope| {
        for lsn in 2..5 {
            let log = cluster.log();
            scope.spawn(move || (0..20).for_each(|_| log.save_consumer("shared", lsn, None).unwrap()));
        }
        (0..200).for_each(|_| assert!(log.consumer("shared").unwrap().is_some(), "it is never absent"));
    });
    assert!((2..5).contains(&log.consumer("shared").unwrap().unwrap().next_lsn));
}

#[tokio::test]
async fn a_log_has_ten_thousand_consumers() {
    // A directory store syncs each save twice, which is most of the time on a disk.
    let store = tempfile::tempdir_in("/dev/shm").unwrap();
    let client = Client::connect(store.path().to_str().unwrap()).await.unwrap();
    let log = &client.create("log", LogOptions::default()).await.unwrap();
    let save = |index| async move { log.save_consumer(&format!("{index:05}"), index, None).await };
    futures_util::stream::iter(1..=10_000).map(Ok).try_for_each_concurrent(16, save).await.unwrap();
    assert!(log.consumers().await.unwrap().iter().map(|it| it.next_lsn).eq(1..=10_000));
    let before = client.stats().store_requests;
    assert_eq!(log.consumer("04711").await.unwrap().unwrap().next_lsn, 4711);
    assert_eq!(client.stats().store_requests - before, 2);
}

#[tokio::test]
async fn a_scan_is_a_stream_that_ends_after_a_final_error() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let log = Client::connect(cluster.store()).await.unwrap().create("log", LogOptions::default()).await.unwrap();
    let follower = tokio::spawn(log.follow(..).map_ok(|record| record.lsn()).take(3).try_collect::<Vec<_>>());
    for record in ["a", "b", "c"] {
        log.append(&[record]).await.unwrap();
    }
    assert_eq!(follower.await.unwrap().unwrap(), [1, 2, 3]);
    log.trim(3).await.unwrap();
    let items: Vec<_> = log.scan(1..).map(|item| item.map(drop).map_err(|error| error.kind())).collect().await;
    assert_eq!(items, [Err(ErrorKind::Trimmed)]);
}
