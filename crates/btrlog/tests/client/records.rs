//! Batches, times, headers and compression, in every mode.

use std::time::{Duration, SystemTime};

use btrlog::{BATCH_SIZE_MAX, Compression, ErrorKind, LogOptions, Mode, NewRecord, Record};

use crate::cases::{Case, in_every_mode, numbered};
use crate::cluster::{Cluster, OneLog, contents, payload};

in_every_mode!(
    a_batch_commits_whole_and_shows_its_end,
    the_largest_batch_outlives_its_writer,
    a_trim_leaves_a_batch_whole_and_a_fenced_writer_trims_nothing,
    time_never_falls_and_a_seek_finds_it,
    headers_come_back_as_they_were_given,
    a_log_goes_on_when_its_compression_changes,
);

const HOUR: Duration = Duration::from_secs(3600);

fn records(cluster: &Cluster) -> Vec<Record> {
    cluster.log().scan(..).map(Result::unwrap).collect()
}

fn stored_size(cluster: &Cluster) -> u64 {
    cluster.segments().iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum()
}

fn a_batch_commits_whole_and_shows_its_end(Case { cluster, log, .. }: Case) {
    let writer = log.open().unwrap();
    assert_eq!(writer.append_batch(&[b""; 0]).unwrap_err().kind(), ErrorKind::Invalid);
    writer.append(&payload(1, 120)).unwrap();
    assert_eq!(writer.append_batch(&numbered(2..=40)).unwrap(), 2..41);
    writer.sync(2).unwrap();
    assert_eq!(writer.committed_lsn(), 40);
    writer.close().unwrap();
    assert_eq!(log.append(&numbered(41..=43)).unwrap(), 41..44);

    let ends: Vec<_> = records(&cluster).iter().filter(|it| it.ends_batch()).map(Record::lsn).collect();
    assert_eq!((ends, contents(&log)), (vec![1, 40, 43], numbered(1..=43)));
}

fn the_largest_batch_outlives_its_writer(Case { cluster, log, .. }: Case) {
    let mut batch: Vec<_> = (1..=256).map(|lsn| payload(lsn, BATCH_SIZE_MAX / 256 - 16)).collect();
    let writer = log.open().unwrap();
    batch[0].push(0);
    let error = writer.append_batch(&batch).unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("16 MiB"), "{error}");
    batch[0].pop();
    writer.sync(writer.append_batch(&batch).unwrap().start).unwrap();
    drop(writer);
    assert_eq!(cluster.log().take_over().unwrap().next_lsn(), 257);
    assert!(contents(&cluster.log()) == batch);
}

fn a_trim_leaves_a_batch_whole_and_a_fenced_writer_trims_nothing(Case { cluster, log, .. }: Case) {
    let old = log.open().unwrap();
    old.append_batch(&numbered(1..=3)).unwrap();
    old.sync(old.append_batch(&numbered(4..=30)).unwrap().start).unwrap();
    assert_eq!(old.trim(30).unwrap(), 4);

    let new = cluster.log().take_over().unwrap();
    assert_eq!(old.trim(31).unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(log.trim(31).unwrap_err().kind(), ErrorKind::Fenced, "nor through its log");
    assert_eq!(contents(&log), numbered(4..=30));
    assert_eq!(new.trim(31).unwrap(), 31);
}

fn time_never_falls_and_a_seek_finds_it(Case { cluster, log, .. }: Case) {
    let began = SystemTime::now() - Duration::from_micros(1);
    let past = SystemTime::UNIX_EPOCH + 1000 * HOUR;
    let at = |time| [NewRecord::new(&[7; 120]).time(time)];
    let writer = log.open().unwrap();
    (0..50).for_each(|hours| _ = writer.append_batch(&at(past + hours * HOUR)).unwrap());
    writer.append(b"now").unwrap();
    let appended = SystemTime::now();
    assert_eq!(writer.append_batch(&at(began + 25 * HOUR)).unwrap_err().kind(), ErrorKind::Invalid);
    writer.sync(writer.append_batch(&at(began + HOUR)).unwrap().start).unwrap();
    let writer = cluster.log().take_over().unwrap();
    writer.append(b"by a clock that is an hour behind").unwrap();
    writer.sync(writer.append_batch(&at(past)).unwrap().start).unwrap();

    let records = records(&cluster);
    let times: Vec<_> = records.iter().map(|it| it.time().unwrap()).collect();
    assert_eq!((times[0], times[49]), (past, past + 49 * HOUR));
    assert!((began - Duration::from_millis(1)..=appended + Duration::from_millis(1)).contains(&times[50]));
    assert!(times[51] > began + HOUR / 2 && times[52..] == [times[51]; 2], "{times:?}");
    let is_chain = log.info().unwrap().mode == Mode::Chain;
    assert_eq!([records[51].epoch(), records[52].epoch()], if is_chain { [0, 0] } else { [1, 2] });

    let sought = [SystemTime::UNIX_EPOCH, past + 20 * HOUR, past + 20 * HOUR + HOUR / 2, times[51], began + 2 * HOUR];
    assert_eq!(sought.map(|time| log.seek(time).unwrap()), [1, 21, 22, 52, 55]);
    writer.trim(30).unwrap();
    assert_eq!(log.seek(past).unwrap(), 30);
}

fn headers_come_back_as_they_were_given(Case { cluster, log, .. }: Case) {
    let headers: [(&[u8], &[u8]); 4] = [(b"a", b"1"), (b"", b""), (b"a", &[0, 255]), (&[0xff; 300], &[1; 70_000])];
    let record = headers.iter().fold(NewRecord::new(b"data"), |record, (name, value)| record.header(name, value));
    log.append(&[record, NewRecord::new(b"bare")]).unwrap();
    let [with, without] = &records(&cluster)[..] else { panic!("two were appended") };
    assert!(with.headers().eq(headers) && with.data() == b"data");
    assert_eq!((without.headers().count(), without.data()), (0, &b"bare"[..]));

    let full = vec![0; btrlog::RECORD_SIZE_MAX];
    assert_eq!(log.append(&[NewRecord::new(&full).header("a", "b")]).unwrap_err().kind(), ErrorKind::Invalid);
}

fn a_log_goes_on_when_its_compression_changes(Case { cluster, log, .. }: Case) {
    let rows = vec![b"the same text again".repeat(2000); 10];
    let sizes = [Compression::Zstd, Compression::None].map(|compression| {
        log.configure(LogOptions::default().compression(compression)).unwrap();
        assert_eq!(log.info().unwrap().compression, compression);
        // Records of this size make a chain fold at once.
        let writer = log.open().unwrap();
        rows.iter().for_each(|row| writer.sync(writer.append(row).unwrap()).unwrap());
        writer.close().unwrap();
        log.tidy().unwrap();
        stored_size(&cluster)
    });
    assert!((1..20_000).contains(&sizes[0]) && sizes[1] > 300_000, "{sizes:?}");
    assert_eq!(contents(&cluster.log()), [rows.clone(), rows].concat());
    assert!(log.verify().unwrap().problems.is_empty());
}

#[test]
fn a_damaged_block_costs_only_its_own_records() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let log = cluster.create(LogOptions::default().compression(Compression::None));
    let rows: Vec<_> = (1..=40).map(|lsn| payload(lsn, 100_000)).collect();
    log.append(&rows).unwrap();
    let [segment] = &cluster.segments()[..] else { panic!("one batch is one segment") };
    let mut bytes = std::fs::read(segment).unwrap();
    bytes[1000..200_000].fill(0xff);
    std::fs::write(segment, bytes).unwrap();

    assert_eq!(log.read(2).unwrap_err().kind(), ErrorKind::Corrupt);
    assert_eq!(log.read(30).unwrap().data(), rows[29]);
    assert_eq!(log.scan(3..).map(|record| record.unwrap().lsn()).last(), Some(40));
}
