//! What a bridge tells its monitor. No commit waits for a lock here.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::archive::Catalog;

#[derive(Debug)]
pub struct Status {
    began: Instant,
    pub is_streaming: AtomicBool,
    /// Its server is a standby, or is recovering.
    pub is_standing_by: AtomicBool,
    /// By the server's settings, as last seen.
    pub commits_wait: AtomicBool,
    pub timeline: AtomicU32,
    /// How often streaming has begun.
    pub sessions: AtomicU64,
    pub logged_size: AtomicU64,
    /// How much of the server's WAL the log lacks.
    pub lag_size: AtomicU64,
    pub records: AtomicU64,
    /// From the append of each record to its commit, in all.
    pub commit_micros: AtomicU64,
    /// When the newest backup that leads to the log's end was finished, in Unix time. 0 if there is none.
    pub backup_time: AtomicU64,
    /// Since when WAL has waited with nothing committed, in microseconds after `began`. 0 if none waits.
    waiting_since: AtomicU64,
}

impl Status {
    pub(super) fn new() -> Status {
        Status {
            began: Instant::now(),
            is_streaming: false.into(),
            is_standing_by: false.into(),
            commits_wait: false.into(),
            timeline: 0.into(),
            sessions: 0.into(),
            logged_size: 0.into(),
            lag_size: 0.into(),
            records: 0.into(),
            commit_micros: 0.into(),
            backup_time: 0.into(),
            waiting_since: 0.into(),
        }
    }

    pub(super) fn note_backups(&self, catalog: &Catalog) {
        let micros = catalog.newest_backup().map_or(0, |backup| backup.finished_at.0);
        self.backup_time.store(micros.max(0) as u64 / 1_000_000, Relaxed);
    }

    pub(super) fn set_waiting(&self, since: Option<Instant>) {
        self.waiting_since.store(since.map_or(0, |since| (since - self.began).as_micros() as u64 + 1), Relaxed);
    }

    /// For how long WAL has waited with nothing committed.
    pub fn stall(&self) -> Duration {
        match self.waiting_since.load(Relaxed) {
            0 => Duration::ZERO,
            since => self.began.elapsed().saturating_sub(Duration::from_micros(since)),
        }
    }
}
