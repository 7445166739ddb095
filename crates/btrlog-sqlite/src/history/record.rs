//! A commit in the log: the bytes that it changes, in one record or several.
//!
//! Writing the same bytes again changes nothing. So commits may be replayed on a file that has some of them already,
//! even in part, as long as it has all earlier ones.

use std::ops::{ControlFlow, Range};

use btrlog::{ErrorKind, Lsn};

use crate::error::{Error, Result};
use crate::image::{Block, Change, Image, State, UNCHECKED};

const MAGIC: &[u8] = b"sql";
const VERSION: u8 = 2;
const HEADER_SIZE: usize = 41;
const IS_LAST: u8 = 1;
const IS_WAL: u8 = 2;
/// A record is closed once it has this many bytes.
const RECORD_SIZE: usize = if cfg!(test) { 8 << 10 } else { 1 << 20 };
pub const RECORD_SIZE_MAX: usize = RECORD_SIZE + (16 << 10);
/// SQLite's own limit.
pub const DATABASE_SIZE_MAX: u64 = 1 << 48;
/// Blocks are compared in steps of this size. A shorter gap costs no more than the header of another run.
const STEP: usize = 16;

/// The database after a whole commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// That of the commit's last record, or 0 before the first commit.
    pub lsn: Lsn,
    pub state: State,
    pub is_wal: bool,
    /// The size of all commits so far.
    pub log_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Fragment<'a> {
    /// Its place in its commit, from 0.
    pub index: u32,
    pub is_last: bool,
    pub is_wal: bool,
    pub before: State,
    /// Only the last has the checksum.
    pub after: State,
    pub runs: &'a [u8],
}

fn take_run<'a>(bytes: &mut &'a [u8]) -> Option<(u64, &'a [u8])> {
    let (offset, rest) = bytes.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (run, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *bytes = rest;
    Some((u64::from_le_bytes(*offset), run))
}

/// Each run's offset and bytes.
pub fn runs(mut bytes: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    std::iter::from_fn(move || take_run(&mut bytes))
}

impl Fragment<'_> {
    /// `None` for a record that somebody else has appended. Each commit names the state that it follows, so passing
    /// over such a record cannot hide a loss.
    pub fn parse(record: &[u8]) -> Result<Option<Fragment<'_>>> {
        let Some((header, runs)) = record.split_first_chunk::<HEADER_SIZE>().filter(|it| it.0.starts_with(MAGIC))
        else {
            return Ok(None);
        };
        match header[3] {
            VERSION => {}
            // Text may begin with the same letters.
            ..VERSION | b'\t'.. => return Ok(None),
            version => {
                let problem = format!("has format {version}, which is newer than this btrlog: upgrade");
                return Err(Error::new(ErrorKind::Other, problem));
            }
        }
        let number = |range: Range<usize>| header[range].iter().rev().fold(0, |it, byte| it << 8 | u64::from(*byte));
        let state = |at| State { size: number(at..at + 8), checksum: number(at + 8..at + 16) };
        let (before, after, mut rest) = (state(9), state(25), runs);
        let mut is_within = before.size.max(after.size) <= DATABASE_SIZE_MAX;
        while let Some((offset, run)) = take_run(&mut rest) {
            is_within &= offset.saturating_add(run.len() as u64) <= after.size;
        }
        if !is_within || !rest.is_empty() {
            return Err(Error::new(ErrorKind::Corrupt, "is malformed: restore a copy from before it"));
        }
        let (is_last, is_wal) = (header[4] & IS_LAST != 0, header[4] & IS_WAL != 0);
        Ok(Some(Fragment { index: number(5..9) as u32, is_last, is_wal, before, after, runs }))
    }
}

struct Encoder {
    record: Vec<u8>,
    /// Where the last run's length is in the record, and the offset in the database at which that run ends.
    open_run: Option<(usize, u64)>,
    index: u32,
    size: u64,
}

impl Encoder {
    fn push(&mut self, offset: u64, bytes: &[u8]) {
        let bytes = &bytes[..self.size.saturating_sub(offset).min(bytes.len() as u64) as usize];
        let length_at = match self.open_run {
            _ if bytes.is_empty() => return,
            Some((length_at, end)) if end == offset => length_at,
            _ => {
                self.record.extend(offset.to_le_bytes().into_iter().chain([0; 4]));
                self.record.len() - 4
            }
        };
        self.record.extend_from_slice(bytes);
        let length = (self.record.len() - length_at - 4) as u32;
        self.record[length_at..][..4].copy_from_slice(&length.to_le_bytes());
        self.open_run = Some((length_at, offset + bytes.len() as u64));
    }

    fn push_difference(&mut self, offset: u64, old: &Block, new: &Block) {
        // These may differ between this file and the log's image, so they are logged whole.
        for range in UNCHECKED.into_iter().filter(|_| offset == 0) {
            self.push(range.start as u64, &new[range]);
        }
        let (old_steps, new_steps) = (old.as_chunks::<STEP>().0, new.as_chunks::<STEP>().0);
        let differs = |step: &usize| u128::from_ne_bytes(old_steps[*step]) != u128::from_ne_bytes(new_steps[*step]);
        let mut next = 0;
        while let Some(first) = (next..old_steps.len()).find(differs) {
            next = (first..old_steps.len()).find(|step| !differs(step)).unwrap_or(old_steps.len());
            let mut changed = (first * STEP..next * STEP).filter(|at| old[*at] != new[*at]);
            let start = changed.next().expect("the first step differs");
            self.push(offset + start as u64, &new[start..=changed.next_back().unwrap_or(start)]);
        }
    }

    fn finish(&mut self, flags: u8, before: State, checksum: u64) -> &[u8] {
        let numbers = [before.size, before.checksum, self.size, checksum].map(u64::to_le_bytes);
        let header = [MAGIC, &[VERSION, flags], &self.index.to_le_bytes(), numbers.as_flattened()];
        self.record.iter_mut().zip(header.into_iter().flatten()).for_each(|(to, from)| *to = *from);
        &self.record
    }
}

/// Hands `append` each record, and whether it is the last. That returns its LSN, or `None` to break off.
/// A change of nothing gets no record.
pub fn encode(
    change: &Change<'_, impl Image, impl Image, impl Iterator<Item = u64> + Clone>,
    from: Position,
    is_wal: bool,
    mut append: impl FnMut(&[u8], bool) -> Result<Option<Lsn>>,
) -> Result<Option<Position>> {
    let mut encoder = Encoder { record: Vec::with_capacity(1024), open_run: None, index: 0, size: change.size };
    encoder.record.resize(HEADER_SIZE, 0);
    let (mut log_bytes, flags) = (from.log_bytes, if is_wal { IS_WAL } else { 0 });
    let visited = change.visit(|offset, old, new| {
        if encoder.record.len() >= RECORD_SIZE {
            log_bytes += encoder.record.len() as u64;
            if append(encoder.finish(flags, from.state, 0), false)?.is_none() {
                return Ok(ControlFlow::Break(()));
            }
            encoder.record.truncate(HEADER_SIZE);
            encoder.open_run = None;
            encoder.index += 1;
        }
        encoder.push_difference(offset, old, new);
        Ok(ControlFlow::Continue(()))
    });
    let Some(state) = visited? else { return Ok(None) };
    if encoder.index == 0 && encoder.record.len() == HEADER_SIZE && state == from.state {
        return Ok(Some(from));
    }
    log_bytes += encoder.record.len() as u64;
    let lsn = append(encoder.finish(flags | IS_LAST, from.state, state.checksum), true)?;
    Ok(lsn.map(|lsn| Position { lsn, state, is_wal, log_bytes }))
}

#[cfg(test)]
mod tests {
    use btrlog_proto::Rng;

    use super::*;
    use crate::image::Target;

    fn records(before: &Vec<u8>, after: &Vec<u8>) -> Vec<Vec<u8>> {
        let (state, size) = (State::of(before, before.len() as u64).unwrap(), after.len() as u64);
        let change = Change { before, from: state, after, size, touched: 0..0, cut: 0 };
        let mut records = Vec::new();
        let end = encode(&change, Position { state, ..Default::default() }, true, |record, _| {
            records.push(record.to_vec());
            Ok(Some(1))
        });
        assert_eq!(end.unwrap().unwrap().state, State::of(after, size).unwrap());
        records
    }

    fn replay(records: &[Vec<u8>], file: &mut Vec<u8>) {
        for fragment in records.iter().map(|record| Fragment::parse(record).unwrap().unwrap()) {
            file.resize(fragment.after.size as usize, 0);
            runs(fragment.runs).for_each(|(offset, bytes)| file.write(offset, bytes).unwrap());
        }
    }

    #[test]
    fn golden_bytes_and_any_damage() {
        let mut after = vec![0; 5120];
        after[4100..4103].copy_from_slice(b"row");
        let golden = [
            &b"sql\x02\x03\0\0\0\0\0\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x14\0\0\0\0\0\0"[..],
            b"\x93\xb6\x83\0\xd4\x56\xd5\xe3",
            b"\x04\x10\0\0\0\0\0\0\x03\0\0\0row",
        ]
        .concat();
        assert_eq!(records(&vec![0; 4096], &after), std::slice::from_ref(&golden));
        assert!((HEADER_SIZE + 1..golden.len()).all(|size| Fragment::parse(&golden[..size]).is_err()));
        let with = |at: usize, byte| [&golden[..at], &[byte], &golden[at + 1..]].concat();
        assert!(Fragment::parse(&with(3, 3)).unwrap_err().message.contains("upgrade"));
        assert!(Fragment::parse(&with(3, b'i')).unwrap().is_none());
        assert_eq!(Fragment::parse(&with(HEADER_SIZE + 7, 0xff)).unwrap_err().kind, ErrorKind::Corrupt);
    }

    #[test]
    fn replay_makes_the_last_state_of_any_mixture_of_states() {
        for seed in 0..30 {
            println!("seed {seed}");
            let mut rng = Rng::from_seed(seed);
            let mut states: Vec<Vec<u8>> = vec![(0..20_480).map(|_| rng.word() as u8).collect()];
            let mut log = Vec::new();
            for index in 0..6 {
                let mut next = states[index].clone();
                next.resize(512 * (1 + rng.below(80) as usize), 7);
                for _ in 0..rng.below(20) {
                    let at = rng.below(next.len() as u64) as usize;
                    next[at..].iter_mut().take(1 << rng.below(14)).for_each(|byte| *byte = rng.below(3) as u8);
                }
                log.extend(records(&states[index], &next));
                states.push(next);
            }
            assert!(log.iter().all(|record| record.len() <= RECORD_SIZE_MAX));
            let mut file: Vec<_> = (0..20_480).map(|at| *states[rng.below(7) as usize].get(at).unwrap_or(&0)).collect();
            replay(&log, &mut file);
            assert!(file == states[6]);
        }
    }
}
