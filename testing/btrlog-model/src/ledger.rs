//! What has been acknowledged, and how far the fault has come. Only the promises read it.

use crate::records::Records;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Ledger {
    /// The first value that was acknowledged at each LSN.
    pub acked: Records,
    pub has_two_values: bool,
    pub has_struck: bool,
    /// The fault may have made the manifest wrong, and no client has acted on it since.
    pub is_suspect: bool,
}

impl Ledger {
    pub fn acknowledge(&mut self, at: u8, value: u8) {
        match self.acked.get(at) {
            Some(first) => self.has_two_values |= first != value,
            None => self.acked.set(at, value),
        }
    }

    pub fn suspect(&mut self) {
        self.has_struck = true;
        self.is_suspect = true;
    }

    pub fn is_in_log(&self, has: impl Fn(u8, u8) -> bool) -> bool {
        self.is_suspect || self.acked.iter().all(|(at, value)| has(at, value))
    }
}
