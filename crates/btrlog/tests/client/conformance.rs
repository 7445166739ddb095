//! What every mode does alike.

use btrlog::blocking::Log;
use btrlog::{ErrorKind, Mode, RECORD_SIZE_MAX};
use btrlog_proto::format::slot::SEAL_SIZE;

use crate::cases::{Case, in_every_mode, numbered};
use crate::cluster::{OneLog, contents, eventually, payload};

in_every_mode!(
    records_of_every_size_come_back_whole,
    ranges_are_read_while_the_log_is_open,
    a_takeover_keeps_every_commit_and_fences_the_old_writer,
    a_fence_settles_the_end,
    an_idle_writer_can_ask_whether_it_was_fenced,
    a_lower_term_leaves_the_writer_alone,
    a_follower_goes_on_across_writers,
    an_expected_lsn_is_kept_to,
    a_trim_stops_at_holds_and_at_the_commit_point,
    threads_share_a_writer,
    a_long_log_becomes_segments,
    a_damaged_segment_is_an_error_and_never_the_end,
    a_deleted_log_has_nothing_to_do_with_its_namesake,
    shards_are_independent,
);

fn records_of_every_size_come_back_whole(Case { mut cluster, log, .. }: Case) {
    let sizes = [0, 1, 128, 65_535, 65_536, 1 << 20, RECORD_SIZE_MAX, 0, 7];
    let records: Vec<_> = (1..).zip(sizes).map(|(lsn, size)| payload(lsn, size)).collect();
    let writer = log.open().unwrap();
    for (lsn, record) in (1..).zip(&records) {
        assert_eq!(writer.append(record).unwrap(), lsn);
    }
    assert_eq!(writer.append(&vec![0; RECORD_SIZE_MAX + 1]).unwrap_err().kind(), ErrorKind::Invalid);
    writer.sync(9).unwrap();
    assert_eq!(writer.sync(10).unwrap_err().kind(), ErrorKind::Invalid);
    assert!(contents(&log) == records);
    writer.close().unwrap();
    assert_eq!(writer.append(b"late").unwrap_err().kind(), ErrorKind::Invalid);
    if log.info().unwrap().mode == Mode::Quorum {
        (0..3).for_each(|index| cluster.stop_node(index));
    }
    assert!(contents(&cluster.log()) == records);
}

fn ranges_are_read_while_the_log_is_open(Case { log, .. }: Case) {
    assert_eq!(log.append(&numbered(1..=100)).unwrap(), 1..101);
    let writer = log.open().unwrap();
    numbered(101..=105).iter().for_each(|record| writer.sync(writer.append(record).unwrap()).unwrap());
    let read = |scan: btrlog::blocking::Scan| scan.map(|it| it.unwrap().data().to_vec()).collect::<Vec<_>>();
    assert_eq!(read(log.scan(..)), numbered(1..=105));
    assert_eq!(read(log.scan(99..103)), numbered(99..=102));
    assert_eq!(read(log.scan(104..=u64::MAX)), numbered(104..=105));
    assert!(read(log.scan(106..)).is_empty() && read(log.scan(5..5)).is_empty());
    assert_eq!(writer.read(42).unwrap().data(), payload(42, 120));
    assert_eq!(log.read(106).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(log.info().unwrap().committed_lsn, 105);
}

fn a_takeover_keeps_every_commit_and_fences_the_old_writer(Case { cluster, log, .. }: Case) {
    let old = log.open().unwrap();
    old.sync(old.append(b"one").unwrap()).unwrap();
    let new = cluster.log().take_over().unwrap();
    assert_eq!(new.next_lsn(), 2);
    assert_eq!(old.sync(old.append(b"stale").unwrap()).unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(old.append(b"again").unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(old.close().unwrap_err().kind(), ErrorKind::Fenced);
    new.append(b"two").unwrap();
    new.close().unwrap();
    assert_eq!(contents(&log), [b"one", b"two"]);
    assert_eq!(log.open().unwrap().next_lsn(), 3);
}

fn an_idle_writer_can_ask_whether_it_was_fenced(Case { log, .. }: Case) {
    let old = log.open().unwrap();
    old.confirm().unwrap();
    let new = log.take_over().unwrap();
    assert_eq!(old.confirm().unwrap_err().kind(), ErrorKind::Fenced);
    new.confirm().unwrap();
    log.delete().unwrap();
    assert_eq!(new.confirm().unwrap_err().kind(), ErrorKind::Fenced);
}

fn a_lower_term_leaves_the_writer_alone(Case { log, .. }: Case) {
    if log.info().unwrap().mode == Mode::Chain {
        return assert_eq!(log.take_over_in_term(1).unwrap_err().kind(), ErrorKind::Invalid);
    }
    let (first, second) = (log.take_over_in_term(7).unwrap(), log.take_over_in_term(7).unwrap());
    assert_eq!(first.confirm().unwrap_err().kind(), ErrorKind::Fenced);
    let epoch = log.info().unwrap().epoch;
    for refused in [log.take_over_in_term(6), log.take_over(), log.open()] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Fenced);
    }
    second.sync(second.append(b"still mine").unwrap()).unwrap();
    assert_eq!(log.info().unwrap().epoch, epoch);

    // The term outlives its writer.
    assert_eq!(log.fence().unwrap(), 1);
    assert_eq!(log.take_over_in_term(6).unwrap_err().kind(), ErrorKind::Fenced);
    log.take_over_in_term(u64::MAX).unwrap().close().unwrap();
    assert_eq!(log.info().unwrap().term, u64::MAX);
}

fn a_fence_settles_the_end(Case { cluster, log, .. }: Case) {
    let writer = log.open().unwrap();
    numbered(1..=30).iter().for_each(|record| writer.sync(writer.append(record).unwrap()).unwrap());
    assert_eq!(cluster.log().fence().unwrap(), 30);
    // With all of its objects gone, the writer must still find its way barred.
    assert_eq!(cluster.log().trim(31).unwrap(), 31);
    assert_eq!(writer.sync(writer.append(b"stale").unwrap()).unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(log.open().unwrap().next_lsn(), 31);
}

fn a_follower_goes_on_across_writers(Case { cluster, log, .. }: Case) {
    let mut follower = cluster.log().follow(..);
    for lsn in 1..=6 {
        let writer = log.take_over().unwrap();
        // Neither a sync nor a later append pushes it along.
        writer.append(&payload(lsn, 120)).unwrap();
        assert_eq!(follower.next().unwrap().unwrap().data(), payload(lsn, 120));
        if lsn % 2 == 0 {
            writer.close().unwrap();
        }
    }
}

fn an_expected_lsn_is_kept_to(Case { cluster, log, .. }: Case) {
    assert_eq!(log.append_at(1, &["a", "b"]).unwrap(), 1..3);
    assert_eq!(cluster.log().append_at(3, &["c"]).unwrap(), 3..4);
    for wrong in [0, 1, 3, 5, u64::MAX] {
        assert_eq!(log.append_at(wrong, &["x"]).unwrap_err().kind(), ErrorKind::Conflict, "{wrong}");
    }
    assert_eq!(cluster.log().append(&["d"]).unwrap(), 4..5);
    assert_eq!(log.append_at(5, &["e"]).unwrap(), 5..6);
    assert_eq!(log.append(&[""; 0]).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(contents(&log), [b"a", b"b", b"c", b"d", b"e"]);
}

fn a_trim_stops_at_holds_and_at_the_commit_point(Case { log, .. }: Case) {
    let writer = log.open().unwrap();
    numbered(1..=100).iter().for_each(|record| _ = writer.append(record).unwrap());
    writer.sync(100).unwrap();
    assert_eq!(log.trim(102).unwrap_err().kind(), ErrorKind::Invalid);
    log.hold("backup", 35).unwrap();
    assert_eq!(log.trim(90).unwrap(), 35);
    assert_eq!(log.read(34).unwrap_err().kind(), ErrorKind::Trimmed);
    assert_eq!(contents(&log), numbered(35..=100));
    log.release("backup").unwrap();
    assert_eq!(log.trim(101).unwrap(), 101);
    assert!(contents(&log).is_empty());
    writer.append(b"next").unwrap();
    writer.close().unwrap();
    assert_eq!(log.read(101).unwrap().data(), b"next");
}

fn threads_share_a_writer(Case { log, .. }: Case) {
    let writer = log.open().unwrap();
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let (writer, log) = (&writer, &log);
            scope.spawn(move || {
                for count in 0..20 {
                    let record = format!("{thread} {count}");
                    let lsn = writer.append(record.as_bytes()).unwrap();
                    writer.sync(lsn).unwrap();
                    assert_eq!(log.read(lsn).unwrap().data(), record.as_bytes());
                }
            });
        }
    });
    assert_eq!(writer.committed_lsn(), 160);
}

/// Commits one record at a time, as a log with many small objects or a long manifest would come about.
fn fill(log: &Log) {
    let writer = log.open().unwrap();
    numbered(1..=300).iter().for_each(|record| writer.sync(writer.append(record).unwrap()).unwrap());
    writer.close().unwrap();
}

fn a_long_log_becomes_segments(Case { cluster, log, .. }: Case) {
    fill(&log);
    let last = cluster.segments().pop().unwrap();
    assert!(last.file_name().unwrap().to_str().unwrap()[..20].parse::<u64>().unwrap() > 200, "{last:?}");
    let (slots, blobs) = (cluster.objects("slot"), cluster.objects("blob"));
    // The close may lose its swap to the writer's last fold. Then it walks again, and plants a second seal.
    let are_seals = slots.len() <= 2 && slots.iter().all(|slot| slot.metadata().unwrap().len() == SEAL_SIZE);
    assert!(are_seals && blobs.is_empty(), "only seals stay: {slots:?} {blobs:?}");
    assert_eq!(contents(&cluster.log()), numbered(1..=300));
}

fn a_damaged_segment_is_an_error_and_never_the_end(Case { cluster, log, .. }: Case) {
    fill(&log);
    let segment = &cluster.segments()[0];
    let mut bytes = std::fs::read(segment).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(segment, bytes).unwrap();
    let error = log.scan(..).find_map(Result::err).unwrap();
    assert_eq!(error.kind(), ErrorKind::Corrupt);
}

fn a_deleted_log_has_nothing_to_do_with_its_namesake(Case { cluster, options, log: old }: Case) {
    let (client, writer) = (cluster.client(), old.open().unwrap());
    assert_eq!(client.create("log", options.clone()).unwrap_err().kind(), ErrorKind::Conflict);
    writer.sync(writer.append(&[1; 100_000]).unwrap()).unwrap();
    cluster.log().delete().unwrap();
    assert_eq!(client.log("log").unwrap_err().kind(), ErrorKind::NotFound);
    assert!(cluster.objects("blob").is_empty() && client.list("").unwrap().is_empty());
    // A node's upload may land after the delete, and then the node removes it.
    eventually("no segment is left", || cluster.segments().is_empty());

    let new = client.create_if_missing("log", options).unwrap();
    assert!(new.id() != old.id() && new.id() == cluster.log().id());
    assert_eq!(writer.sync(writer.append(b"stale").unwrap()).unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(old.take_over().unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(old.append(&["stale"]).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(new.append(&["new"]).unwrap(), 1..2);
}

fn shards_are_independent(Case { cluster, options, .. }: Case) {
    let client = cluster.client();
    let log = client.create("users", options.shards(4)).unwrap();
    // The check value of CRC-32C is 0xe3069283.
    assert_eq!((log.shards(), log.shard_for(b"123456789")), (4, 3));
    for error in [log.open().unwrap_err(), log.append(&["x"]).unwrap_err(), log.shard(4).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Invalid);
    }
    let mut expected = vec![Vec::new(); 4];
    for key in (0..12).map(|number| format!("key {number}").into_bytes()) {
        let index = log.shard_for(&key);
        let lsns = log.shard(index).unwrap().append(&[&key]).unwrap();
        expected[index].push(key);
        assert_eq!(lsns.start, expected[index].len() as u64);
    }
    let found = cluster.client().log("users").unwrap();
    assert_eq!((0..4).map(|index| contents(&found.shard(index).unwrap())).collect::<Vec<_>>(), expected);
    assert_eq!(client.list("").unwrap(), ["log", "users"]);
    found.delete().unwrap();
    assert_eq!(client.log("users/@0").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(log.shard(1).unwrap_err().kind(), ErrorKind::NotFound);
}
