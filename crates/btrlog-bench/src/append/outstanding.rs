//! The outstanding records of many logs, with work in proportion to the commits and not to the logs.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use btrlog::blocking::Writer;
use btrlog::{Lsn, Mode};

use super::meter::Meter;
use crate::scratch::Scratch;
use crate::{Payload, Payloads, Result};

/// Logs commit roughly in the order in which they appended, so a search for commits gives up after this many logs
/// without one, plus one for each log with one. A commit that is found late makes a latency longer, never shorter.
const MISSES_MAX: usize = 32;

struct LogState<'a> {
    writer: &'a Writer,
    payloads: Payloads,
    committed: Lsn,
    /// When each record after `committed` was due.
    due_times: VecDeque<Instant>,
    /// The last commit, or the arrival that ended an idle time.
    waiting_since: Instant,
}

pub(super) struct Outstanding<'a> {
    logs: Vec<LogState<'a>>,
    /// The logs with records outstanding, those that have waited longest first.
    busy: VecDeque<usize>,
    /// The logs in which the last search found commits.
    advanced: Vec<usize>,
    missed: Vec<usize>,
    /// Whether the writer holds a record back for a larger batch, until somebody waits for it.
    holds_back: bool,
}

impl<'a> Outstanding<'a> {
    pub fn new(scratch: &'a Scratch, payload: Payload, mode: Mode) -> Outstanding<'a> {
        let logs = scratch.logs.iter().zip(&scratch.writers).map(|(log, writer)| LogState {
            writer,
            payloads: payload.for_log(log.name()),
            committed: 0,
            due_times: VecDeque::new(),
            waiting_since: Instant::now(),
        });
        let advanced = (0..scratch.logs.len()).collect();
        Outstanding {
            logs: logs.collect(),
            busy: VecDeque::new(),
            advanced,
            missed: Vec::new(),
            holds_back: mode != Mode::Quorum,
        }
    }

    /// Returns false if the log has `bound` records outstanding, or its window is full.
    pub fn try_append(&mut self, index: usize, bound: usize, due_at: impl FnOnce() -> Instant) -> Result<bool> {
        let log = &mut self.logs[index];
        if log.due_times.len() >= bound {
            return Ok(false);
        }
        let payload = log.payloads.get(log.committed + log.due_times.len() as u64 + 1);
        let due_at = due_at();
        if log.writer.try_append(payload)?.is_none() {
            return Ok(false);
        }
        if log.due_times.is_empty() {
            log.waiting_since = log.waiting_since.max(due_at);
            self.busy.push_back(index);
        }
        log.due_times.push_back(due_at);
        Ok(true)
    }

    /// Brings every log to `in_flight` outstanding records.
    pub fn refill(&mut self, in_flight: usize) -> Result<()> {
        for position in 0..self.advanced.len() {
            while self.try_append(self.advanced[position], in_flight, Instant::now)? {}
            self.send_now(self.advanced[position])?;
        }
        Ok(())
    }

    /// Sends a log's newest records now, as their callers' `sync` would.
    pub fn send_now(&self, index: usize) -> Result<()> {
        let log = &self.logs[index];
        if self.holds_back {
            log.writer.sync_timeout(log.committed + log.due_times.len() as u64, Duration::ZERO)?;
        }
        Ok(())
    }

    /// The log that has waited longest, the record that it waits for, and since when.
    pub fn oldest(&self) -> Option<(&'a Writer, Lsn, Instant)> {
        self.busy.front().map(|&index| &self.logs[index]).map(|it| (it.writer, it.committed + 1, it.waiting_since))
    }

    /// Reports new commits to the meter.
    pub fn collect(&mut self, meter: &mut Meter) {
        self.advanced.clear();
        while self.missed.len() < MISSES_MAX + self.advanced.len()
            && let Some(index) = self.busy.pop_front()
        {
            let log = &mut self.logs[index];
            let count = log.writer.committed_lsn() - log.committed;
            if count == 0 {
                self.missed.push(index);
                continue;
            }
            // The clock is read after the commit point, so that no latency comes out too short.
            let now = Instant::now();
            meter.commit(now, log.waiting_since, log.due_times.drain(..count as usize));
            log.committed += count;
            log.waiting_since = now;
            self.advanced.push(index);
        }
        self.missed.drain(..).rev().for_each(|index| self.busy.push_front(index));
        self.busy.extend(self.advanced.iter().filter(|&&index| !self.logs[index].due_times.is_empty()));
    }
}
