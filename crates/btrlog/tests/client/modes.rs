//! What only some modes do, and the changes between them.

use btrlog::internal::{ClientExt, LogExt};
use btrlog::{ErrorKind, LogOptions, Mode};
use btrlog_proto::transition::{Goal, Transition};

use crate::cluster::{Cluster, OneLog, contents, eventually, payload};

fn in_mode(mode: Mode) -> LogOptions {
    LogOptions::default().mode(mode)
}

#[test]
fn the_default_mode_follows_the_registry_and_not_the_nodes_health() {
    assert_eq!(Cluster::with_nodes(0).unwrap().create(LogOptions::default()).info().unwrap().mode, Mode::Bucket);
    let mut cluster = Cluster::start().unwrap();
    (0..3).for_each(|index| cluster.stop_node(index));
    assert_eq!(cluster.create(LogOptions::default()).info().unwrap().mode, Mode::Quorum);
}

#[test]
fn clients_and_threads_append_to_a_chain_at_once() {
    let cluster = Cluster::with_nodes(0).unwrap();
    cluster.create(in_mode(Mode::Chain));
    let (logs, follower) = ([(); 3].map(|()| cluster.log()), cluster.log().follow(..=360));
    let append = |thread: u64| {
        let pairs = (0..30).map(|count| {
            // Every tenth pair is too large for the manifest.
            let size = if count % 10 == 9 { 50_000 } else { 20 };
            let pair = [0, 1].map(|half| [format!("{thread} {count} {half}").into_bytes(), payload(0, size)].concat());
            logs[thread as usize % 3].append(&pair).unwrap().zip(pair)
        });
        pairs.flatten().collect::<Vec<_>>()
    };
    let mut acknowledged: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..6).map(|thread| scope.spawn(move || append(thread))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    acknowledged.sort();
    assert!(follower.map(Result::unwrap).map(|it| (it.lsn(), it.data().to_vec())).eq(acknowledged.clone()));
    assert!(contents(&cluster.log()).into_iter().eq(acknowledged.into_iter().map(|(_, data)| data)));
}

#[test]
fn a_writer_of_a_chain_is_fenced_by_any_other_append() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let writer = cluster.create(in_mode(Mode::Chain)).open().unwrap();
    writer.sync(writer.append(b"one").unwrap()).unwrap();
    cluster.log().append(&["two"]).unwrap();
    assert_eq!(writer.sync(writer.append(b"stale").unwrap()).unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(contents(&cluster.log()), [b"one", b"two"]);
}

#[test]
fn a_live_log_changes_mode_with_no_gap_and_no_error() {
    let cluster = Cluster::start().unwrap();
    let log = cluster.create(in_mode(Mode::Quorum));
    let (writer, mut follower) = (log.open().unwrap(), cluster.log().follow(..));
    std::thread::scope(|scope| {
        let operator = scope.spawn(|| {
            for mode in [Mode::Bucket, Mode::Quorum, Mode::Bucket, Mode::Quorum] {
                cluster.log().configure(in_mode(mode)).unwrap();
                let target = writer.committed_lsn() + 20;
                eventually("the writer goes on", || writer.committed_lsn() > target);
                let info = log.info().unwrap();
                assert_eq!((info.active_mode, info.members.is_empty()), (mode, mode == Mode::Bucket));
            }
        });
        while !operator.is_finished() {
            let first = writer.next_lsn();
            (first..first + 5).for_each(|lsn| assert_eq!(writer.append(&payload(lsn, 50)).unwrap(), lsn));
            writer.sync(first + 2).unwrap();
        }
    });
    writer.close().unwrap();
    for lsn in 1..writer.next_lsn() {
        let record = follower.next().unwrap().unwrap();
        assert_eq!((record.lsn(), record.data()), (lsn, &payload(lsn, 50)[..]));
    }
}

#[test]
fn a_delete_of_shards_that_was_cut_short_is_finished_by_the_next() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let log = cluster.create(LogOptions::default().shards(2));
    log.shard(0).unwrap().append(&["secret"]).unwrap();
    let (client, shard) = (cluster.client(), log.shard(0).unwrap().to_ref());
    client.run(Transition::new(shard.clone(), Goal::Delete)).unwrap();
    let count = || std::fs::read_dir(format!("{}/{}", cluster.store(), shard.segments())).map_or(0, Iterator::count);
    assert_eq!(count(), 1);
    log.delete().unwrap();
    assert_eq!(count(), 0);
}

#[test]
fn impossible_changes_are_refused() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let (bucket, chain) = (cluster.create(LogOptions::default()), cluster.client().create("b", in_mode(Mode::Chain)));
    for (log, options, kind) in [
        (&bucket, in_mode(Mode::Chain), ErrorKind::Invalid),
        (&bucket, LogOptions::default().shards(2), ErrorKind::Invalid),
        (&bucket, LogOptions::default().puts_in_flight(0), ErrorKind::Invalid),
        (&bucket, LogOptions::default().fallback(Some(Mode::Chain)), ErrorKind::Invalid),
        (&bucket, in_mode(Mode::Quorum), ErrorKind::Unavailable),
        (&chain.unwrap(), in_mode(Mode::Bucket), ErrorKind::Invalid),
    ] {
        let before = format!("{:?}", log.info().unwrap());
        assert_eq!(log.configure(options).unwrap_err().kind(), kind);
        assert_eq!(format!("{:?}", log.info().unwrap()), before);
    }
}
