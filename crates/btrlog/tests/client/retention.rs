//! Who applies a log's retention, and what stands in its way.

use std::time::{Duration, SystemTime};

use btrlog::blocking::Log;
use btrlog::{Compression, ErrorKind, LogOptions, NewRecord};

use crate::cases::{Case, in_every_mode, numbered};
use crate::cluster::{Cluster, OneLog, contents, eventually};

in_every_mode!(
    a_hold_wins_and_is_named,
    records_that_are_dated_back_are_kept_from_their_arrival,
    an_idle_writer_trims_what_grows_old,
    tidying_keeps_the_retained_size
);

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(24 * 3600);

/// LSNs 1 to 4 are a week old, and 5 is of an hour to come. Each fills a segment.
fn fill(log: &Log) {
    let data = [0; 70_000];
    (0..4).for_each(|_| _ = log.append(&[NewRecord::new(&data).time(SystemTime::now() - 7 * DAY)]).unwrap());
    log.append(&[NewRecord::new(&data).time(SystemTime::now() + DAY / 24)]).unwrap();
}

fn first(log: &Log) -> u64 {
    log.info().unwrap().first_lsn
}

fn a_hold_wins_and_is_named(Case { log, .. }: Case) {
    fill(&log);
    log.tidy().unwrap();
    assert_eq!(first(&log), 1, "the default keeps all");
    log.hold("backup", 3).unwrap();
    log.hold("replica", 5).unwrap();
    log.configure(LogOptions::default().retain_age(Some(SECOND))).unwrap();
    eventually("the hold is in the way", || {
        log.tidy().is_ok() && log.info().unwrap().blocking_hold.is_some() && first(&log) == 3
    });
    let info = log.info().unwrap();
    assert_eq!((info.first_lsn, info.blocking_hold.as_deref(), info.retain_age), (3, Some("backup"), Some(SECOND)));

    log.release("backup").unwrap();
    eventually("the old records are gone", || log.tidy().is_ok() && first(&log) >= 5);
    let info = log.info().unwrap();
    assert_eq!((info.first_lsn, info.blocking_hold), (5, None));
    assert_eq!(log.read(4).unwrap_err().kind(), ErrorKind::Trimmed);
}

fn records_that_are_dated_back_are_kept_from_their_arrival(Case { log, .. }: Case) {
    log.configure(LogOptions::default().retain_age(Some(DAY))).unwrap();
    for count in 1..=12 {
        log.append(&[NewRecord::new(b"backfill").time(SystemTime::now() - 7 * DAY)]).unwrap();
        log.tidy().unwrap();
        assert_eq!((first(&log), contents(&log).len()), (1, count));
    }
}

fn an_idle_writer_trims_what_grows_old(Case { cluster, log, .. }: Case) {
    log.configure(LogOptions::default().retain_age(Some(SECOND))).unwrap();
    let writer = log.open().unwrap();
    writer.sync(writer.append_batch(&numbered(1..=30)).unwrap().start).unwrap();
    eventually("all has expired", || first(&log) == 31 && cluster.segments().is_empty());
    writer.sync(writer.append(b"next").unwrap()).unwrap();
    assert_eq!(writer.committed_lsn(), 31);
}

fn tidying_keeps_the_retained_size(Case { log, .. }: Case) {
    log.configure(LogOptions::default().compression(Compression::None)).unwrap();
    fill(&log);
    log.tidy().unwrap();
    log.configure(LogOptions::default().retain_size(Some(100_000))).unwrap();
    log.tidy().unwrap();
    assert_eq!((first(&log), contents(&log).len()), (4, 2));
}

#[test]
fn nodes_trim_a_closed_log_that_nobody_has_open() {
    let cluster = Cluster::start().unwrap();
    let log = cluster.create(LogOptions::default().segment_size(1024));
    fill(&log);
    log.configure(LogOptions::default().retain_age(Some(SECOND))).unwrap();
    drop(log);
    eventually("the old segments are gone", || cluster.segments().len() == 1);
    assert_eq!(first(&cluster.log()), 5);
}

#[test]
fn a_retention_of_nothing_is_refused() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let options = LogOptions::default();
    for options in [options.clone().retain_age(Some(Duration::ZERO)), options.retain_size(Some(0))] {
        assert_eq!(cluster.client().create("log", options).unwrap_err().kind(), ErrorKind::Invalid);
    }
}
