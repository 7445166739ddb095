use std::time::Duration;

use btrlog::{ClientOptions, ErrorKind, LogOptions, RECORD_SIZE_MAX};

use crate::cluster::{Cluster, OneLog, contents, eventually, payload};

#[test]
fn records_of_every_size_are_whole_on_nodes_and_in_the_store() {
    let mut cluster = Cluster::start().unwrap();
    let client = cluster.client_with(ClientOptions::default().datagram_size_max(1472));
    let log = client.create("log", LogOptions::default()).unwrap();
    let writer = log.open().unwrap();
    let sizes = [0, 1, 128, 1393, 1394, 1395, 1472, 65_536, 1 << 20, RECORD_SIZE_MAX, 0, 7];
    let records: Vec<_> = (1..).zip(sizes).map(|(lsn, size)| payload(lsn, size)).collect();
    for (lsn, record) in (1..).zip(&records) {
        assert_eq!(writer.append(record).unwrap(), lsn);
    }
    assert_eq!(writer.append(&vec![0; RECORD_SIZE_MAX + 1]).unwrap_err().kind(), ErrorKind::Invalid);
    writer.sync(12).unwrap();
    assert_eq!(writer.sync(13).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(log.info().unwrap().archived_lsn, 0);
    assert!(contents(&log) == records);

    writer.close().unwrap();
    assert_eq!(writer.append(b"late").unwrap_err().kind(), ErrorKind::Invalid);
    (0..3).for_each(|index| cluster.stop_node(index));
    assert!(contents(&cluster.log()) == records);
}

#[test]
fn a_takeover_keeps_every_commit_and_fences_the_old_writer() {
    let cluster = Cluster::start().unwrap();
    let old = cluster.create(LogOptions::default()).open().unwrap();
    old.sync(old.append(b"one").unwrap()).unwrap();
    let log = cluster.log();
    assert_eq!(log.open().unwrap_err().kind(), ErrorKind::Conflict);

    let new = log.take_over().unwrap();
    assert_eq!(new.next_lsn(), 2);
    assert_eq!(old.sync(old.append(b"stale").unwrap()).unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(old.append(b"again").unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(old.read(2).unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(old.close().unwrap_err().kind(), ErrorKind::Fenced);
    new.append(b"two").unwrap();
    new.close().unwrap();
    assert_eq!(contents(&log), [b"one", b"two"]);
    assert_eq!(log.open().unwrap().next_lsn(), 3);
}

#[test]
fn a_lost_quorum_leaves_the_outcome_open_until_it_returns_at_another_address() {
    let mut cluster = Cluster::start().unwrap();
    cluster.create(LogOptions::default());
    let options = ClientOptions::default().timeout(Duration::from_secs(2)).window_size(100);
    let log = cluster.client_with(options).log("log").unwrap();
    let writer = log.open().unwrap();
    writer.sync(writer.append(b"one").unwrap()).unwrap();
    (0..2).for_each(|index| cluster.stop_node(index));

    let lsn = writer.append(&[2; 80]).unwrap();
    assert_eq!(writer.try_append(&[3; 80]).unwrap(), None, "the window is full");
    let error = writer.sync(lsn).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("quorum is 2 of 3"), "{error}");
    assert_eq!(writer.read(lsn).unwrap().data(), [2; 80], "a rollback needs no node");

    cluster.start_node(1).unwrap();
    eventually("the record commits", || writer.sync(lsn).is_ok());
    assert_eq!(contents(&log), [&b"one"[..], &[2; 80]]);
}

#[test]
fn a_sync_that_runs_out_of_time_cancels_nothing() {
    let mut cluster = Cluster::start().unwrap();
    let writer = cluster.create(LogOptions::default()).open().unwrap();
    assert!(writer.sync_timeout(writer.append(b"one").unwrap(), Duration::MAX).unwrap());
    assert_eq!(writer.sync_timeout(2, Duration::ZERO).unwrap_err().kind(), ErrorKind::Invalid);
    (0..2).for_each(|index| cluster.stop_node(index));

    let lsn = writer.append(b"two").unwrap();
    let run_out = || {
        for micros in [0, 200, 20_000] {
            assert!(!writer.sync_timeout(lsn, Duration::from_micros(micros)).unwrap());
        }
    };
    run_out();
    std::thread::scope(|scope| {
        // While this thread reads the socket, the other one has to sleep instead.
        scope.spawn(|| writer.sync(lsn).unwrap());
        run_out();
        cluster.start_node(1).unwrap();
        eventually("the record commits", || writer.sync_timeout(lsn, Duration::ZERO).unwrap());
    });
}

#[test]
fn each_full_segment_becomes_one_object() {
    let cluster = Cluster::start().unwrap();
    let log = cluster.create(LogOptions::default().segment_size(10 * (1016 + 16)));
    let writer = log.open().unwrap();
    for lsn in 1..=55 {
        writer.append(&payload(lsn, 1016)).unwrap();
    }
    writer.sync(55).unwrap();
    eventually("five segments are archived", || log.info().unwrap().archived_lsn == 50);
    let names: Vec<_> =
        cluster.segments().iter().map(|path| path.file_name().unwrap().to_str().unwrap()[..44].to_owned()).collect();
    let expected = (1..=5).map(|index| format!("{:020}-{:020}-1-", index * 10, index * 10 - 9));
    assert_eq!(names, expected.collect::<Vec<_>>());
}

#[test]
fn threads_share_writers_and_logs_share_a_client() {
    let cluster = Cluster::start().unwrap();
    let client = cluster.client();
    let logs: Vec<_> =
        (0..3).map(|index| client.create(&format!("shop/{index}"), LogOptions::default()).unwrap()).collect();
    let writers: Vec<_> = logs.iter().map(|log| log.open().unwrap()).collect();
    std::thread::scope(|scope| {
        for thread in 0..12 {
            let (writer, log) = (&writers[thread % 3], &logs[thread % 3]);
            scope.spawn(move || {
                for count in 0..50 {
                    let record = format!("{thread} {count}");
                    let lsn = writer.append(record.as_bytes()).unwrap();
                    writer.sync(lsn).unwrap();
                    assert_eq!(log.read(lsn).unwrap().data(), record.as_bytes());
                }
            });
        }
    });
    assert!(writers.iter().all(|writer| writer.committed_lsn() == 200));
    assert_eq!(client.list("shop/").unwrap(), ["shop/0", "shop/1", "shop/2"]);
}

#[test]
fn an_event_loop_is_woken_for_a_commit_and_for_a_fence() {
    struct Notify(std::sync::mpsc::Sender<()>);
    impl std::task::Wake for Notify {
        fn wake(self: std::sync::Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (sender, wakeups) = std::sync::mpsc::channel();
    let waker = std::sync::Arc::new(Notify(sender)).into();
    let cluster = Cluster::start().unwrap();
    let writer = cluster.create(Default::default()).open().unwrap();
    let commit = |data: &[u8]| {
        let lsn = writer.try_append(data)?.expect("the window is empty");
        loop {
            let progress = writer.watch(&waker, None);
            match progress.error {
                Some(error) => return Err(error),
                None if progress.committed_lsn == lsn => return Ok(lsn),
                None => wakeups.recv_timeout(std::time::Duration::from_secs(60)).unwrap(),
            }
        }
    };
    assert_eq!(commit(b"first").unwrap(), 1);
    assert!(writer.watch(&waker, Some(100)).may_retry);
    cluster.log().fence().unwrap();
    assert_eq!(commit(b"second").unwrap_err().kind(), btrlog::ErrorKind::Fenced);
}
