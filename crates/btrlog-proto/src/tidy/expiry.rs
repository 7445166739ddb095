//! Retention: trimming what a log's settings no longer keep.
//!
//! It goes by whole segments, whose times a listing gives, so it reads no record and never cuts a batch.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::{Poll, ready};

use super::Tidy;
use crate::archive::{Listed, Listing};
use crate::audit::Audit;
use crate::format::keys::{self, LogRef, SegmentKey};
use crate::format::manifest::Manifest;
use crate::format::settings::Retention;
use crate::runtime::{Call, Context, Edit, Machine, Update};
use crate::{Lsn, Result, Time};

/// Segments in a row count as one until they have this part of the retained size, which bounds the memory of a pass.
const RUNS_MAX: u64 = 4096;

/// What retention would trim now.
#[derive(Clone, Debug, Default)]
pub struct Expired {
    /// The records below this have expired.
    pub before: Lsn,
    /// The last expired segment that no hold keeps.
    free: Option<SegmentKey>,
    /// An earlier trim has left segments behind.
    has_leftovers: bool,
}

/// A segment expires by size only once this very listing has shown enough after it, so no race can trim too much.
#[derive(Debug)]
pub struct FindExpired {
    manifest: Manifest,
    listing: Listing,
    /// The first record that has not been counted. Records that two objects have count once.
    next: Lsn,
    /// Runs of segments that have not expired so far, each with its last segment and its size.
    kept: VecDeque<(SegmentKey, u64)>,
    kept_size: u64,
    expired: Expired,
}

impl FindExpired {
    pub fn new(log: &LogRef, manifest: Manifest) -> FindExpired {
        let (listing, next) = (Listing::new(log, Lsn::FIRST), manifest.trim_lsn);
        FindExpired { manifest, listing, next, kept: VecDeque::new(), kept_size: 0, expired: Expired::default() }
    }

    fn expire(&mut self, segment: SegmentKey) {
        self.expired.before = segment.lsns.end;
        if segment.lsns.end <= self.manifest.first_held() {
            self.expired.free = Some(segment);
        }
    }

    /// Takes the next segment. Returns false once no later one can make a difference.
    fn judge(&mut self, segment: SegmentKey, size: u64, written_at: Time, now: Time) -> bool {
        let Range { start, end } = segment.lsns;
        if end <= self.next || !self.manifest.has_whole(&segment) {
            return true;
        }
        let new = end.0 - std::mem::replace(&mut self.next, end).max(start).0;
        let share = (u128::from(size) * u128::from(new) / u128::from(end.0 - start.0)) as u64;
        let retention = self.manifest.settings.retention;
        if retention.is_too_old(segment.time, written_at, now) {
            self.kept.clear();
            self.kept_size = 0;
            self.expire(segment);
            return true;
        }
        // Records without a time expire with the first later one that does.
        let Some(retained) = retention.size else { return segment.time == Time::NONE };
        self.kept_size = self.kept_size.saturating_add(share);
        match self.kept.back_mut().filter(|(_, size)| *size <= retained / RUNS_MAX) {
            Some(run) => *run = (segment, run.1.saturating_add(share)),
            None => self.kept.push_back((segment, share)),
        }
        while self.kept.front().is_some_and(|(_, size)| self.kept_size.saturating_sub(*size) >= retained)
            && let Some((oldest, size)) = self.kept.pop_front()
        {
            self.kept_size -= size;
            self.expire(oldest);
        }
        true
    }
}

impl Machine for FindExpired {
    type Output = Expired;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Expired>> {
        let now = cx.clock();
        while !self.listing.is_done() {
            for Listed { segment, size, written_at, .. } in ready!(self.listing.poll_page(cx))? {
                self.expired.has_leftovers |= segment.lsns.end <= self.manifest.trim_lsn;
                if !self.judge(segment, size, written_at, now) {
                    return Poll::Ready(Ok(self.expired.clone()));
                }
            }
        }
        // A quiet chain's links may never be folded, so they expire where they are.
        let links = self.manifest.links.iter().map(|link| (link.size(), link.written_at));
        let links: Vec<_> = self.manifest.links_as_segments().zip(links).collect();
        links.into_iter().all(|(segment, (size, written_at))| self.judge(segment, size, written_at, now));
        Poll::Ready(Ok(self.expired.clone()))
    }
}

#[derive(Debug)]
enum Step {
    Load(Option<Call>),
    Find(Box<FindExpired>),
    /// A manifest that was put back may have a shorter retention than the log, and fewer holds.
    Audit(SegmentKey, Retention, Box<Audit>),
    Swap(SegmentKey, Retention, Update<Manifest>),
    Sweep(Box<Tidy>),
}

/// Applies a log's retention once, and returns how many objects that has removed. Any number may do so at once.
#[derive(Debug)]
pub struct Expire {
    log: LogRef,
    step: Step,
}

impl Expire {
    pub fn new(log: LogRef) -> Expire {
        Expire { log, step: Step::Load(None) }
    }
}

impl Machine for Expire {
    type Output = u64;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<u64>> {
        let sweep = || Step::Sweep(Box::new(Tidy::sweep(self.log.name.clone())));
        loop {
            self.step = match &mut self.step {
                Step::Load(call) => match ready!(cx.load_existing(call, &self.log))? {
                    Some(manifest) if manifest.expires_records() => {
                        Step::Find(Box::new(FindExpired::new(&self.log, manifest)))
                    }
                    _ => return Poll::Ready(Ok(0)),
                },
                Step::Find(find) => match ready!(find.poll(cx))? {
                    Expired { free: Some(segment), .. } if segment.lsns.end > find.manifest.trim_lsn => {
                        let manifest = &find.manifest;
                        let from = manifest.end().max(manifest.archived() + 1).max(find.next);
                        let audit = Audit::new(&self.log, manifest, from).without_nodes();
                        Step::Audit(segment, manifest.settings.retention, Box::new(audit))
                    }
                    Expired { has_leftovers: true, .. } => sweep(),
                    _ => return Poll::Ready(Ok(0)),
                },
                Step::Audit(segment, retention, audit) => {
                    ready!(audit.poll(cx))?;
                    Step::Swap(segment.clone(), *retention, Update::default())
                }
                Step::Swap(segment, retention, update) => {
                    let edit = |manifest| {
                        let mut manifest = self.log.check(manifest)?;
                        // Whatever has changed since the listing is left to the next pass.
                        let is_due = manifest.settings.retention == *retention && manifest.has_whole(segment);
                        let is_trimmed = is_due && manifest.trim(segment.lsns.end, segment.time);
                        Ok(if is_trimmed { Edit::Write(manifest) } else { Edit::Keep(manifest) })
                    };
                    ready!(update.poll(cx, &keys::manifest(&self.log.name), edit))?;
                    sweep()
                }
                Step::Sweep(sweep) => return sweep.poll(cx).map_ok(|tidied| tidied.removed),
            };
        }
    }
}
