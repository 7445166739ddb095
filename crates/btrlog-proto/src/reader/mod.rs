//! The reader: committed records in order, from the store or the nodes, whichever has them.
//!
//! All sources agree, because only committed records reach segments and a node holds one epoch at a time. So the
//! reader never chooses between versions. A gap where records must be is corruption, never the end of the log.

mod live;
mod polling;
mod survey;

use std::collections::VecDeque;
use std::task::{Poll, ready};
use std::time::Duration;

use live::Live;
use polling::{ManifestWatch, Pace, Tailing};
pub use survey::{Demand, Extent, Survey};

use crate::archive::{Damage, Fetched, Prefetch};
use crate::bucket::Slots;
use crate::chain::Links;
use crate::format::keys::{self, LogRef};
use crate::format::manifest::{EpochKind, Manifest};
use crate::format::segment::Batch;
use crate::format::settings::Mode;
use crate::rules::Rule;
use crate::runtime::{Call, Context, Machine, Task};
use crate::{Backoff, Epoch, Error, ErrorKind, Instant, Lsn, Result};

/// Fetching pauses while this much waits to be taken.
const READY_SIZE_MAX: usize = 1 << 20;
const READY_BATCHES_MAX: usize = 1024;

/// Merging and trimming can hide an object from one listing, but not from this many in a row.
const GAP_LOOKS_MAX: u32 = 5;
/// How many damaged objects a reader passes over for one record.
const DAMAGE_MAX: usize = 16;
/// How many nodes a follower asks to announce a log's next epoch.
const LOOKOUTS_MAX: usize = 16;

/// A commit point, and the epoch in which it was reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watermark {
    pub epoch: Epoch,
    pub commit: Lsn,
}

/// What to read.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    /// `None` is the first record that is not trimmed.
    pub from: Option<Lsn>,
    /// The first record that is not wanted.
    pub until: Lsn,
    pub extension: Extension,
}

/// Where reading stops, if the log ends before `until`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extension {
    /// It stops after every record that was acknowledged when it began. If it cannot get there, it fails.
    Whole,
    /// It stops at the last record that is known to be committed.
    Partial,
    /// Nowhere: it waits for more.
    Follow,
}

#[derive(Debug)]
enum Phase {
    Survey(Box<Survey>),
    Load {
        not_before: Instant,
        call: Option<Call>,
    },
    Store(Manifest, Prefetch),
    FindLookouts(Manifest, Option<Call>),
    Nodes(Live),
    Slots(Tailing),
    Links(Links),
    /// A follower of a log without nodes has all that its manifest holds.
    AwaitChange,
    Failed(Error),
    Finished,
}

#[derive(Debug)]
pub struct Reader {
    log: LogRef,
    /// `from` moves along as records are fetched.
    selection: Selection,
    is_surveyed: bool,
    is_complete: bool,
    /// The epoch whose last records the scan waits for, and where the scan was asked to stop. Those records may never
    /// commit, and the next epoch has others there, whose batches end elsewhere.
    unsettled: Option<(Epoch, Lsn)>,
    damage: Vec<Damage>,
    known: Option<Watermark>,
    /// The epoch of the last record that was fetched.
    epoch: Epoch,
    /// The store must have every record up to here.
    archived: Lsn,
    phase: Phase,
    ready: VecDeque<Batch>,
    ready_size: usize,
    gaps: Backoff,
    watch: ManifestWatch,
    pace: Pace,
    progress_at: Option<Instant>,
}

impl Reader {
    /// `known` is the watermark of a writer in this process, which the nodes may not have heard yet.
    pub fn new(log: LogRef, selection: Selection, known: Option<Watermark>) -> Reader {
        let from = selection.from.map(|from| from.clamp(Lsn::FIRST, Lsn::MAX));
        let mut reader = Reader {
            log,
            selection: Selection { from, until: selection.until.min(Lsn::MAX), ..selection },
            is_surveyed: false,
            unsettled: None,
            damage: Vec::new(),
            is_complete: true,
            known,
            epoch: Epoch(0),
            archived: Lsn(0),
            phase: Phase::Finished,
            ready: VecDeque::new(),
            ready_size: 0,
            gaps: Backoff::default(),
            watch: ManifestWatch::default(),
            pace: Pace::default(),
            progress_at: None,
        };
        reader.phase = reader.start();
        reader
    }

    fn start(&self) -> Phase {
        if self.is_surveyed {
            return Phase::Load { not_before: Instant(0), call: None };
        }
        let demand = match self.selection.extension {
            Extension::Whole => Demand::Through(self.selection.until - 1),
            Extension::Partial => Demand::Anything,
            Extension::Follow => Demand::After(self.next() - 1),
        };
        Phase::Survey(Box::new(Survey::new(self.log.clone(), self.known, demand)))
    }

    fn is_following(&self) -> bool {
        self.selection.extension == Extension::Follow
    }

    /// Decides where to stop.
    fn handle_extent(&mut self, extent: &Extent) -> Result<()> {
        let next = self.next();
        let committed = extent.committed;
        let last = extent.bound.unwrap_or_default().max(committed);
        // Whoever asks for that has read records that this log does not have, and must not take it for caught up.
        if extent.bound.is_some() && last + 1 < next && next < self.selection.until {
            extent.manifest.check_unsharded()?;
            return Err(ErrorKind::NotFound.because(format!(
                "it ends at LSN {committed}, so it cannot be read from LSN {next}: start at {} at the latest",
                committed + 1
            )));
        }
        self.is_surveyed = true;
        self.known = Some(Watermark { epoch: extent.manifest.epoch, commit: committed });
        match self.selection.extension {
            Extension::Whole if Rule::ScanIsWhole.holds() => {
                self.unsettled = (last > committed).then_some((extent.manifest.epoch, self.selection.until));
                self.selection.until = self.selection.until.min(last + 1);
            }
            Extension::Whole => self.selection.until = self.selection.until.min(committed + 1),
            Extension::Partial => {
                self.is_complete = extent.is_complete() || self.selection.until <= committed + 1;
                self.selection.until = self.selection.until.min(committed + 1);
            }
            Extension::Follow => {}
        }
        Ok(())
    }

    /// A record of `batch` has failed its check. Goes back to that record, to take it from another object.
    pub fn handle_damage(&mut self, cx: &mut Context<'_>, batch: &Batch, error: Error) {
        let through = batch.wanted().start;
        self.ready.clear();
        self.ready_size = 0;
        self.selection.from = Some(through);
        self.phase = self.avoid(Damage { key: batch.source().into(), through, error }).unwrap_or_else(Phase::Failed);
        self.step(cx);
    }

    fn avoid(&mut self, damage: Damage) -> Result<Phase> {
        let next = self.next();
        self.damage.retain(|it| it.through >= next);
        // Only the choice of segments heeds the list, so any other source comes up again.
        if self.damage.len() >= DAMAGE_MAX || self.damage.iter().any(|it| it.key == damage.key) {
            return Err(damage.error);
        }
        self.damage.push(damage);
        Ok(self.start())
    }

    /// False if a partial scan stops short of what was asked for, at a point that may not be the log's end.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// The next records, or `None` at the end. After an error, the next call tries again.
    pub fn next_batch(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Batch>>> {
        if let Some(batch) = self.ready.pop_front() {
            let was_full = self.is_full();
            self.ready_size -= batch.size();
            if was_full || self.ready.len() + 1 == READY_BATCHES_MAX {
                self.progress_at = None;
                self.step(cx);
            }
            return Poll::Ready(Ok(Some(batch)));
        }
        match &self.phase {
            Phase::Finished => Poll::Ready(Ok(None)),
            Phase::Failed(error) => {
                let error = error.clone();
                self.watch = ManifestWatch::default();
                self.damage.clear();
                self.phase = self.start();
                self.gaps = Backoff::default();
                self.progress_at = None;
                Poll::Ready(Err(error))
            }
            Phase::Survey(_) | Phase::Load { call: None, .. } => {
                self.step(cx);
                Poll::Pending
            }
            _ => Poll::Pending,
        }
    }

    fn is_full(&self) -> bool {
        self.ready_size >= READY_SIZE_MAX || self.ready.len() >= READY_BATCHES_MAX
    }

    fn next(&self) -> Lsn {
        self.selection.from.unwrap_or(Lsn::FIRST)
    }

    fn deliver(&mut self, cx: &mut Context<'_>, batch: Batch) {
        if let Some(batch) = batch.clip(self.next()..self.selection.until) {
            assert_eq!(batch.wanted().start, self.next(), "batches follow each other");
            self.selection.from = Some(batch.wanted().end);
            self.epoch = batch.epoch();
            self.ready_size += batch.size();
            self.ready.push_back(batch);
            self.gaps.reset();
            self.progress_at = None;
            cx.notify();
        }
    }

    /// Chooses where to go on, given a fresh manifest.
    fn route(&mut self, manifest: Manifest) -> Result<Phase> {
        manifest.check_unsharded()?;
        let next = *self.selection.from.get_or_insert(manifest.trim_lsn);
        if next < manifest.trim_lsn && next < self.selection.until {
            let first = manifest.trim_lsn;
            let message = format!("LSN {next} has been trimmed; the first record is {first}: read from there");
            return Err(ErrorKind::Trimmed.because(message));
        }
        if let Some(closed) = manifest.closed_epoch(self.epoch).filter(|closed| closed.ending.end + 1 < next) {
            let first = closed.ending.end + 1;
            let message = format!("a forced close lost records that were already read: read again from LSN {first}");
            return Err(ErrorKind::Corrupt.because(message));
        }
        if let Some((epoch, until)) = self.unsettled.take_if(|(epoch, _)| !manifest.is_open(*epoch)) {
            self.selection.until =
                until.min(manifest.closed_epoch(epoch).map_or(manifest.end(), |it| it.ending.end + 1));
        }
        self.archived = manifest.archived();
        Ok(if next <= self.archived { self.prefetch(manifest) } else { self.leave_store(manifest) })
    }

    fn prefetch(&self, manifest: Manifest) -> Phase {
        let prefetch = Prefetch::new(&self.log, &manifest, self.next()..self.selection.until, self.damage.clone());
        Phase::Store(manifest, prefetch)
    }

    fn leave_store(&mut self, manifest: Manifest) -> Phase {
        match manifest.epoch_kind() {
            EpochKind::Quorum(open) => self.ask_members(&open.clone(), manifest),
            EpochKind::Bucket { floor } => {
                Phase::Slots(Tailing::new(Slots::new(self.log.clone(), manifest.epoch, floor)))
            }
            EpochKind::Chain => Phase::Links(Links::new(&self.log, &manifest, self.next()..self.selection.until)),
            EpochKind::Closed if !self.is_following() => Phase::Finished,
            EpochKind::Closed if manifest.settings.mode == Mode::Bucket => Phase::AwaitChange,
            EpochKind::Closed => Phase::FindLookouts(manifest, None),
        }
    }

    /// The store lacks a record that it should have, unless the manifest or the listing was out of date.
    fn look_again(&mut self, cx: &mut Context<'_>) -> Result<Phase> {
        if self.gaps.tries() >= GAP_LOOKS_MAX {
            if let Some(damage) = self.damage.iter().find(|it| it.through >= self.next()) {
                return Err(damage.error.clone());
            }
            return Err(ErrorKind::Corrupt.because(format!(
                "LSN {} is missing from the store, which should hold all up to {}: restore the objects under {} from a \
                 backup, or see what is left with `btrlog repair`",
                self.next(),
                self.archived.max(self.next()),
                keys::folder(&self.log.name)
            )));
        }
        let delay = self.gaps.next(Duration::from_millis(2), Duration::from_millis(100), cx.rng);
        Ok(Phase::Load { not_before: cx.now + delay, call: None })
    }

    /// Ready with the next phase, or with `None` to be polled again in this one.
    fn advance(&mut self, cx: &mut Context<'_>, phase: &mut Phase) -> Poll<Result<Option<Phase>>> {
        Poll::Ready(Ok(Some(match phase {
            Phase::Failed(_) | Phase::Finished => return Poll::Pending,
            Phase::Survey(survey) => {
                let extent = ready!(survey.poll(cx))?;
                self.handle_extent(&extent)?;
                self.route(extent.manifest)?
            }
            Phase::Load { not_before, call } => {
                ready!(cx.sleep_until(*not_before));
                let manifest = ready!(cx.manifest(call, &self.log))?;
                self.route(manifest)?
            }
            _ if self.next() >= self.selection.until => Phase::Finished,
            _ if self.is_full() => return Poll::Pending,
            Phase::Store(manifest, prefetch) => match ready!(prefetch.poll(cx, &self.log, manifest))? {
                Fetched::Batches(batches) => {
                    batches.into_iter().for_each(|batch| self.deliver(cx, batch));
                    return Poll::Ready(Ok(None));
                }
                Fetched::Damaged(damage) => self.avoid(damage)?,
                Fetched::Exhausted if self.next() > self.archived => self.leave_store(manifest.clone()),
                Fetched::Exhausted | Fetched::Stale => self.look_again(cx)?,
            },
            Phase::FindLookouts(manifest, call) => {
                let lookouts: Vec<_> = ready!(cx.registry(call))?.candidates().take(LOOKOUTS_MAX).cloned().collect();
                self.await_epoch(lookouts, manifest.clone())
            }
            Phase::Links(links) => match ready!(links.poll(cx))? {
                Fetched::Batches(batches) => {
                    batches.into_iter().for_each(|batch| self.deliver(cx, batch));
                    return Poll::Ready(Ok(None));
                }
                Fetched::Damaged(damage) => self.avoid(damage)?,
                Fetched::Exhausted if self.is_following() => Phase::AwaitChange,
                Fetched::Exhausted | Fetched::Stale => self.look_again(cx)?,
            },
            Phase::AwaitChange => return self.poll_manifest(cx),
            Phase::Slots(tailing) => return self.poll_slots(cx, tailing),
            Phase::Nodes(live) => return self.poll_live(cx, live),
        })))
    }
}

impl Task for Reader {
    fn step(&mut self, cx: &mut Context<'_>) {
        let mut phase = std::mem::replace(&mut self.phase, Phase::Finished);
        while let Poll::Ready(next) = self.advance(cx, &mut phase) {
            if let Some(next) = next.unwrap_or_else(|error| Some(Phase::Failed(error))) {
                phase = next;
            }
            if matches!(phase, Phase::Failed(_) | Phase::Finished) {
                cx.notify();
            }
        }
        self.phase = phase;
    }
}
