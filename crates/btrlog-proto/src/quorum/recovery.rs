//! Finding where somebody else's epoch ends: seal its members, and copy what they hold to the store.
//!
//! Recovery never writes a record to a node and never removes one, so it can stop anywhere without harm.
//!
//! A member's floor speaks of that member's store. To save a round trip, recovery goes by floors while its own store is
//! being listed. If the listing does not bear them out, it starts again from the first record that the store lacks.

use std::task::{Poll, ready};
use std::time::Duration;

use super::verdict::{Verdict, recovered_end, verdict};
use super::{Pull, Purpose};
use crate::archive::{Coverage, Writes};
use crate::format::keys::LogRef;
use crate::format::manifest::{Ending, Manifest, OpenEpoch, TailObject};
use crate::net::REJECTION_PATIENCE;
use crate::rules::Rule;
use crate::runtime::Context;
use crate::wire::Assignment;
use crate::{ErrorKind, Instant, Lsn, Nonce, Pool, RangeSet, RecordBuffer, Result, Time};

/// A member beyond the read quorum may hold a record that another lost to undetectable damage.
const LATECOMER_PATIENCE: Duration = Duration::from_millis(5);
/// While stuck, look whether somebody else has closed the epoch.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// Once a forced close has waited out the timeout, the members that do answer get this long for each further question.
const FORCE_PATIENCE: Duration = Duration::from_secs(3);
/// Fetching pauses while this much waits for the store.
const UPLOAD_BACKLOG_MAX: usize = 64 << 20;
/// A merge can hide a segment from one listing, but not from this many in a row.
const LOOKS_MAX: u32 = 3;

/// What an operator has allowed recovery to do without.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Waivers {
    /// The votes of members that stay silent.
    pub silence: bool,
    /// Records that are lost from the store, and the votes of members that have left the epoch.
    pub holes: bool,
}

#[derive(Debug)]
pub(crate) struct Recovery {
    log: LogRef,
    open: OpenEpoch,
    waivers: Waivers,
    pull: Pull,
    /// Consecutive records up to the pull's position, not yet handed to `writes`.
    records: RecordBuffer,
    pub writes: Writes,
    /// The records that this store has shown, or has trimmed.
    stored: RangeSet<Lsn>,
    /// The highest floor that has been taken on trust, until the first listing is in.
    trusted: Option<Lsn>,
    look: Option<Coverage>,
    /// The latest time that those listings have shown.
    listed_time: Time,
    /// How often the store has been listed again for the next record.
    looks: u32,
    progress_at: Instant,
    reload_at: Instant,
    absent_since: Option<Instant>,
    has_waited_out: bool,
    ending: Option<Ending>,
    /// Once there is an ending, the writer has got no renewal of its lease for at least this long, and gets none again.
    pub silence: Duration,
}

impl Recovery {
    pub fn new(cx: &Context<'_>, log: LogRef, open: &OpenEpoch, manifest: &Manifest, waivers: Waivers) -> Recovery {
        let purpose = Purpose::Probe(Assignment { name: log.name.clone(), open: open.clone() });
        let first = open.first.max(manifest.trim_lsn);
        let mut stored = RangeSet::default();
        stored.insert(Lsn(0)..first);
        Recovery {
            pull: Pull::new(log.id, open, purpose, first),
            log,
            open: open.clone(),
            waivers,
            records: RecordBuffer::default(),
            writes: Writes::new(&manifest.settings),
            listed_time: Time::NONE,
            stored,
            trusted: Some(Lsn(0)),
            look: None,
            looks: 0,
            progress_at: cx.now,
            reload_at: cx.now + RELOAD_INTERVAL,
            absent_since: None,
            has_waited_out: false,
            ending: None,
            silence: Duration::ZERO,
        }
    }

    /// The latest time of the records that it has uploaded, or has listed by itself.
    pub fn time(&self) -> Time {
        self.writes.time().max(self.listed_time)
    }

    pub fn learn_trim(&mut self, trim_lsn: Lsn) {
        self.stored.insert(Lsn(0)..trim_lsn);
    }

    /// `listed` is what the epoch's segments hold, once that is known. `None` asks the caller to read the manifest
    /// again, and to poll on if the epoch is still open.
    pub fn poll(&mut self, cx: &mut Context<'_>, listed: Option<&RangeSet<Lsn>>) -> Poll<Result<Option<Ending>>> {
        if let Some(listed) = listed
            && let Some(trusted) = self.trusted.take()
        {
            self.check_trust(cx, trusted, listed);
        }
        while self.ending.is_none() {
            let _ = self.writes.poll(cx)?;
            if self.writes.size() > UPLOAD_BACKLOG_MAX {
                self.note_progress(cx);
                return Poll::Pending;
            }
            if self.pull.poll(cx, Lsn::MAX, |run| self.records.insert(&mut Pool::default(), run)) {
                self.note_progress(cx);
                self.upload_full_segments();
                continue;
            }
            if self.pull.take_refusal() {
                return Poll::Ready(Ok(None));
            }
            match self.advance(cx)? {
                Poll::Ready(true) => {}
                Poll::Ready(false) => return Poll::Ready(Ok(None)),
                Poll::Pending => return self.wait(cx),
            }
        }
        if self.writes.poll(cx)?.is_pending() && Rule::UploadBeforeSwap.holds() || self.trusted.is_some() {
            return Poll::Pending;
        }
        Poll::Ready(Ok(self.ending))
    }

    /// Starts again if the first listing lacks records that were passed over, or has some beyond the end.
    fn check_trust(&mut self, cx: &Context<'_>, trusted: Lsn, listed: &RangeSet<Lsn>) {
        listed.ranges().iter().for_each(|range| self.stored.insert(range.clone()));
        let missing = self.stored.first_missing(Lsn::FIRST);
        let is_short = self.ending.is_some_and(|ending| ending.end < self.last_stored());
        if missing <= trusted && Rule::RecoveryChecksFloor.holds() || is_short {
            self.ending = None;
            self.skip_through(cx, missing - 1);
        }
    }

    fn last_stored(&self) -> Lsn {
        self.stored.ranges().last().map_or(Lsn(0), |last| last.end - 1)
    }

    /// Decides about the next record. Ready with true if it has, and with false to have the manifest read again.
    fn advance(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        let next = self.pull.next();
        if self.stored.contains(next) {
            self.skip_keeping(cx, self.stored.first_missing(next) - 1);
            return Poll::Ready(Ok(true));
        }
        match verdict(self.pull.answers(), next, self.open.read_quorum()) {
            Verdict::Archived(floor) if self.trusted.is_some() || !Rule::RecoveryChecksFloor.holds() => {
                self.trusted = self.trusted.map(|_| floor);
                self.skip_through(cx, floor);
            }
            Verdict::Archived(_) if self.pull.has_holder() => return Poll::Pending,
            Verdict::Archived(_) => return self.doubt_floor(cx),
            Verdict::Held => return Poll::Pending,
            Verdict::Absent => {
                let since = *self.absent_since.get_or_insert(cx.now);
                if !self.pull.has_heard_from_all(cx) {
                    ready!(cx.sleep_until(since + LATECOMER_PATIENCE));
                }
                self.conclude(cx, false)?;
            }
            Verdict::Undecided => {
                ready!(self.await_votes(cx))?;
                // The members that are gone may have uploaded more since the first listing.
                if self.looks == 0 {
                    ready!(self.look_again(cx))?;
                } else {
                    self.conclude(cx, true)?;
                }
            }
        }
        Poll::Ready(Ok(true))
    }

    /// Ready once it may do without the members that have not voted.
    fn await_votes(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.trusted.is_some() {
            return Poll::Pending;
        }
        if !self.waivers.holes {
            self.pull.check_refusals(self.open.read_quorum())?;
        } else if self.pull.has_settled_with_all() {
            return Poll::Ready(Ok(()));
        }
        if !self.waivers.silence {
            return Poll::Pending;
        }
        let timeout = cx.settings.timeout;
        ready!(
            cx.sleep_until(self.progress_at + if self.has_waited_out { FORCE_PATIENCE.min(timeout) } else { timeout })
        );
        self.has_waited_out = true;
        // A node that turns us away is not gone, and may hold the last records.
        Poll::Ready(self.pull.check_none_refuses(cx))
    }

    /// A member says that the next record is archived, this store has not shown it, and no member is known to hold it.
    fn doubt_floor(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        if self.looks < LOOKS_MAX {
            // The manifest is read after each listing, since a trim may have taken the segment.
            return self.look_again(cx).map_ok(|()| self.stored.contains(self.pull.next()));
        }
        if !self.pull.has_settled_with_all() {
            ready!(self.await_votes(cx))?;
        }
        if self.waivers.holes {
            self.skip_hole(cx);
            return Poll::Ready(Ok(true));
        }
        Poll::Ready(Err(ErrorKind::Corrupt.because(format!(
            "its nodes have archived LSN {}, but this store lacks it, so they serve another store, or this one has \
             lost objects: if it is a copy, run `btrlog detach` on it; otherwise restore the objects under {}, or go on \
             without them with `btrlog repair`",
            self.pull.next(),
            self.log.segments()
        ))))
    }

    fn look_again(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let look = self.look.get_or_insert_with(|| Coverage::new(&self.log, self.open.epoch, self.pull.next()));
        ready!(look.poll(cx))?.ranges().iter().for_each(|range| self.stored.insert(range.clone()));
        self.listed_time = self.listed_time.max(look.time);
        self.look = None;
        self.looks += 1;
        Poll::Ready(Ok(()))
    }

    /// Goes on at the next record that the store or a member may have.
    fn skip_hole(&mut self, cx: &Context<'_>) {
        let next = self.pull.next();
        let on_members = self.pull.answers().flat_map(|answer| [answer.floor + 1, answer.held.start]);
        let in_store = self.stored.from(next).first().map(|range| range.start);
        let resume = on_members.chain(in_store).chain([self.pull.commit() + 1]).filter(|&lsn| lsn > next).min();
        self.skip_keeping(cx, resume.unwrap_or(next + 1) - 1);
    }

    fn note_progress(&mut self, cx: &Context<'_>) {
        self.progress_at = cx.now;
        self.reload_at = cx.now + RELOAD_INTERVAL;
        self.absent_since = None;
        self.look = None;
        self.looks = 0;
    }

    fn skip_through(&mut self, cx: &Context<'_>, archived: Lsn) {
        self.records = RecordBuffer::default();
        self.pull.seek(archived + 1);
        self.note_progress(cx);
    }

    /// Unlike a floor, `last` says nothing about the records that have been fetched. They are committed, since it is.
    /// A batch of which only a part has been fetched is either whole in the store, or lost.
    fn skip_keeping(&mut self, cx: &Context<'_>, last: Lsn) {
        let end = recovered_end(&self.records, self.pull.next() - 1);
        self.writes.add_segments(&self.log, self.open.epoch, &self.records, Lsn::FIRST..end + 1);
        self.skip_through(cx, last);
    }

    /// Keeps memory bounded when the members hold a long backlog.
    fn upload_full_segments(&mut self) {
        while let Some(first) = self.records.first()
            && let Some(last) = self.records.segment_end(first).filter(|&last| last <= self.pull.commit())
        {
            self.writes.add_segments(&self.log, self.open.epoch, &self.records, first..last + 1);
            self.records.evict_through(last);
        }
    }

    /// Records that are known to be committed become segments. The rest count only if our swap wins.
    fn conclude(&mut self, cx: &mut Context<'_>, mut forced: bool) -> Result<()> {
        let end = self.pull.next() - 1;
        let commit = self.pull.commit().max(self.last_stored());
        if commit > end && self.waivers.holes {
            self.skip_hole(cx);
            return Ok(());
        }
        if commit > end && !self.waivers.silence {
            return Err(ErrorKind::Corrupt.because(format!(
                "LSN {} was committed, but the store and a quorum of nodes lack it; bring back the other members, or \
                 go on without it with `btrlog repair`",
                end + 1
            )));
        }
        forced |= commit > end;
        assert!(self.records.last().is_none_or(|last| last == end), "the records that were fetched reach the end");
        let end = recovered_end(&self.records, end);
        self.records.split_off(end);
        self.writes.add_segments(&self.log, self.open.epoch, &self.records, Lsn::FIRST..commit + 1);
        self.records.evict_through(commit);
        let tail = self.records.first().map(|first| TailObject { first, nonce: Nonce(cx.rng.word()) });
        if let Some(tail) = tail {
            self.writes.add_tail(&self.log, self.open.epoch, tail.nonce, &self.records, tail.first..end + 1);
        }
        self.ending = Some(Ending { end, tail, forced });
        // Any write quorum that has granted a renewal shares a member with the read quorum that heard it least.
        let mut silences: Vec<_> = self.pull.answers().filter(|it| it.is_final).map(|it| it.silence).collect();
        silences.sort_unstable_by(|a, b| b.cmp(a));
        self.silence = silences.get(self.open.read_quorum() - 1).copied().unwrap_or_default();
        Ok(())
    }

    fn wait(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Ending>>> {
        self.pull.check_access(cx, REJECTION_PATIENCE)?;
        // A request to the store has a timeout of its own.
        let awaits_store = self.look.is_some() || self.trusted.is_some();
        let grace = if self.waivers.silence { FORCE_PATIENCE } else { Duration::ZERO };
        if !awaits_store && cx.sleep_for_timeout(self.progress_at + grace).is_ready() {
            if let Some(limit) = self.pull.limit {
                return Poll::Ready(Err(limit.error()));
            }
            let needed = self.open.read_quorum();
            let count = self.open.members.len();
            return Poll::Ready(Err(ErrorKind::Unavailable.because(format!(
                "finding its end takes a quorum of {needed} of its {count} nodes, but {}; nothing is lost: start them \
                 and retry, or, if they are gone for good, see `btrlog force-close`",
                self.pull.describe_silence(cx)
            ))));
        }
        ready!(cx.sleep_until(self.reload_at));
        self.reload_at = cx.now + RELOAD_INTERVAL;
        Poll::Ready(Ok(None))
    }
}
