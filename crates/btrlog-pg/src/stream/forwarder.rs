//! The commit path: WAL from the server into the log, and the log's commits back to the server.
//!
//! One thread does it all, so a commit costs no hop between threads.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use btrlog::{ErrorKind, Lsn};

use super::OwnedLog;
use crate::archive::record::Draft;
use crate::archive::{System, starts_segment};
use crate::server::{Server, Streamed};
use crate::{Error, Event, Observer, Position, Result};

/// A record with this much WAL takes no further message. Zeros count, so that no commit waits for more to be read.
const RECORD_SIZE: u64 = 512 << 10;
/// How long new WAL waits for the last commit. A quorum answers sooner, so what gathers meanwhile shares one sync.
const SLICE: Duration = Duration::from_millis(4);
/// A record with this much WAL is part of a bulk load, and the next does not wait for it.
const BULK_SIZE: u64 = 64 << 10;
const IDLE_SLICE: Duration = Duration::from_millis(250);
const STATUS_PERIOD: Duration = Duration::from_secs(2);
const SILENCE_MAX: Duration = Duration::from_secs(15);
const STALL_WARNING: Duration = Duration::from_secs(5);

pub struct Forwarder<'a> {
    server: &'a mut Server,
    owned: &'a OwnedLog,
    system: &'a System,
    timeline: u32,
    /// Where a descendant leaves the timeline.
    end: Position,
    /// `durable <= appended <= received`.
    durable: Position,
    appended: Position,
    received: Position,
    /// The record for the WAL from `appended` to `received`.
    draft: Draft,
    /// Each record's LSN, its end, and when it was appended. The writer's window bounds them.
    in_flight: VecDeque<(Lsn, Position, Instant)>,
    /// How far the server has said that its WAL reaches.
    server_end: Position,
    owes_status: bool,
}

impl<'a> Forwarder<'a> {
    /// Prepares to forward the WAL in `range`. The log must have all that comes before it.
    pub fn new(
        server: &'a mut Server,
        owned: &'a OwnedLog,
        system: &'a System,
        timeline: u32,
        range: Range<Position>,
    ) -> Self {
        let Range { start, end } = range;
        let (durable, appended, received) = (start, start, start);
        let draft = Draft::default();
        let in_flight = VecDeque::new();
        Forwarder {
            server,
            owned,
            system,
            timeline,
            end,
            durable,
            appended,
            received,
            draft,
            in_flight,
            server_end: start,
            owes_status: true,
        }
    }

    /// Returns once it is to stop, or the timeline is in the log whole.
    pub fn run(mut self, mut goes_on: impl FnMut() -> bool, observe: Observer<'_>) -> Result<()> {
        let liveness = &self.owned.store_worker.liveness;
        let now = Instant::now();
        let mut heard_at = now;
        let mut reported_at = now;
        let mut stalled_since = Some(now);
        while self.durable < self.end && goes_on() {
            let is_probed = liveness.is_wanted.load(Relaxed);
            self.owned.store_worker.check()?;
            let is_busy = self.durable < self.received;
            let wait = if is_busy || self.owes_status { Duration::ZERO } else { IDLE_SLICE };
            let has_heard = self.receive(wait).map_err(|error| error.about(&self.server.host))?;
            let is_bulk = self.drafted() >= BULK_SIZE;
            self.append()?;
            let slice = if is_bulk && self.drafted() == 0 { Duration::ZERO } else { SLICE };
            let has_committed = self.await_commit(slice)?;

            let now = Instant::now();
            if has_heard {
                heard_at = now;
                self.server.relay_warnings(observe);
                if is_probed {
                    liveness.is_wanted.store(false, Relaxed);
                }
            } else if now - heard_at > SILENCE_MAX {
                return Err(Error::new(ErrorKind::Unavailable, "it has fallen silent").about(&self.server.host));
            }
            let pings = is_probed && !has_heard;
            if has_committed || self.owes_status || pings || now - reported_at > STATUS_PERIOD {
                let reported = self.server.report(self.durable, pings || now - heard_at > STATUS_PERIOD);
                reported.map_err(|error| error.about(&self.server.host))?;
                reported_at = now;
                self.owes_status = false;
            }
            liveness.status.lag_size.store(self.server_end.max(self.durable) - self.durable, Relaxed);
            liveness.status.set_waiting(self.in_flight.front().map(|oldest| oldest.2));
            if has_committed || !is_busy {
                stalled_since = Some(now);
            } else if stalled_since.take_if(|since| now - *since > STALL_WARNING).is_some() {
                observe(Event::Warning(
                    "the log does not commit, so the server's commits wait: run `btrlog status`".into(),
                ));
            }
        }
        Ok(())
    }

    /// How much WAL waits to be appended.
    fn drafted(&self) -> u64 {
        self.received - self.appended
    }

    /// Returns false if it has listened, and heard nothing.
    fn receive(&mut self, wait: Duration) -> Result<bool> {
        let mut has_heard = None;
        while self.drafted() < RECORD_SIZE && self.received < self.end {
            match self.server.next_streamed()? {
                Some(Streamed::Wal { start, server_end, bytes }) => {
                    self.server_end = server_end;
                    self.take(start, &bytes)?;
                }
                Some(Streamed::Keepalive { wants_reply }) => self.owes_status |= wants_reply,
                Some(Streamed::End) => return Err(Error::new(ErrorKind::Unavailable, "its timeline has ended")),
                None if has_heard.is_some() => break,
                None => {
                    let is_due = self.owes_status || self.drafted() > 0;
                    has_heard = Some(self.server.listen(if is_due { Duration::ZERO } else { wait })?);
                }
            }
        }
        Ok(has_heard != Some(false))
    }

    fn take(&mut self, start: Position, bytes: &[u8]) -> Result<()> {
        if start != self.received {
            return Err(Error::new(ErrorKind::Other, format!("it sent WAL at {start}, not at {}", self.received)));
        }
        if start.0.is_multiple_of(self.system.segment_size) && !starts_segment(self.system, start, bytes) {
            let problem = format!("its WAL at {start} is damaged, or is not that of a 64-bit little-endian machine");
            return Err(Error::new(ErrorKind::Corrupt, problem));
        }
        let bytes = &bytes[..(self.end - start).min(bytes.len() as u64) as usize];
        self.draft.push(self.timeline, start, bytes);
        self.received = start + bytes.len() as u64;
        Ok(())
    }

    /// With a full window the record stays here and grows, and then the server's socket fills.
    fn append(&mut self) -> Result<()> {
        if self.appended < self.received
            && let Some(lsn) = self.owned.writer.try_append(self.draft.record())?
        {
            self.in_flight.push_back((lsn, self.received, Instant::now()));
            self.appended = self.received;
            self.draft.clear();
        }
        Ok(())
    }

    /// Returns whether `durable` has moved.
    fn await_commit(&mut self, slice: Duration) -> Result<bool> {
        let (writer, before) = (&self.owned.writer, self.durable);
        let Some(&(oldest, ..)) = self.in_flight.front() else {
            if self.appended < self.received {
                std::thread::sleep(SLICE);
            }
            return Ok(false);
        };
        match writer.sync_timeout(oldest, slice).map_err(Error::from) {
            Err(error) if error.is_transient() => std::thread::sleep(SLICE),
            outcome => _ = outcome?,
        }
        let committed = writer.committed_lsn();
        let status = &self.owned.store_worker.liveness.status;
        while let Some(&(lsn, end, appended_at)) = self.in_flight.front().filter(|oldest| oldest.0 <= committed) {
            let size = self.system.segment_size;
            for segment in (self.durable.0.next_multiple_of(size)..end.0).step_by(size as usize) {
                self.owned.store_worker.index(self.timeline, Position(segment), lsn);
            }
            status.records.fetch_add(1, Relaxed);
            status.logged_size.fetch_add(end - self.durable, Relaxed);
            status.commit_micros.fetch_add(appended_at.elapsed().as_micros() as u64, Relaxed);
            self.durable = end;
            self.in_flight.pop_front();
        }
        Ok(self.durable > before)
    }
}
