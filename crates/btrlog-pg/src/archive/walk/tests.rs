use btrlog_proto::Rng;

use super::*;
use crate::Time;
use crate::archive::{NewTablespace, Patches};

const PAGE: usize = 1024;
const SEGMENT: usize = 4 * PAGE;

/// Lays records out as a server does.
#[derive(Default)]
struct Wal {
    bytes: Vec<u8>,
    records: Vec<(Range<Position>, Meaning)>,
}

impl Wal {
    fn page_header(&mut self, left: usize) {
        let start = self.bytes.len();
        if start.is_multiple_of(PAGE) {
            self.bytes.extend([0x10, 0xd1, u8::from(left > 0), 0, 1, 0, 0, 0]);
            self.bytes.extend((start as u64).to_le_bytes());
            self.bytes.extend((left as u64).to_le_bytes());
            self.bytes.resize(start + if start.is_multiple_of(SEGMENT) { 40 } else { 24 }, 7);
        }
    }

    fn add(&mut self, rng: &mut Rng) {
        let (kind, time) = (rng.below(12), rng.below(1 << 40) as i64);
        let size = match kind {
            0 => 24,
            1 => 24 + rng.below(3 * SEGMENT as u64) as usize,
            3 => 33 + rng.below(200) as usize,
            _ => 40 + rng.below(300) as usize,
        };
        let mut record = vec![9; size];
        record[..4].copy_from_slice(&(size as u32).to_le_bytes());
        record[8..16].copy_from_slice(&self.records.last().map_or(0, |it| it.0.start.0).to_le_bytes());
        let mut meaning = Meaning::Other;
        match kind {
            0 => record[16..18].copy_from_slice(&[0x40, 0]),
            2 => {
                record[16..18].copy_from_slice(&[0x80, 1]);
                record[24..29].copy_from_slice(&[253, 1, 0, 255, 8]);
                record[29..37].copy_from_slice(&time.to_le_bytes());
                meaning = Meaning::Transaction(Time::of_postgres(time));
            }
            3 => {
                record[16..18].copy_from_slice(&[0, 5]);
                record[24..30].copy_from_slice(&[255, size as u8 - 26, 77, 0, 0, 0]);
                record[size - 1] = 0;
                let (path, patches) = ("\t".repeat(size - 31).into(), Patches::default());
                meaning = Meaning::Tablespace(NewTablespace { oid: 77, path, patches });
            }
            _ => {}
        }
        let checksum = crc_fast::crc32_iscsi(&[&record[24..], &record[..20]].concat());
        record[20..24].copy_from_slice(&checksum.to_le_bytes());
        self.page_header(0);
        let start = Position(self.bytes.len() as u64);
        for (index, byte) in record.iter().enumerate() {
            if self.bytes.len().is_multiple_of(PAGE) && rng.below(10) == 0 {
                return;
            }
            self.page_header(size - index);
            self.bytes.push(*byte);
        }
        self.bytes.resize(self.bytes.len().next_multiple_of(if kind == 0 { SEGMENT } else { 8 }), 0);
        self.records.push((start..Position(self.bytes.len() as u64), meaning));
    }
}

fn walker(start: usize) -> Walker {
    let system = System { id: "1".into(), major_version: 15, segment_size: SEGMENT as u64, page_size: PAGE as u64 };
    Walker::new(&system, Position(start as u64))
}

#[test]
fn it_finds_the_last_whole_record_wherever_the_walk_starts_and_the_wal_ends() {
    for seed in 0..150 {
        let (mut rng, mut wal) = (Rng::from_seed(seed), Wal::default());
        (0..80).for_each(|_| wal.add(&mut rng));
        for start in (0..wal.bytes.len()).step_by(SEGMENT) {
            let (mut walker, mut end, mut found) = (walker(start), start, Vec::new());
            while end < wal.bytes.len().min(start + 5 * SEGMENT) {
                let most = if rng.below(2) == 0 { 8 } else { 900 };
                let part = &wal.bytes[end..wal.bytes.len().min(end + 1 + rng.below(most) as usize)];
                let take = |record, mut meaning| {
                    if let Meaning::Tablespace(tablespace) = &mut meaning {
                        tablespace.patches.bytes.clear();
                    }
                    found.push((record, meaning));
                };
                walker.feed(part, take).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                end += part.len();
                let whole = wal.records.iter().filter(|it| it.0.start.0 >= start as u64 && it.0.end.0 <= end as u64);
                assert!(whole.eq(&found), "seed {seed}, from {start} to {end}");
                assert_eq!(walker.last(), found.last().map(|it| &it.0));
            }
        }
    }
}

fn walk(bytes: &[u8]) -> Result<Vec<Meaning>> {
    let mut found = Vec::new();
    walker(0).feed(bytes, |_, meaning| found.push(meaning)).map(|()| found)
}

#[test]
fn patches_leave_sound_records_with_no_path_across_pages_too() {
    for seed in 0..150 {
        let (mut rng, mut wal) = (Rng::from_seed(seed), Wal::default());
        (0..120).for_each(|_| wal.add(&mut rng));
        let mut expected = walk(&wal.bytes).unwrap();
        for meaning in &mut expected {
            if let Meaning::Tablespace(tablespace) = meaning {
                tablespace.patches.apply(Position(0), &mut wal.bytes);
                *meaning = Meaning::Other;
            }
        }
        assert_eq!(walk(&wal.bytes).unwrap(), expected, "seed {seed}");
    }
}

#[test]
fn a_wrong_checksum_or_predecessor_is_an_error() {
    let (mut rng, mut wal) = (Rng::from_seed(1), Wal::default());
    (0..40).for_each(|_| wal.add(&mut rng));
    for (record, _) in &wal.records {
        let mut damaged = wal.bytes.clone();
        damaged[walker(0).place(record.start, 5).0 as usize] ^= 1;
        assert!(walk(&damaged).is_err(), "{record:?}");
    }
    wal.records.pop();
    (0..5).for_each(|_| wal.add(&mut rng));
    assert!(walk(&wal.bytes).is_err());
}

#[test]
fn damage_is_no_panic_and_a_misplaced_page_is_an_error() {
    for seed in 0..300 {
        let (mut rng, mut wal) = (Rng::from_seed(seed), Wal::default());
        (0..40).for_each(|_| wal.add(&mut rng));
        assert!(walker(SEGMENT).feed(&wal.bytes, |_, _| ()).is_err(), "seed {seed}");
        for _ in 0..50 {
            let index = rng.below(wal.bytes.len() as u64) as usize;
            wal.bytes[index] = rng.below(3) as u8;
        }
        let _ = walk(&wal.bytes);
    }
}
