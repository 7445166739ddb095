//! Checking a log whose records come from many callers, in no known order.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicBool;

use btrlog::Lsn;
use btrlog::blocking::Log;

use crate::{Error, Result, check_stop};

/// A log's records, whatever their order of arrival. No caller knows its LSN before it has made its record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Digest {
    pub count: u64,
    sum: u64,
}

impl Digest {
    pub fn add(&mut self, lsn: Lsn, data: &[u8]) {
        let mut hasher = DefaultHasher::new();
        (lsn, data).hash(&mut hasher);
        self.merge(Digest { count: 1, sum: hasher.finish() });
    }

    pub fn merge(&mut self, other: Digest) {
        *self = Digest { count: self.count + other.count, sum: self.sum.wrapping_add(other.sum) };
    }

    /// Reads the whole log, and returns the number of records if they are those that were acknowledged.
    pub fn verify(self, log: &Log, stop: &AtomicBool) -> Result<u64> {
        let mut found = Digest::default();
        for record in log.scan(..) {
            let record = record?;
            found.add(record.lsn(), record.data());
            check_stop(stop)?;
        }
        let problem = "its records are not those that were acknowledged; report this";
        if found == self {
            Ok(found.count)
        } else {
            Err(Error::other(format!("log {:?} failed the check: {problem}", log.name())))
        }
    }
}
