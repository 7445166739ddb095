//! Dropping old records.

use std::task::{Poll, ready};
use std::time::Duration;

use crate::format::keys::{self, LogRef};
use crate::format::manifest::Manifest;
use crate::reader::{Demand, Extension, Extent, Reader, Selection, Survey, Watermark};
use crate::rules::Rule;
use crate::runtime::{Context, Edit, Machine, Task, Update};
use crate::tidy::Tidy;
use crate::writer::Ownership;
use crate::{ErrorKind, Instant, Lsn, Result, Time};

/// A writer in another process may have committed a moment before the nodes hear of it.
const WATERMARK_PATIENCE: Duration = Duration::from_millis(250);
/// Each look for the start of a batch goes back this many times as far as the last.
const LOOK_GROWTH: u64 = 32;

/// Where a trim is to end, and the time of the last record before that.
#[derive(Clone, Copy, Debug)]
struct Cut {
    before: Lsn,
    time: Time,
}

/// Reads backwards from an LSN to the end of a batch, so that no trim leaves a part of one.
#[derive(Debug)]
struct FindCut {
    seen: Watermark,
    trim_lsn: Lsn,
    wanted: Lsn,
    /// Where the current look began.
    from: Lsn,
    reader: Option<Reader>,
    found: Option<Cut>,
}

impl FindCut {
    fn poll(&mut self, cx: &mut Context<'_>, log: &LogRef) -> Poll<Result<Cut>> {
        loop {
            let Some(reader) = &mut self.reader else {
                if self.found.is_some() || self.from <= self.trim_lsn {
                    return Poll::Ready(Ok(self.found.unwrap_or(Cut { before: self.trim_lsn, time: Time::NONE })));
                }
                let until = self.from;
                self.from = (until - (LOOK_GROWTH * (self.wanted.0 - until.0)).max(1)).max(self.trim_lsn);
                let selection = Selection { from: Some(self.from), until, extension: Extension::Whole };
                self.reader = Some(Reader::new(log.clone(), selection, Some(self.seen)));
                continue;
            };
            reader.step(cx);
            let Some(mut batch) = ready!(reader.next_batch(cx))? else {
                self.reader = None;
                continue;
            };
            while let Some((lsn, record)) = batch.next_record()? {
                if !record.marks().has_next || !Rule::TrimEndsBatch.holds() {
                    self.found = Some(Cut { before: lsn + 1, time: record.content().time });
                }
            }
        }
    }
}

#[derive(Debug)]
enum Step {
    Survey(Instant, Survey),
    FindCut(FindCut),
    Swap(Watermark, Cut, Update<Manifest>),
    Sweep(Lsn, Tidy),
}

/// Trims the whole batches below an LSN, as far as holds allow, and returns the first record that is left.
#[derive(Debug)]
pub struct Trim {
    log: LogRef,
    before: Lsn,
    known: Option<Watermark>,
    writer: Option<Ownership>,
    has_waited: bool,
    step: Step,
}

impl Trim {
    pub fn new(log: LogRef, before: Lsn, known: Option<Watermark>) -> Trim {
        let step = Step::Survey(Instant(0), Survey::new(log.clone(), known, Demand::Through(before - 1)));
        Trim { log, before, known, writer: None, has_waited: false, step }
    }

    /// Makes it fail, and trim nothing, unless the log is still this writer's.
    pub fn by(self, writer: Option<Ownership>) -> Trim {
        Trim { writer: writer.filter(|_| Rule::FencedWriterCannotTrim.holds()), ..self }
    }

    fn survey(&self, not_before: Instant) -> Step {
        Step::Survey(not_before, Survey::new(self.log.clone(), self.known, Demand::Through(self.before - 1)))
    }

    fn plan(&mut self, cx: &Context<'_>, extent: Extent) -> Result<Step> {
        let manifest = &extent.manifest;
        manifest.check_unsharded()?;
        self.writer.map_or(Ok(()), |writer| writer.check(manifest))?;
        let (before, commit) = (self.before, extent.committed);
        if before <= commit + 1 {
            let (seen, wanted) = (Watermark { epoch: manifest.epoch, commit }, before.min(manifest.first_held()));
            // The manifest knows enough about the end of its closed epochs, and about that of a chain.
            let found = (wanted == manifest.end()).then_some(Cut { before: wanted, time: Time::NONE });
            let trim_lsn = manifest.trim_lsn;
            return Ok(Step::FindCut(FindCut { seen, trim_lsn, wanted, from: wanted, reader: None, found }));
        }
        if !extent.is_complete() && !std::mem::replace(&mut self.has_waited, true) {
            return Ok(self.survey(cx.now + WATERMARK_PATIENCE));
        }
        let kind = if extent.is_complete() { ErrorKind::Invalid } else { ErrorKind::Unavailable };
        Err(kind.because(format!(
            "cannot trim before LSN {before}, since the last record known to be committed is {commit}: trim before {} at \
             most",
            commit + 1
        )))
    }
}

impl Machine for Trim {
    type Output = Lsn;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Lsn>> {
        loop {
            self.step = match &mut self.step {
                Step::Survey(not_before, survey) => {
                    ready!(cx.sleep_until(*not_before));
                    let extent = ready!(survey.poll(cx))?;
                    self.plan(cx, extent)?
                }
                Step::FindCut(find) => match ready!(find.poll(cx, &self.log)) {
                    Ok(cut) => Step::Swap(find.seen, cut, Update::default()),
                    // A trim is how a log gets past records that cannot be read.
                    Err(error) if matches!(error.kind, ErrorKind::Corrupt | ErrorKind::Other) && !error.is_outage() => {
                        Step::Swap(find.seen, Cut { before: find.wanted, time: Time::NONE }, Update::default())
                    }
                    Err(error) if error.kind == ErrorKind::Trimmed => self.survey(cx.now),
                    Err(error) => return Poll::Ready(Err(error)),
                },
                Step::Swap(seen, cut, update) => {
                    let edit = |manifest| {
                        let mut manifest = self.log.check(manifest)?;
                        self.writer.map_or(Ok(()), |writer| writer.check(&manifest))?;
                        // A forced close may have ended the epoch below the watermark that we saw.
                        let end = manifest.closed_epoch(seen.epoch).map_or(seen.commit, |closed| closed.ending.end);
                        let is_trimmed = manifest.trim(cut.before.min(end + 1), cut.time);
                        Ok(if is_trimmed { Edit::Write(manifest) } else { Edit::Keep(manifest) })
                    };
                    let manifest = ready!(update.poll(cx, &keys::manifest(&self.log.name), edit))?;
                    // A hold that was placed meanwhile may lie within a batch.
                    match manifest.trim_lsn < cut.before && manifest.first_held() < cut.before {
                        true => self.survey(cx.now),
                        false => Step::Sweep(manifest.trim_lsn, Tidy::sweep(self.log.name.clone())),
                    }
                }
                Step::Sweep(first, sweep) => return sweep.poll(cx).map_ok(|_| *first),
            };
        }
    }
}
