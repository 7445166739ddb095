//! Records that arrive at random, however slowly the log commits.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use btrlog::ErrorKind;
use btrlog::blocking::Writer;

use super::context::PhaseContext;
use super::logs::{NAME, RECORD_SIZE};
use super::window::Window;
use crate::arrivals::Arrivals;
use crate::{Error, Payloads, Result};

/// The seed is the same for every phase and every run, so that all get the same arrivals.
const SEED: u64 = 1;
/// How soon it notices that the window has ended.
const WAIT_MAX: Duration = Duration::from_millis(50);

/// Appends to a new log while the window is open, and waits for the rest. `on_commit` gets each record's times of
/// arrival and of acknowledgement. No record is shed: one that must wait for room is late from when it was due.
pub(super) fn drive(
    context: &PhaseContext<'_>,
    window: &Window<'_>,
    writer: &Writer,
    rate: f64,
    mut on_commit: impl FnMut(Instant, Instant) -> Result<()>,
) -> Result<()> {
    let mut payloads = Payloads::new(NAME, RECORD_SIZE);
    let mut arrivals = Arrivals::new(SEED, rate, 1, Instant::now());
    // The writer's window bounds this queue.
    let mut due_times = VecDeque::new();
    let mut committed = 0;
    let mut progress_at = Instant::now();
    let timeout = context.bench.timeout;
    loop {
        let is_open = window.is_open()?;
        let now = Instant::now();
        let wait = if is_open { (arrivals.next_at() - now).min(WAIT_MAX) } else { WAIT_MAX };
        if let Some((due_at, _)) = arrivals.take_due(now).filter(|_| is_open) {
            let lsn = writer.append(payloads.get(committed + due_times.len() as u64 + 1))?;
            progress_at = if due_times.is_empty() { now } else { progress_at };
            due_times.push_back(due_at);
            // The writer holds a record back for a larger batch until somebody waits for it, as its caller would.
            writer.sync_timeout(lsn, Duration::ZERO)?;
        } else if !due_times.is_empty() {
            writer.sync_timeout(committed + 1, wait)?;
        } else if is_open {
            std::thread::sleep(wait);
        } else {
            return Ok(());
        }
        // The clock is read second, so that no latency comes out too short.
        let count = writer.committed_lsn() - committed;
        let now = Instant::now();
        due_times.drain(..count as usize).try_for_each(|due_at| on_commit(due_at, now))?;
        if count > 0 {
            committed += count;
            progress_at = now;
        } else if !due_times.is_empty() && now - progress_at > timeout {
            let message = format!("phase {} committed nothing for {timeout:?}: check the store", context.phase.name);
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
    }
}
