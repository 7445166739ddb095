//! Copying committed records that no segment has from a node that still holds them.

use std::ops::Range;
use std::task::Poll;

use crate::archive::Writes;
use crate::format::keys::LogRef;
use crate::format::manifest::OpenEpoch;
use crate::format::settings::LogSettings;
use crate::quorum::{Pull, Purpose};
use crate::runtime::Context;
use crate::wire::Watch;
use crate::{ErrorKind, Instant, Lsn, Pool, RecordBuffer, Result};

/// Fetching pauses while this much waits to be uploaded.
const BACKLOG_MAX: usize = 32 << 20;

#[derive(Debug)]
pub(super) struct Salvage {
    log: LogRef,
    pull: Pull,
    lsns: Range<Lsn>,
    records: RecordBuffer,
    writes: Writes,
    progress_at: Instant,
    has_found: bool,
}

impl Salvage {
    /// `open` has the one node that is to be asked as its only member. `lsns` are committed.
    pub fn new(cx: &Context<'_>, log: &LogRef, settings: &LogSettings, open: &OpenEpoch, lsns: Range<Lsn>) -> Salvage {
        let mut pull = Pull::new(log.id, open, Purpose::Read(log.name.clone(), Watch::No), lsns.start);
        pull.learn_commit(lsns.end - 1);
        Salvage {
            log: log.clone(),
            pull,
            lsns,
            records: Default::default(),
            writes: Writes::new(settings),
            progress_at: cx.now,
            has_found: false,
        }
    }

    /// Ready with whether the node had any whole batch of them.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        loop {
            let is_done = self.pull.next() >= self.lsns.end;
            let is_within_batch =
                || self.records.last().and_then(|it| self.records.record(it)).is_some_and(|it| it.marks().has_next);
            if is_done || self.records.size() >= BACKLOG_MAX && !is_within_batch() {
                let records = std::mem::take(&mut self.records);
                // Members take a segment's end for a floor. A batch has committed only once some had it whole.
                for lsns in records.whole_batches(self.lsns.clone()).filter(|lsns| !lsns.is_empty()) {
                    self.has_found = true;
                    self.writes.add_segments(&self.log, self.pull.stamp().epoch, &records, lsns);
                }
            }
            if self.writes.poll(cx)?.is_pending() {
                self.progress_at = cx.now;
                return Poll::Pending;
            }
            if is_done {
                return Poll::Ready(Ok(self.has_found));
            }
            if self.pull.poll(cx, self.lsns.end - 1, |run| self.records.insert(&mut Pool::default(), run)) {
                self.progress_at = cx.now;
                continue;
            }
            let next = self.pull.next();
            let resume = self.pull.answers().find(|it| it.from == next && !it.holds(next)).map(|it| it.held.start);
            match resume.or(self.pull.take_refusal().then_some(Lsn::MAX)) {
                Some(resume) => self.pull.seek(resume.max(next + 1).min(self.lsns.end)),
                None if cx.sleep_for_timeout(self.progress_at).is_ready() => {
                    let silence = self.pull.describe_silence(cx);
                    let message = format!("a node holds LSN {next}, but {silence}; try again");
                    return Poll::Ready(Err(ErrorKind::Unavailable.because(message)));
                }
                None => return Poll::Pending,
            }
        }
    }
}
