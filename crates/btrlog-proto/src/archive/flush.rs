//! A node's upload of committed records.

use std::task::{Poll, ready};

use super::{Coverage, Writes};
use crate::format::keys::LogRef;
use crate::format::manifest::{OpenEpoch, Standing};
use crate::format::settings::LogSettings;
use crate::rules::Rule;
use crate::runtime::{Call, Context, Machine};
use crate::{Epoch, Lsn, Nonce, RangeSet, RecordBuffer, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Flushed {
    /// The store has everything up to `floor`, or it was trimmed.
    Archived {
        floor: Lsn,
        has_created: bool,
    },
    NotOpen,
}

#[derive(Debug)]
enum Step {
    Load(Option<Call>),
    List(Coverage),
    Plan(RangeSet<Lsn>),
    Write(Writes, Lsn),
}

#[derive(Debug)]
pub(crate) struct Flush {
    log: LogRef,
    epoch: Epoch,
    nonce: Nonce,
    records: RecordBuffer,
    floor: Lsn,
    through: Lsn,
    lists: bool,
    /// The log's, once its manifest has been read.
    settings: LogSettings,
    step: Step,
}

impl Flush {
    /// Uploads what `records` holds above `floor` and up to `through`, which must be committed. With `lists`, it
    /// skips what the store has.
    pub fn new(log: LogRef, open: &OpenEpoch, records: RecordBuffer, floor: Lsn, through: Lsn, lists: bool) -> Flush {
        let (settings, step) = (LogSettings::DEFAULT, Step::Load(None));
        Flush { log, epoch: open.epoch, nonce: open.nonce, records, floor, through, lists, settings, step }
    }
}

impl Machine for Flush {
    type Output = Flushed;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Flushed>> {
        loop {
            self.step = match &mut self.step {
                // A segment's key has only the number of its epoch, so the store must be one that has this very epoch open.
                Step::Load(call) => match ready!(cx.load_existing(call, &self.log))? {
                    Some(manifest) if manifest.standing(self.epoch, self.nonce, Lsn(0)) == Standing::Open => {
                        self.floor = self.floor.max(manifest.trim_lsn - 1);
                        self.settings = manifest.settings;
                        match self.lists {
                            true => Step::List(Coverage::new(&self.log, self.epoch, self.floor + 1)),
                            false => Step::Plan(RangeSet::default()),
                        }
                    }
                    _ => return Poll::Ready(Ok(Flushed::NotOpen)),
                },
                Step::List(coverage) => Step::Plan(ready!(coverage.poll(cx))?),
                Step::Plan(covered) => {
                    let mut writes = Writes::new(&self.settings);
                    let end = self.through + 1;
                    for gap in covered.gaps(self.floor + 1..end).collect::<Vec<_>>() {
                        // Any member may take a segment's end for a floor. A batch commits only once some have it whole.
                        let runs: Vec<_> = match Rule::FlushEndsBatch.holds() {
                            true => self.records.whole_batches(gap).collect(),
                            false => self
                                .records
                                .held()
                                .ranges()
                                .iter()
                                .map(|it| it.start.max(gap.start)..it.end.min(gap.end))
                                .collect(),
                        };
                        for lsns in runs {
                            writes.add_segments(&self.log, self.epoch, &self.records, lsns.clone());
                            covered.insert(lsns);
                        }
                    }
                    if !Rule::FloorHasNoGap.holds() {
                        covered.insert(self.floor..end);
                    }
                    self.records = RecordBuffer::default();
                    Step::Write(writes, covered.first_missing(self.floor + 1) - 1)
                }
                Step::Write(writes, floor) => {
                    ready!(writes.poll(cx))?;
                    return Poll::Ready(Ok(Flushed::Archived { floor: *floor, has_created: writes.created() > 0 }));
                }
            };
        }
    }
}
