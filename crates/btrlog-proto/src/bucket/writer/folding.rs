//! A `bucket` writer's background work: copy its slots' records to segments, move the floor past them in the manifest,
//! and only then have the slots removed.

use std::collections::VecDeque;
use std::task::Poll;

use crate::archive::Writes;
use crate::epoch::{Exit, RETRY_DELAY, Tail};
use crate::format::keys::{self, LogRef};
use crate::format::manifest::{Manifest, Standing};
use crate::format::settings::LogSettings;
use crate::format::slot::Position;
use crate::rules::Rule;
use crate::runtime::{Context, Edit, Event, Update};
use crate::store::Request;
use crate::tidy::Tidier;
use crate::{ErrorKind, Instant, Lsn};

#[derive(Debug)]
pub(super) struct Folding {
    log: LogRef,
    settings: LogSettings,
    /// Where each confirmed slot ends, as long as segments lack any of its records.
    boundaries: VecDeque<Position>,
    /// The upload that is under way, with the last record that it covers.
    upload: Option<(Writes, Lsn)>,
    upload_at: Instant,
    /// Segments hold the records of all slots before this one.
    folded: Position,
    /// The floor that the manifest has.
    recorded: Position,
    update: Option<(Update<Manifest>, Position)>,
    update_at: Instant,
}

impl Folding {
    pub fn new(log: LogRef, settings: LogSettings, first: Position) -> Folding {
        Folding {
            log,
            settings,
            boundaries: VecDeque::new(),
            upload: None,
            upload_at: Instant(0),
            folded: first,
            recorded: first,
            update: None,
            update_at: Instant(0),
        }
    }

    pub fn handle_confirmed(&mut self, next: Position) {
        self.boundaries.push_back(next);
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, tail: &mut Tail, tidier: &mut Tidier) -> Option<Exit> {
        while self.upload(cx, tail) {}
        while self.folded != self.recorded && cx.sleep_until(self.update_at).is_ready() {
            let (update, floor) = self.update.get_or_insert_with(|| (Update::default(), self.folded));
            let floor = *floor;
            assert!(floor.lsn <= tail.floor + 1, "the floor passes only slots whose records are in segments");
            let is_open =
                |manifest: &Manifest| manifest.standing(tail.stamp.epoch, tail.nonce, tail.commit) == Standing::Open;
            let edit = |manifest| {
                let manifest = self.log.check(manifest)?;
                let is_behind = is_open(&manifest) && manifest.floor.is_some_and(|it| it.slot < floor.slot);
                Ok(if is_behind {
                    Edit::Write(Manifest { floor: Some(floor), time: manifest.time.max(tail.time), ..manifest })
                } else {
                    Edit::Keep(manifest)
                })
            };
            match update.poll(cx, &keys::manifest(&self.log.name), edit) {
                Poll::Pending => break,
                Poll::Ready(Ok(manifest)) if is_open(&manifest) => {
                    self.recorded = floor;
                    tidier.request();
                }
                // A manifest that is gone or damaged will not find the slots, so no more are acknowledged.
                Poll::Ready(Err(error)) if !matches!(error.kind, ErrorKind::NotFound | ErrorKind::Corrupt) => {
                    cx.report(Event::HousekeepingFailed { log: self.log.name.clone(), error });
                }
                Poll::Ready(_) => return Some(Exit::Sealed),
            }
            self.update = None;
            self.update_at = cx.now + cx.settings.floor_interval;
        }
        None
    }

    /// Returns true if an upload has ended, so that the next may be due.
    fn upload(&mut self, cx: &mut Context<'_>, tail: &mut Tail) -> bool {
        if self.upload.is_none() {
            let ends = std::iter::successors(tail.records.segment_end(tail.floor + 1), |&end| {
                tail.records.segment_end(end + 1)
            });
            let full = ends.take_while(|&end| end <= tail.commit).last();
            // A takeover reads every slot above the floor, so a slow log is folded before its segment is full.
            let is_long = self.boundaries.len() >= cx.settings.fold_commits;
            let Some(last) =
                full.or(is_long.then_some(tail.commit)).filter(|_| cx.sleep_until(self.upload_at).is_ready())
            else {
                return false;
            };
            let mut writes = Writes::new(&self.settings);
            writes.add_segments(&self.log, tail.stamp.epoch, &tail.records, tail.floor + 1..last + 1);
            self.upload = Some((writes, last));
        }
        let Some((writes, last)) = &mut self.upload else { return false };
        match writes.poll(cx) {
            Poll::Pending => return false,
            Poll::Ready(Err(error)) => {
                cx.report(Event::HousekeepingFailed { log: self.log.name.clone(), error });
                self.upload_at = cx.now + RETRY_DELAY;
            }
            Poll::Ready(Ok(())) => {
                tail.floor = *last;
                tail.shrink(cx.pool, cx.settings.tail_size);
                for boundary in self.boundaries.drain(..self.boundaries.partition_point(|it| it.lsn <= *last + 1)) {
                    if !Rule::FloorBeforeDelete.holds() {
                        cx.issue(Request::Delete { key: self.log.slot(tail.stamp.epoch, boundary.slot - 1) });
                    }
                    self.folded = boundary;
                }
            }
        }
        self.upload = None;
        true
    }
}
