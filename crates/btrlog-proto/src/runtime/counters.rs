//! What a client has done since it started.

use super::Context;

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub appended_records: u64,
    /// The size of their payloads.
    pub appended_size: u64,
    pub committed_records: u64,
    /// Frames of records that got no receipt.
    pub lost_frames: u64,
    pub busy_replies: u64,
    pub limited_replies: u64,
    /// Epochs that writers have opened after their first.
    pub epoch_changes: u64,
    pub store_requests: u64,
    pub store_failures: u64,
}

impl Context<'_> {
    /// Counts records that were committed without a writer.
    pub fn count_committed(&mut self, records: u64, size: u64) {
        self.counters.appended_records += records;
        self.counters.appended_size += size;
        self.counters.committed_records += records;
    }
}
