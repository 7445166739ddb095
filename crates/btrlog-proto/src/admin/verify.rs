//! Checking every object of a log, and that objects and nodes together leave no gap.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::{Poll, ready};

use crate::archive::{Listed, Listing};
use crate::format::keys::LogRef;
use crate::format::segment;
use crate::reader::{Demand, Extension, Extent, Reader, Selection, Survey};
use crate::runtime::{Call, Context, Machine, Task, Work};
use crate::store::{Request, Response};
use crate::{ErrorKind, Lsn, RangeSet, Result};

const DOWNLOADS_MAX: usize = 4;
/// Further problems are only counted.
const PROBLEMS_MAX: usize = 100;

#[derive(Clone, Debug, Default)]
pub struct Verified {
    /// The records that were checked.
    pub lsns: Range<Lsn>,
    pub objects: u64,

    /// The records that each concerns, and what is wrong with them.
    pub problems: Vec<(Range<Lsn>, String)>,
    pub problem_count: u64,
}

#[derive(Debug)]
pub struct Verify {
    log: LogRef,
    survey: Survey,
    extent: Option<(Extent, Listing)>,
    unread: VecDeque<Listed>,
    downloads: VecDeque<(Listed, Call)>,
    /// The check of the object that has been read last, with its records.
    check: Option<(Range<Lsn>, Work<Result<()>>)>,
    /// Intact, or reported as damaged.
    accounted: RangeSet<Lsn>,
    /// Reads what no listed object held: the nodes' part, and whatever was merged meanwhile.
    reader: Option<(Range<Lsn>, Reader)>,
    verified: Verified,
}

impl Verify {
    pub fn new(log: LogRef) -> Verify {
        Verify {
            survey: Survey::new(log.clone(), None, Demand::Through(Lsn::MAX)),
            log,
            extent: None,
            unread: Default::default(),
            downloads: Default::default(),
            check: None,
            accounted: Default::default(),
            reader: None,
            verified: Default::default(),
        }
    }

    fn report(&mut self, lsns: Range<Lsn>, problem: String) {
        self.verified.problem_count += 1;
        if self.verified.problems.len() < PROBLEMS_MAX {
            self.verified.problems.push((lsns, problem));
        }
    }

    fn check_objects(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        loop {
            if let Some((lsns, work)) = &mut self.check {
                let (lsns, checked) = (lsns.clone(), ready!(cx.poll_work(work))?);
                self.check = None;
                match checked {
                    // Such as a newer format, where restoring or trimming would throw away intact records.
                    Err(error) if error.kind != ErrorKind::Corrupt => return Poll::Ready(Err(error)),
                    Err(error) => self.report(lsns, error.message),
                    Ok(()) => {}
                }
            }
            let Some((extent, listing)) = &mut self.extent else {
                let extent = ready!(self.survey.poll(cx))?;
                let first = extent.manifest.trim_lsn;
                self.verified.lsns = first..extent.bound.unwrap_or_default().max(extent.committed) + 1;
                self.unread.extend(extent.manifest.tails().map(|tail| Listed::tail(&self.log, tail)));
                self.extent = Some((extent, Listing::new(&self.log, first)));
                continue;
            };
            if self.unread.is_empty() && !listing.is_done() {
                self.unread.extend(ready!(listing.poll_page(cx))?);
            }
            for object in self.unread.drain(..self.unread.len().min(DOWNLOADS_MAX - self.downloads.len())) {
                let call = cx.issue(Request::get(object.key.clone())).awaiting(object.size * DOWNLOADS_MAX as u64);
                self.downloads.push_back((object, call));
            }
            let Some((object, call)) = self.downloads.front_mut() else { return Poll::Ready(Ok(())) };
            if let Response::Object(bytes) = ready!(cx.poll_call(call))? {
                let (key, log, lsns) = (object.key.clone(), self.log.id, object.segment.lsns.clone());
                let work = cx.start_work(segment::work_size(&bytes), move || segment::check(&key, &bytes, log, lsns));
                self.check = Some((object.segment.lsns.clone(), work));
                self.verified.objects += 1;
                self.accounted.insert(extent.manifest.clip(&object.segment));
            }
            self.downloads.pop_front();
        }
    }
}

impl Machine for Verify {
    type Output = Verified;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Verified>> {
        ready!(self.check_objects(cx))?;
        loop {
            let Some((rest, reader)) = &mut self.reader else {
                let Some(Range { start: from, end: until }) = self.accounted.gaps(self.verified.lsns.clone()).next()
                else {
                    return Poll::Ready(Ok(self.verified.clone()));
                };
                self.accounted.insert(from..until);
                let selection = Selection { from: Some(from), until, extension: Extension::Whole };
                self.reader = Some((from..until, Reader::new(self.log.clone(), selection, None)));
                continue;
            };
            reader.step(cx);
            let checked = ready!(reader.next_batch(cx)).and_then(|batch| batch.map(|it| it.into_section()).transpose());
            let (rest, error) = match checked {
                Ok(Some(section)) => {
                    rest.start = rest.start + section.count;
                    continue;
                }
                Ok(None) => {
                    // The last records were never committed.
                    if !rest.is_empty() {
                        self.verified.lsns.end = self.verified.lsns.end.min(rest.start);
                    }
                    (rest.clone(), None)
                }
                Err(error) => (rest.clone(), Some(error)),
            };
            self.reader = None;
            match error {
                Some(error) if error.kind == ErrorKind::Corrupt => self.report(rest, error.message),
                // Trimmed while we were checking.
                Some(error) if error.kind != ErrorKind::Trimmed => return Poll::Ready(Err(error)),
                _ => {}
            }
        }
    }
}
