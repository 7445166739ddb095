//! Records that can be made again for comparison, so that none has to be kept.

use std::sync::atomic::AtomicBool;

use btrlog::Lsn;
use btrlog::blocking::Log;

use crate::{Error, Result, check_stop};

/// The records of one log. Each depends on the log's name and on its LSN.
#[derive(Debug)]
pub struct Payloads {
    seed: u64,
    buffer: Vec<u8>,
}

fn mix(word: u64) -> u64 {
    let product = word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}

impl Payloads {
    pub fn new(log_name: &str, size: usize) -> Payloads {
        Payloads { seed: log_name.bytes().fold(1, |seed, byte| mix(seed ^ u64::from(byte))), buffer: vec![0; size] }
    }

    pub fn get(&mut self, lsn: Lsn) -> &[u8] {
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
        &self.buffer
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
        for size in [5, 8, 131] {
            let get = |name, lsn| Payloads::new(name, size).get(lsn).to_vec();
            let mut used = Payloads::new("a", size);
            used.get(9);
            assert_eq!(used.get(1), get("a", 1));
            assert_eq!(get("a", 1).len(), size);
            assert_ne!(get("a", 1), get("a", 2));
            assert_ne!(get("a", 1), get("b", 1));
        }
    }
}
