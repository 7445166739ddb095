//! Finding a log's first record at or after a time.
//!
//! A segment's key has the time of its last record, so one listing rules out up to a thousand. Where to list is guessed
//! from the times seen so far. The segment's index then gives the block, and a reader the record.

use std::ops::Range;
use std::task::{Poll, ready};

use crate::archive::{Listed, Listing, Object, ReadIndex};
use crate::format::keys::LogRef;
use crate::format::manifest::Manifest;
use crate::reader::{Demand, Extension, Reader, Selection, Survey, Watermark};
use crate::runtime::{Context, Machine, Task};
use crate::{ErrorKind, Lsn, Result, Time};

/// A search starts again if a trim overtakes it, this many times at most.
const RESTARTS_MAX: u32 = 8;

/// The part of the archive that may have the record.
#[derive(Debug)]
struct Search {
    manifest: Manifest,
    /// All records below this LSN are too early, and the last of them has this time.
    low: (Lsn, Time),
    /// No segment that ends at this LSN or later is too early. It has about this time.
    high: (Lsn, Time),
    /// About how many records one listing covers.
    page: u64,
    /// The last guess has ruled out less than half, so the next one is the middle.
    is_off: bool,
    /// The listing that is under way, and where it begins.
    listing: Option<(Lsn, Listing)>,
}

impl Search {
    fn guess(&self, time: Time) -> Lsn {
        let ((low, low_time), (high, high_time)) = (self.low, self.high);
        let width = high.0.saturating_sub(low.0);
        if width <= self.page {
            return low;
        }
        let share = match low_time < time && time < high_time && low_time != Time::NONE && !self.is_off {
            true => (time.0 - low_time.0) as f64 / (high_time.0 - low_time.0) as f64,
            false => 0.5,
        };
        low + ((width as f64 * share) as u64).min(width).saturating_sub(self.page / 2)
    }

    /// Ready with the first segment that is not too early, if there is one.
    fn poll(&mut self, cx: &mut Context<'_>, log: &LogRef, time: Time) -> Poll<Result<Option<Listed>>> {
        loop {
            let guess = self.guess(time);
            let (from, listing) = self.listing.get_or_insert_with(|| (guess, Listing::new(log, guess).in_full_pages()));
            let mut page = ready!(listing.poll_page(cx))?;
            page.retain(|listed| self.manifest.has_whole(&listed.segment));
            let (from, is_last) = (*from, listing.is_done());
            if page.is_empty() && !is_last {
                continue;
            }
            let width = self.high.0.0.saturating_sub(self.low.0.0);
            let (early, late) = page.split_at(page.iter().take_while(|it| it.segment.time < time).count());
            if let Some((first, last)) = early.first().zip(early.last()) {
                self.page = last.segment.lsns.end.0 - first.segment.lsns.start.0;
                self.low = (last.segment.lsns.end, last.segment.time);
            }
            if from <= self.low.0 && (is_last || !late.is_empty()) {
                return Poll::Ready(Ok(late.first().cloned()));
            }
            if early.is_empty() {
                self.high = (from, late.first().map_or(self.high.1, |it| it.segment.time));
            }
            self.is_off =
                !self.is_off && from > self.manifest.trim_lsn && self.high.0.0.saturating_sub(self.low.0.0) > width / 2;
            self.listing = None;
        }
    }
}

#[derive(Debug)]
enum Step {
    Survey(Survey),
    Search(Search),
    /// It has the record from which to read if the index is no help.
    Index(Lsn, Object, ReadIndex),
    /// It has the records that are left to read.
    Read(Range<Lsn>, Reader),
}

/// Returns that record's LSN. If there is none, it returns the LSN after the log's last record.
#[derive(Debug)]
pub struct Seek {
    log: LogRef,
    time: Time,
    known: Option<Watermark>,
    step: Step,
    restarts: u32,
}

impl Seek {
    /// `known` is the watermark of a writer in this process.
    pub fn new(log: LogRef, time: Time, known: Option<Watermark>) -> Seek {
        let step = Step::Survey(Survey::new(log.clone(), known, Demand::Anything));
        // Records without a time are before any time.
        Seek { log, time: time.max(Time::FIRST), known, step, restarts: 0 }
    }

    fn read(&self, lsns: Range<Lsn>) -> Step {
        let selection = Selection { from: Some(lsns.start), until: lsns.end, extension: Extension::Whole };
        Step::Read(lsns, Reader::new(self.log.clone(), selection, self.known))
    }
}

impl Machine for Seek {
    type Output = Lsn;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Lsn>> {
        loop {
            self.step = match &mut self.step {
                Step::Survey(survey) => {
                    let extent = ready!(survey.poll(cx))?;
                    let manifest = extent.manifest;
                    manifest.check_unsharded()?;
                    let last_time = if manifest.open.is_some() { cx.clock() } else { manifest.time };
                    let (low, high) = ((manifest.trim_lsn, Time::NONE), (extent.archived + 1, last_time));
                    Step::Search(Search { manifest, low, high, page: u64::MAX, is_off: false, listing: None })
                }
                Step::Search(search) => {
                    let found = ready!(search.poll(cx, &self.log, self.time))?.map(Object::from);
                    let low = search.low.0;
                    let index = found.as_ref().filter(|it| it.lsns.start <= low).and_then(|it| ReadIndex::new(cx, it));
                    match index.zip(found.clone()) {
                        Some((index, object)) => Step::Index(low, object, index),
                        None => self.read(low..found.map_or(Lsn::MAX, |it| it.lsns.end)),
                    }
                }
                Step::Index(low, object, index) => {
                    // A reader gets past an object that is damaged or gone, or else says why it cannot.
                    let blocks =
                        ready!(index.poll(cx, self.log.id, object)).ok().flatten().into_iter().flat_map(|it| it.blocks);
                    let block = blocks.into_iter().find(|block| block.time >= self.time && block.lsns.end > *low);
                    let lsns = block.map_or(*low..object.lsns.end, |block| block.lsns.start.max(*low)..block.lsns.end);
                    self.read(lsns)
                }
                Step::Read(rest, reader) => {
                    reader.step(cx);
                    match ready!(reader.next_batch(cx)) {
                        Ok(Some(mut batch)) => {
                            rest.start = batch.wanted().end;
                            while let Some((lsn, record)) = batch.next_record()? {
                                if record.content().time >= self.time {
                                    return Poll::Ready(Ok(lsn));
                                }
                            }
                            continue;
                        }
                        Ok(None) => return Poll::Ready(Ok(rest.start)),
                        Err(error) if error.kind == ErrorKind::Trimmed && self.restarts < RESTARTS_MAX => {
                            self.restarts += 1;
                            Step::Survey(Survey::new(self.log.clone(), self.known, Demand::Anything))
                        }
                        Err(error) => return Poll::Ready(Err(error)),
                    }
                }
            };
        }
    }
}
