use std::time::Duration;

use btrlog::blocking::{Log, Scan};
use btrlog::{ClientOptions, ErrorKind, LogOptions};

use crate::cluster::{Cluster, OneLog, eventually, payload};

/// A closed log of 100 records in 10 segments.
fn filled(cluster: &Cluster) -> Log {
    let log = cluster.create(LogOptions::default().segment_size(10 * (120 + 8)));
    let writer = log.open().unwrap();
    (1..=100).for_each(|lsn| _ = writer.append(&payload(lsn, 120)).unwrap());
    writer.close().unwrap();
    log
}

fn lsns(scan: Scan) -> Vec<u64> {
    let check = |record: btrlog::Record| (record.data() == payload(record.lsn(), 120)).then_some(record.lsn());
    scan.map(|record| check(record.unwrap()).unwrap()).collect()
}

#[test]
fn ranges_cross_from_the_store_to_the_nodes() {
    let cluster = Cluster::start().unwrap();
    let log = filled(&cluster);
    let writer = log.open().unwrap();
    (101..=105).for_each(|lsn| _ = writer.append(&payload(lsn, 120)).unwrap());
    writer.sync(105).unwrap();
    assert_eq!(lsns(log.scan(..)), (1..=105).collect::<Vec<_>>());
    assert_eq!(lsns(log.scan(99..103)), [99, 100, 101, 102]);
    assert_eq!(lsns(log.scan(104..=u64::MAX)), [104, 105]);
    assert_eq!(lsns(log.scan(0..=1)), [1]);
    assert!(lsns(log.scan(106..)).is_empty() && lsns(log.scan(5..5)).is_empty());
    for mut scan in [log.scan(107..), log.scan(1 << 40..), log.follow(107..)] {
        assert_eq!(scan.next().unwrap().unwrap_err().kind(), ErrorKind::NotFound);
    }
    assert_eq!(writer.read(42).unwrap().data(), payload(42, 120));
    assert_eq!(log.read(106).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(log.read(0).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn without_nodes_only_a_partial_scan_ends_where_the_store_does() {
    let mut cluster = Cluster::start().unwrap();
    let log = filled(&cluster);
    let writer = log.open().unwrap();
    (101..=115).for_each(|lsn| _ = writer.append(&payload(lsn, 120)).unwrap());
    writer.sync(115).unwrap();
    eventually("the full segment is archived", || log.info().unwrap().archived_lsn == 110);
    (0..3).for_each(|index| cluster.stop_node(index));
    let impatient =
        cluster.client_with(ClientOptions::default().timeout(Duration::from_millis(300))).log("log").unwrap();
    assert_eq!(impatient.scan(..).find_map(Result::err).unwrap().kind(), ErrorKind::Unavailable);
    let mut scan = impatient.scan_partial(..);
    assert!(scan.by_ref().map(Result::unwrap).count() >= 110);
    assert!(!scan.is_complete());
}

#[test]
fn a_trim_stops_at_holds_and_at_the_commit_point() {
    let cluster = Cluster::start().unwrap();
    let log = filled(&cluster);
    assert_eq!(log.trim(102).unwrap_err().kind(), ErrorKind::Invalid);
    log.hold("backup", 35).unwrap();
    assert_eq!(log.trim(90).unwrap(), 35);
    assert_eq!(cluster.segments().len(), 7);
    assert_eq!(log.read(34).unwrap_err().kind(), ErrorKind::Trimmed);
    assert_eq!(log.hold("late", 34).unwrap_err().kind(), ErrorKind::Trimmed);
    assert_eq!(lsns(log.scan(..37)), [35, 36]);
    log.release("backup").unwrap();
    assert_eq!(log.trim(101).unwrap(), 101);
    assert!(cluster.segments().is_empty() && lsns(log.scan(..)).is_empty());
    assert_eq!(log.open().unwrap().next_lsn(), 101);
}

#[test]
fn a_damaged_or_missing_segment_is_an_error_and_never_the_end() {
    let cluster = Cluster::start().unwrap();
    let log = filled(&cluster);
    let segments = cluster.segments();
    let mut bytes = std::fs::read(&segments[2]).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(&segments[2], bytes).unwrap();
    std::fs::remove_file(&segments[9]).unwrap();
    for (from, good) in [(1, 29), (31, 60)] {
        let mut scan = log.scan(from..);
        assert_eq!(scan.by_ref().take(good).filter(Result::is_ok).count(), good);
        assert_eq!(scan.next().unwrap().unwrap_err().kind(), ErrorKind::Corrupt);
        assert!(scan.next().is_none() && !scan.is_complete(), "it ends after a final error");
    }
}

#[test]
fn a_follower_times_out_and_is_cancelled() {
    let cluster = Cluster::start().unwrap();
    let log = cluster.create(LogOptions::default());
    let mut follower = log.follow(..);
    assert!(follower.next_timeout(Duration::from_millis(20)).is_pending());
    let writer = log.open().unwrap();
    writer.sync(writer.append(b"news").unwrap()).unwrap();
    assert_eq!(follower.next().unwrap().unwrap().data(), b"news");
    let canceller = follower.canceller();
    let waiter = std::thread::spawn(move || follower.next().is_none() && !follower.is_complete());
    std::thread::sleep(Duration::from_millis(20));
    canceller.cancel();
    assert!(waiter.join().unwrap());
}
