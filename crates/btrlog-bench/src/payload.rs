//! Records that can be made again for comparison, so that none has to be kept.

use std::fmt;
use std::io::Write;
use std::sync::atomic::AtomicBool;

use btrlog::Lsn;
use btrlog::blocking::Log;

use crate::rows::{self, Rows};
use crate::{Error, Result, check_stop};

/// What the records of a benchmark hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    /// This many bytes, which do not compress.
    Random(usize),
    /// Rows of 100 to 150 bytes, which `zstd -3` shrinks 4 to 5 times.
    Json,
}

impl Payload {
    /// The mean size of a record.
    pub fn size(self) -> usize {
        match self {
            Payload::Random(size) => size,
            Payload::Json => rows::SIZE,
        }
    }

    /// Does the slow part of making records, so that no measurement has to.
    pub(crate) fn prepare(self) {
        if self == Payload::Json {
            Rows::shared();
        }
    }

    pub(crate) fn for_log(self, name: &str) -> Payloads {
        match self {
            Payload::Random(size) => Payloads::new(name, size),
            Payload::Json => Payloads { rows: Some(Rows::shared()), ..Payloads::new(name, 0) },
        }
    }
}

impl fmt::Display for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Payload::Random(_) => "random",
            Payload::Json => "json",
        })
    }
}

/// The records of one log. Each depends on the log's name and on its LSN.
#[derive(Debug)]
pub struct Payloads {
    seed: u64,
    buffer: Vec<u8>,
    /// Without them, the records are random.
    rows: Option<&'static Rows>,
    last_row: &'static [u8],
}

fn mix(word: u64) -> u64 {
    let product = word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}

impl Payloads {
    /// Random records.
    pub fn new(log_name: &str, size: usize) -> Payloads {
        let seed = log_name.bytes().fold(1, |seed, byte| mix(seed ^ u64::from(byte)));
        Payloads { seed, buffer: vec![0; size], rows: None, last_row: &[] }
    }

    pub fn get(&mut self, lsn: Lsn) -> &[u8] {
        if let Some(rows) = self.rows {
            self.last_row = rows.get(self.seed.wrapping_add(lsn));
            return self.last_row;
        }
        let mut word = mix(mix(self.seed ^ lsn));
        let step = mix(word) | 1;
        let (words, rest) = self.buffer.as_chunks_mut::<8>();
        for bytes in words {
            *bytes = word.to_le_bytes();
            word = word.wrapping_add(step);
        }
        rest.copy_from_slice(&word.to_le_bytes()[..rest.len()]);
        &self.buffer
    }

    /// What `get` returned last.
    pub fn last(&self) -> &[u8] {
        if self.rows.is_some() { self.last_row } else { &self.buffer }
    }

    /// What `zstd -3` makes of the first `count` records, as one text with a line for each.
    pub(crate) fn zstd_size(&mut self, count: u64, stop: &AtomicBool) -> Result<u64> {
        let failed = |error| Error::other(format!("zstd failed: {error}; report this"));
        let mut encoder = zstd::Encoder::new(Vec::new(), 3).map_err(failed)?;
        let mut size = 0;
        for lsn in 1..=count {
            check_stop(stop)?;
            encoder.write_all(self.get(lsn)).and_then(|()| encoder.write_all(b"\n")).map_err(failed)?;
            size += encoder.get_mut().drain(..).len();
        }
        Ok((size + encoder.finish().map_err(failed)?.len()) as u64)
    }

    /// Reads the whole log, and returns the number of records if they are exactly the first `acked` payloads.
    pub fn verify(&mut self, log: &Log, acked: u64, stop: &AtomicBool) -> Result<u64> {
        let mismatch =
            |problem: String| Error::other(format!("log {:?} failed the check: {problem}; report this", log.name()));
        let mut count = 0;
        for record in log.scan(..) {
            let record = record?;
            count += 1;
            if record.lsn() != count || record.data() != self.get(count) {
                return Err(mismatch(format!("record {count} is not the one that was appended")));
            }
            check_stop(stop)?;
        }
        if count != acked {
            return Err(mismatch(format!("{acked} records were acknowledged, but it has {count}")));
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_depends_on_log_and_lsn_alone() {
        for payload in [Payload::Random(5), Payload::Random(8), Payload::Random(131), Payload::Json] {
            let get = |name, lsn| payload.for_log(name).get(lsn).to_vec();
            let mut used = payload.for_log("a");
            used.get(9);
            assert_eq!(used.get(1), get("a", 1));
            assert_eq!(used.last(), get("a", 1));
            assert!(payload == Payload::Json || get("a", 1).len() == payload.size());
            assert_ne!(get("a", 1), get("a", 2));
            assert_ne!(get("a", 1), get("b", 1));
        }
    }

    #[test]
    fn random_records_do_not_compress() {
        for size in [8, 128, 4096, 1 << 20] {
            let mut payloads = Payloads::new("a", size);
            let mut bytes = Vec::new();
            for lsn in 1..=(1 << 20) / size as u64 {
                bytes.extend_from_slice(payloads.get(lsn));
            }
            assert!(zstd::bulk::compress(&bytes, 3).unwrap().len() >= bytes.len(), "{size}");
        }
    }

    #[test]
    fn rows_shrink_four_to_five_times_even_once_they_repeat() {
        let count = 2 * rows::COUNT;
        let size = Payload::Json.for_log("a").zstd_size(count, &AtomicBool::new(false)).unwrap();
        let ratio = (count * rows::SIZE as u64) as f64 / size as f64;
        assert!((4.0..5.0).contains(&ratio), "{ratio}");
    }
}
