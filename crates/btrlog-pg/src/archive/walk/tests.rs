use btrlog_proto::Rng;

use super::*;

const PAGE: usize = 1024;
const SEGMENT: usize = 4 * PAGE;

/// Lays records out as a server does.
#[derive(Default)]
struct Wal {
    bytes: Vec<u8>,
    records: Vec<(Range<Position>, Option<Time>)>,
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
            _ => 40 + rng.below(300) as usize,
        };
        let mut record = vec![9; size];
        record[..4].copy_from_slice(&(size as u32).to_le_bytes());
        match kind {
            0 => record[16..18].copy_from_slice(&[0x40, 0]),
            2 => {
                record[16..18].copy_from_slice(&[0x80, 1]);
                record[24..29].copy_from_slice(&[253, 1, 0, 255, 8]);
                record[29..37].copy_from_slice(&time.to_le_bytes());
            }
            _ => {}
        }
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
        self.records.push((start..Position(self.bytes.len() as u64), (kind == 2).then(|| Time::of_postgres(time))));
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
            let (mut walker, mut end) = (walker(start), start);
            while end < wal.bytes.len().min(start + 5 * SEGMENT) {
                let most = if rng.below(2) == 0 { 8 } else { 900 };
                let part = &wal.bytes[end..wal.bytes.len().min(end + 1 + rng.below(most) as usize)];
                walker.feed(part).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                end += part.len();
                let whole = wal.records.iter().filter(|it| it.0.start.0 >= start as u64 && it.0.end.0 <= end as u64);
                let latest = whole.clone().filter_map(|it| it.1).max();
                let expected = Findings { last: whole.map(|it| it.0.clone()).next_back(), latest };
                assert_eq!(walker.findings, expected, "seed {seed}, from {start} to {end}");
            }
        }
    }
}

#[test]
fn damage_is_no_panic_and_a_misplaced_page_is_an_error() {
    for seed in 0..300 {
        let (mut rng, mut wal) = (Rng::from_seed(seed), Wal::default());
        (0..40).for_each(|_| wal.add(&mut rng));
        assert!(walker(SEGMENT).feed(&wal.bytes).is_err(), "seed {seed}");
        for _ in 0..50 {
            let index = rng.below(wal.bytes.len() as u64) as usize;
            wal.bytes[index] = rng.below(3) as u8;
        }
        let _ = walker(0).feed(&wal.bytes);
    }
}
