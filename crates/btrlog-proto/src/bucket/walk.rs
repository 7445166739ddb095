//! Ending a `bucket` epoch: walk its slots, seal the first empty one, and copy the records before it to segments.
//!
//! The result holds only for the version of the manifest that gave the starting point. If the floor has moved since,
//! the empty slot may be one that was folded and removed.

use std::task::{Poll, ready};

use super::{Found, Slots};
use crate::archive::Writes;
use crate::epoch::OwnEnding;
use crate::format::keys::LogRef;
use crate::format::manifest::Ending;
use crate::format::record::{Run, Stamp};
use crate::format::segment::Batch;
use crate::format::settings::LogSettings;
use crate::format::slot::{self, Position, SLOT_MAX};
use crate::rules::Rule;
use crate::runtime::{Call, Context};
use crate::store::{Request, Response};
use crate::{Epoch, ErrorKind, Lsn, Pool, RecordBuffer, Result};

/// A walk this long may be chasing a writer that is faster than it.
const CHASE_SLOTS: u64 = 256;
/// Reading pauses while this much waits for the store.
const UPLOAD_BACKLOG_MAX: usize = 64 << 20;

/// A seal that is planted ahead of a busy writer, twice as far each time, until one sticks. Only the lowest counts.
#[derive(Debug)]
enum SealAhead {
    Unneeded,
    Due,
    Planting(Call),
    Standing,
}

#[derive(Debug)]
pub(crate) struct Walk {
    log: LogRef,
    slots: Slots,
    first_slot: u64,
    /// The last of the consecutive, intact records so far.
    end: Lsn,
    /// The records that have not been handed to `writes`.
    records: RecordBuffer,
    pub writes: Writes,
    seal: Option<Call>,
    seal_ahead: SealAhead,
    distance: u64,
    is_by_writer: bool,
    force: bool,
    has_met_damage: bool,
    is_sealed: bool,
}

impl Walk {
    pub fn new(log: LogRef, settings: &LogSettings, epoch: Epoch, from: Position, force: bool) -> Walk {
        Walk {
            slots: Slots::new(log.clone(), epoch, from),
            log,
            first_slot: from.slot,
            end: from.lsn - 1,
            records: RecordBuffer::default(),
            writes: Writes::new(settings),
            seal: None,
            seal_ahead: SealAhead::Unneeded,
            distance: 4 * settings.puts_in_flight as u64,
            is_by_writer: false,
            force,
            has_met_damage: false,
            is_sealed: false,
        }
    }

    /// The walk of the epoch's writer, which starts at the first slot that it has not seen confirmed.
    pub fn own(cx: &mut Context<'_>, log: LogRef, settings: &LogSettings, own: OwnEnding, slot: u64) -> Walk {
        let mut walk = Walk::new(log, settings, own.epoch, Position { slot, lsn: own.unarchived.end }, false);
        walk.is_by_writer = true;
        walk.records = own.records;
        walk.records.split_off(walk.end);
        walk.records.evict_through(own.unarchived.start - 1);
        walk.seal = Some(walk.plant(cx, slot));
        walk.seal_ahead = SealAhead::Standing;
        walk
    }

    /// An earlier walk was overtaken, so the writer is stopped first.
    pub fn urgently(self) -> Walk {
        Walk { seal_ahead: SealAhead::Due, ..self }
    }

    pub fn is_by_writer(&self) -> bool {
        self.is_by_writer
    }

    fn stamp(&self) -> Stamp {
        Stamp { log: self.log.id, epoch: self.slots.epoch() }
    }

    fn plant(&self, cx: &mut Context<'_>, slot: u64) -> Call {
        let key = self.log.slot(self.slots.epoch(), slot);
        cx.issue(Request::Create { key, body: vec![slot::seal(self.stamp(), slot)] })
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Ending>> {
        while !self.is_sealed {
            self.poll_seal_ahead(cx)?;
            let _ = self.writes.poll(cx)?;
            if self.writes.size() > UPLOAD_BACKLOG_MAX {
                return Poll::Pending;
            }
            self.is_sealed = ready!(self.step(cx))?;
            let full =
                std::iter::successors(self.records.segment_end(Lsn(0)), |&end| self.records.segment_end(end + 1));
            if let Some(last) = if self.is_sealed { Some(self.end) } else { full.last() } {
                self.writes.add_segments(&self.log, self.slots.epoch(), &self.records, Lsn::FIRST..last + 1);
                self.records.evict_through(last);
            }
        }
        ready!(self.writes.poll(cx))?;
        Poll::Ready(Ok(Ending { end: self.end, tail: None, forced: self.has_met_damage }))
    }

    /// Ready with whether the walk has reached a seal.
    fn step(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        if let Some(call) = &mut self.seal {
            let is_ours = ready!(cx.poll_call(call))? == Response::Created;
            self.seal = None;
            if !is_ours {
                self.ask_for_seal_ahead();
            } else if !Rule::WalkStopsAtGap.holds() && self.slots.at().lsn == self.end + 1 && self.distance > 1 {
                self.distance = 1;
                self.slots.skip();
                return Poll::Ready(Ok(false));
            }
            return Poll::Ready(Ok(is_ours));
        }
        let slot = self.slots.at().slot;
        let outcome = match ready!(self.slots.poll(cx)) {
            Ok(Found::Records(batch)) => self.keep(batch),
            Ok(Found::Nothing) if Rule::TakeoverSeals.holds() => {
                self.seal = Some(self.plant(cx, slot));
                Ok(())
            }
            Ok(Found::Seal | Found::Nothing) => return Poll::Ready(Ok(true)),
            Err(error) => Err(error),
        };
        match outcome {
            // The walk goes on, because only a seal stops the writer.
            Err(error) if self.force && error.kind == ErrorKind::Corrupt => {
                self.has_met_damage = true;
                if self.slots.at().slot == slot {
                    self.slots.skip();
                }
            }
            outcome => outcome?,
        }
        if slot - self.first_slot >= CHASE_SLOTS {
            self.ask_for_seal_ahead();
        }
        Poll::Ready(Ok(false))
    }

    fn keep(&mut self, batch: Batch) -> Result<()> {
        let first = batch.wanted().start;
        let section = batch.into_section()?;
        if !self.has_met_damage {
            self.records.insert(&mut Pool::default(), Run { first, count: section.count, bytes: &section.parts[0] });
            self.end = first + section.count - 1;
        }
        Ok(())
    }

    fn ask_for_seal_ahead(&mut self) {
        if matches!(self.seal_ahead, SealAhead::Unneeded) {
            self.seal_ahead = SealAhead::Due;
        }
    }

    fn poll_seal_ahead(&mut self, cx: &mut Context<'_>) -> Result<()> {
        loop {
            self.seal_ahead = match &mut self.seal_ahead {
                SealAhead::Due => {
                    SealAhead::Planting(self.plant(cx, (self.slots.at().slot + self.distance).min(SLOT_MAX)))
                }
                SealAhead::Planting(call) => match cx.poll_call(call)? {
                    Poll::Ready(Response::Created) => SealAhead::Standing,
                    Poll::Ready(_) => {
                        self.distance = (2 * self.distance).min(SLOT_MAX);
                        SealAhead::Due
                    }
                    Poll::Pending => return Ok(()),
                },
                SealAhead::Unneeded | SealAhead::Standing => return Ok(()),
            };
        }
    }
}
