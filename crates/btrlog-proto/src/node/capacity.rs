//! How the size of a journal is shared out.

use crate::journal::BLOCK_SIZE;

/// The [fill](Capacity::fill) from which a thread gives logs away. Early, because logs that have grown can no longer move.
pub(super) const FILL_HIGH: u64 = 300;

/// The bounds on one thread's region. Live data gets about half, so that reclaiming always gains ground.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub size: u64,
    /// The largest encoded record.
    pub record_size: u64,
}

impl Capacity {
    /// The ring is reclaimed one band at a time.
    pub(super) fn band_blocks(&self) -> u64 {
        ((self.size / 32).min(4 << 20) / BLOCK_SIZE as u64).max(2)
    }

    pub(super) fn band_size(&self) -> u64 {
        self.band_blocks() * BLOCK_SIZE as u64
    }

    /// The largest encoded batch, or a few bytes more.
    pub(super) fn batch_size(&self) -> u64 {
        2 * self.record_size
    }

    pub(super) fn live_size_max(&self) -> u64 {
        self.size / 2
    }

    pub(super) fn states_max(&self) -> u64 {
        self.size / 16
    }

    /// The share of its limits that these take, in thousandths.
    pub(super) fn fill(&self, live_size: u64, state_size: u64) -> u64 {
        (1000 * live_size / self.live_size_max()).max(1000 * state_size / self.states_max())
    }

    /// A move pauses a thread for as long as it takes to write the logs, so larger ones wait until they are archived.
    pub(super) fn move_size_max(&self) -> u64 {
        (self.size / 12).min(24 << 20)
    }

    /// One log that cannot be archived leaves room for the others.
    pub(super) fn log_size_max(&self) -> u64 {
        self.live_size_max() / 4 * 3
    }
}
