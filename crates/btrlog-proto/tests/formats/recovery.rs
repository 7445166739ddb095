//! Journal recovery's decision table: what it replays, and whether it calls a bad block torn, damaged or forgiven.

use std::ops::Range;

use btrlog_proto::format::record::Run;
use btrlog_proto::journal::{self, BLOCK_SIZE, Entry, HEAD_SIZE, Journal};
use btrlog_proto::{Instant, Lsn};

use crate::rig::{self, GEOMETRY};
use crate::samples::{self, STAMP};

/// The payload of a record whose entry fills one block exactly.
const FULL: usize = BLOCK_SIZE - 52 - 37 - 8;
/// Fills five blocks and starts a sixth, which takes two writes.
const LARGE: usize = 5 * BLOCK_SIZE;
const WRITE_BLOCKS: usize = 4;

/// A journal and its disk, restarted as a node would.
struct Bench {
    disk: Vec<u8>,
    journal: Journal,
    trusted_from: u64,
}

/// The LSNs replayed, the next block to write, and whether the node needs a new identity.
type Found = (Vec<u64>, u64, bool);

fn payload(lsn: u64, size: usize) -> Vec<u8> {
    (0..size).map(|at| (lsn as usize + at % 251) as u8).collect()
}

impl Bench {
    fn new() -> Bench {
        let disk = rig::blank_disk(GEOMETRY);
        let mut bench = Bench { journal: rig::recover(&disk, 0, |_, _| {}).journal, disk, trusted_from: 0 };
        bench.witness();
        bench
    }

    fn push(&mut self, lsns: Range<u64>, size: usize) -> &mut Bench {
        for lsn in lsns {
            let bytes = samples::records(STAMP, Lsn(lsn), &[&payload(lsn, size)]);
            let run = Run { first: Lsn(lsn), count: 1, bytes: &bytes };
            self.journal.push(&Entry::Records { stamp: STAMP, commit: Lsn(0), run });
        }
        self
    }

    /// One write, of whose blocks only those in the bit set `landed` reach the disk.
    fn tear(&mut self, landed: u8) -> &mut Bench {
        let mut buffer = [0; WRITE_BLOCKS * BLOCK_SIZE];
        let write = self.journal.poll_write(Instant(0), &mut buffer).expect("something waits to be written");
        for (at, block) in buffer[..write.size].chunks(BLOCK_SIZE).enumerate().filter(|it| landed >> it.0 & 1 == 1) {
            self.disk[write.offset as usize + at * BLOCK_SIZE..][..BLOCK_SIZE].copy_from_slice(block);
        }
        self
    }

    fn write(&mut self) -> &mut Bench {
        self.tear(u8::MAX).journal.handle_written(Instant(0));
        self
    }

    fn witness(&mut self) -> &mut Bench {
        self.journal.hurry();
        assert!(self.write().journal.is_settled());
        self
    }

    /// One block and one write for each record.
    fn append(&mut self, lsns: Range<u64>) -> &mut Bench {
        lsns.fold(self, |bench, lsn| bench.push(lsn..lsn + 1, 10).write())
    }

    fn release(&mut self, checkpoint: u64) -> &mut Bench {
        self.journal.release(checkpoint, true);
        self.witness()
    }

    fn damage(&mut self, sequence: u64) -> &mut Bench {
        self.disk[HEAD_SIZE + (sequence % GEOMETRY.blocks) as usize * BLOCK_SIZE + 60] ^= 1;
        self
    }

    fn lose_witness(&mut self, place: usize) -> &mut Bench {
        self.disk[place * BLOCK_SIZE..][..BLOCK_SIZE].fill(0);
        self
    }

    fn recover(&mut self) -> Found {
        let mut lsns = Vec::new();
        let recovered = rig::recover(&self.disk, self.trusted_from, |entry, _| {
            let Entry::Records { run, .. } = entry else { panic!("no state was written") };
            for (lsn, record) in run.records() {
                assert_eq!(record.content().data, payload(lsn.0, record.content().data.len()));
                lsns.push(lsn.0);
            }
        });
        self.journal = recovered.journal;
        if recovered.is_damaged {
            self.trusted_from = self.journal.head();
        }
        (lsns, self.journal.head(), recovered.is_damaged)
    }

    fn restart(&mut self) -> &mut Bench {
        self.recover();
        self.witness()
    }

    /// Formats the disk anew, over a ring that was written under another nonce.
    fn take_foreign_ring(&mut self) -> &mut Bench {
        for block in self.disk[HEAD_SIZE..].chunks_mut(BLOCK_SIZE) {
            block[12] ^= 1;
            crate::repair::block(block);
        }
        journal::format(GEOMETRY.nonce, &mut self.disk[..HEAD_SIZE]);
        self
    }
}

type Case = (&'static str, fn(&mut Bench) -> &mut Bench, &'static [u64], u64, bool);

/// Name, history, then what recovery must find.
#[rustfmt::skip]
const CASES: &[Case] = &[
    ("empty", |it| it, &[], 0, false),
    ("clean", |it| it.append(1..4).witness(), &[1, 2, 3], 3, false),
    ("clean, not yet witnessed", |it| it.append(1..4), &[1, 2, 3], 3, false),
    ("clean, over a restart", |it| it.append(1..3).restart().append(3..4), &[1, 2, 3], 3, false),
    ("wrapped ring", |it| it.append(1..24).release(22).append(24..27), &[23, 24, 25, 26], 26, false),
    ("entry across the wrap",
        |it| it.append(1..24).release(23).push(24..25, FULL + 1).write().write(), &[24], 25, false),
    ("entry across blocks", |it| it.push(1..3, FULL + 1).write(), &[1, 2], 3, false),
    ("size field across blocks", |it| it.push(1..3, FULL - 2).write(), &[1, 2], 2, false),
    ("entry across writes", |it| it.push(1..2, LARGE).write().push(2..3, 10).write(), &[1, 2], 6, false),
    ("entry without its second write", |it| it.append(1..2).push(2..3, LARGE).write(), &[1], 5, false),
    ("later entries after that", |it| it.push(1..2, LARGE).write().restart().append(2..3), &[2], 5, false),
    ("checkpoint inside an entry", |it| it.push(1..3, FULL + 1).write().release(1), &[2], 3, false),
    ("stale block after a tear",
        |it| it.append(1..2).push(8..10, FULL).tear(0b10).restart().append(2..3), &[1, 2], 2, false),
    ("stale block under a torn successor",
        |it| it.append(1..2).push(8..10, FULL).tear(0b10).restart().push(2..4, FULL).tear(0b01), &[1, 2], 2, false),
    ("blocks of another journal", |it| it.append(1..4).take_foreign_ring(), &[], 0, false),
    ("damage under a later block's claim", |it| it.append(1..4).damage(1), &[1, 3], 3, true),
    ("damage inside a long entry", |it| it.push(1..2, LARGE).write().write().append(2..3).damage(2), &[2], 7, true),
    ("damage to the newest blocks under a witness", |it| it.append(1..4).witness().damage(1).damage(2), &[1], 3, true),
    ("damage to the newest block without one is a tear", |it| it.append(1..4).damage(2), &[1, 2], 2, false),
    ("damage to what a restart has replayed", |it| it.append(1..4).restart().damage(2), &[1, 2], 3, true),
    ("damage below the checkpoint", |it| it.append(1..4).release(2).damage(1), &[3], 3, false),
    ("first witness lost", |it| it.append(1..4).witness().lose_witness(0), &[1, 2, 3], 3, false),
    ("second witness lost", |it| it.append(1..4).witness().lose_witness(1), &[1, 2, 3], 3, false),
    ("both witnesses lost", |it| it.append(1..4).witness().lose_witness(0).lose_witness(1), &[1, 2, 3], 3, true),
    ("forgiven damage", |it| it.append(1..4).damage(1).restart().append(4..5), &[1, 3, 4], 4, false),
    ("new damage to forgiven blocks", |it| it.append(1..4).damage(1).restart().damage(0), &[3], 3, false),
    ("damage after forgiven damage",
        |it| it.append(1..4).damage(1).restart().append(4..6).damage(3), &[1, 3, 5], 5, true),
];

#[test]
fn decision_table() {
    for &(name, history, lsns, head, is_damaged) in CASES {
        let mut bench = Bench::new();
        assert_eq!(history(&mut bench).recover(), (lsns.to_vec(), head, is_damaged), "{name}");
        assert_eq!(bench.witness().recover(), (lsns.to_vec(), head, false), "{name}, after another restart");
    }
}

#[test]
fn torn_write_keeps_its_leading_blocks_and_never_gets_the_others_back() {
    for landed in 0..1u8 << WRITE_BLOCKS {
        let (mut bench, kept) = (Bench::new(), 1 + u64::from(landed.trailing_ones()));
        let mut lsns: Vec<_> = (1..=kept).collect();
        assert_eq!(
            bench.append(1..2).push(2..6, FULL).tear(landed).recover(),
            (lsns.clone(), kept, false),
            "{landed:b}"
        );
        lsns.push(9);
        assert_eq!(bench.witness().append(9..10).recover(), (lsns, kept + 1, false), "{landed:b}");
    }
}

#[test]
fn torn_entry_is_replayed_only_if_all_its_blocks_landed() {
    for landed in 0..1u8 << WRITE_BLOCKS {
        let (lsns, _, is_damaged) = Bench::new().append(1..2).push(2..3, 3 * BLOCK_SIZE).tear(landed).recover();
        assert_eq!((lsns, is_damaged), (if landed == 0b1111 { vec![1, 2] } else { vec![1] }, false), "{landed:b}");
    }
}
