//! Retention: trimming what a log's settings no longer keep.
//!
//! It goes by whole segments, whose keys give their times, so it reads no record and never cuts a batch.

use std::ops::Range;
use std::task::{Poll, ready};

use super::Tidy;
use crate::archive::{Listed, Listing};
use crate::format::keys::{self, LogRef, SegmentKey};
use crate::format::link::Link;
use crate::format::manifest::Manifest;
use crate::format::settings::Retention;
use crate::runtime::{Call, Context, Edit, Machine, Update};
use crate::{Lsn, Result, Time};

/// A segment with its share of the store's bytes. Records that two segments have count once.
type Share = (SegmentKey, u64);

/// Gives the untrimmed segments in order.
#[derive(Debug)]
struct Shares {
    listing: Listing,
    next: Lsn,
    has_met_trimmed: bool,
}

impl Shares {
    fn new(log: &LogRef, manifest: &Manifest) -> Shares {
        Shares { listing: Listing::new(log, Lsn::FIRST), next: manifest.trim_lsn, has_met_trimmed: false }
    }

    /// `None` at the end.
    fn poll_page(&mut self, cx: &mut Context<'_>, manifest: &Manifest) -> Poll<Result<Option<Vec<Share>>>> {
        if self.listing.is_done() {
            return Poll::Ready(Ok(None));
        }
        let mut shares = Vec::new();
        for Listed { segment, size, .. } in ready!(self.listing.poll_page(cx))? {
            let Range { start, end } = segment.lsns;
            self.has_met_trimmed |= end <= manifest.trim_lsn;
            if end > self.next && manifest.has_whole(&segment) {
                let new = end.0 - std::mem::replace(&mut self.next, end).max(start).0;
                shares.push((segment, (u128::from(size) * u128::from(new) / u128::from(end.0 - start.0)) as u64));
            }
        }
        Poll::Ready(Ok(Some(shares)))
    }
}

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

#[derive(Debug)]
pub struct FindExpired {
    manifest: Manifest,
    /// The first listing, which adds up the sizes. With two, memory does not grow with the log.
    sum: Option<Shares>,
    /// The size of the segments and links that `walk` has not passed.
    size_left: u64,
    walk: Shares,
    expired: Expired,
}

impl FindExpired {
    pub fn new(log: &LogRef, manifest: Manifest) -> FindExpired {
        let sum = manifest.settings.retention.size.map(|_| Shares::new(log, &manifest));
        let size_left = manifest.links.iter().map(Link::size).sum();
        FindExpired { sum, size_left, walk: Shares::new(log, &manifest), expired: Expired::default(), manifest }
    }

    /// Returns false once no later segment can have expired.
    fn judge(&mut self, segment: SegmentKey, share: u64, now: Time) -> bool {
        let retention = self.manifest.settings.retention;
        self.size_left = self.size_left.saturating_sub(share);
        if !retention.is_too_old(segment.time, now) && retention.size.is_none_or(|kept| self.size_left < kept) {
            // Records without a time expire with the first later one that does.
            return segment.time == Time::NONE && retention.age.is_some();
        }
        self.expired.before = segment.lsns.end;
        if segment.lsns.end <= self.manifest.first_held() {
            self.expired.free = Some(segment);
        }
        true
    }
}

impl Machine for FindExpired {
    type Output = Expired;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Expired>> {
        while let Some(sum) = &mut self.sum {
            match ready!(sum.poll_page(cx, &self.manifest))? {
                Some(page) => self.size_left += page.iter().map(|(_, share)| share).sum::<u64>(),
                None => self.sum = None,
            }
        }
        let now = cx.clock();
        loop {
            let page = ready!(self.walk.poll_page(cx, &self.manifest))?;
            let is_last = page.is_none();
            // A quiet chain's links may never be folded, so they expire where they are.
            let links = self.manifest.links_as_segments().zip(self.manifest.links.iter().map(Link::size));
            let shares = page.unwrap_or_else(|| links.collect());
            if !shares.into_iter().all(|(segment, share)| self.judge(segment, share, now)) || is_last {
                break;
            }
        }
        Poll::Ready(Ok(Expired { has_leftovers: self.walk.has_met_trimmed, ..self.expired.clone() }))
    }
}

#[derive(Debug)]
enum Step {
    Load(Option<Call>),
    Find(Box<FindExpired>),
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
                        Step::Swap(segment, find.manifest.settings.retention, Update::default())
                    }
                    Expired { has_leftovers: true, .. } => sweep(),
                    _ => return Poll::Ready(Ok(0)),
                },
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
