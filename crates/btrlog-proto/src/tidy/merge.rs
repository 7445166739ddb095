//! Copying several objects into one. Every close and every early flush leaves a small one.

use std::ops::Range;
use std::task::{Poll, ready};

use bytes::Bytes;

use crate::archive::{Listed, Writes};
use crate::format::keys::LogRef;
use crate::format::segment::{self, Header, Records};
use crate::format::settings::LogSettings;
use crate::limits::OBJECT_SIZE_MAX;
use crate::runtime::{Call, Context, Work};
use crate::store::{Request, Response};
use crate::{ErrorKind, LogId, Result, Time};

const GROUP_COUNTS: std::ops::RangeInclusive<usize> = 8..=64;
/// Objects merge with others of their class, so that a record is copied a few times at most.
const SIZE_CLASSES: [u64; 3] = [16 << 10, 128 << 10, 1 << 20];
/// All of its records are in memory at once.
const GROUP_SIZE_MAX: u64 = 8 << 20;

/// A run of `objects` that is worth merging. They are sorted, and none contains another.
pub(super) fn choose_group(objects: &[Listed], settings: &LogSettings, now: Time) -> Option<Range<usize>> {
    // Retention goes by whole segments, and a merged one is new, so a merge must leave old records alone.
    let size_max = settings.retention.size.map_or(GROUP_SIZE_MAX, |kept| GROUP_SIZE_MAX.min(kept / 4));
    let is_near = |first: &Listed, last: &Listed| {
        let delay = last.segment.time.max(now).since(first.segment.time.max(first.written_at));
        settings.retention.age().is_none_or(|age| delay <= age / 8)
    };
    SIZE_CLASSES.iter().find_map(|class| {
        let (mut group, mut size) = (0..0, 0);
        for (index, object) in objects.iter().enumerate() {
            let is_small = object.records_size() < *class.min(&(settings.segment_size / 4));
            let joins = group.is_empty()
                || object.segment.lsns.start <= objects[index - 1].segment.lsns.end
                    && is_near(&objects[group.start], object);
            if !(is_small && joins && group.len() < *GROUP_COUNTS.end() && size + object.records_size() <= size_max) {
                if GROUP_COUNTS.contains(&group.len()) {
                    break;
                }
                let start = if is_small { index } else { index + 1 };
                group = start..start;
                size = 0;
            }
            if is_small {
                group.end = index + 1;
                size += object.records_size();
            }
        }
        GROUP_COUNTS.contains(&group.len()).then_some(group)
    })
}

/// Checks the records of objects that leave no gap, and puts them together.
fn join(log: LogId, inputs: &[Listed], objects: &[Bytes]) -> Result<Records> {
    let mut joined = Records { log, first: inputs[0].segment.lsns.start, sections: Vec::new() };
    let mut next = joined.first;
    for (input @ Listed { key, segment, .. }, object) in inputs.iter().zip(objects) {
        if inputs.len() > 1
            && Header::parse(object).is_some_and(|it| it.is_intact && it.records_size() > input.records_size())
        {
            let message = format!("object {key} inflates to more than its name says: find out who wrote it");
            return Err(ErrorKind::Corrupt.because(message));
        }
        segment::copy(key, object, log, segment.lsns.clone(), next)?
            .sections
            .into_iter()
            .for_each(|it| joined.push(it));
        next = segment.lsns.end;
    }
    assert_eq!(joined.lsns().end, next, "the inputs leave no gap");
    Ok(joined)
}

#[derive(Debug)]
enum Step {
    Read(Vec<Call>, Vec<Bytes>),
    Join(Work<Result<Records>>),
    Write(Listed),
}

/// Writes the records of `inputs` as one segment. The inputs stay.
#[derive(Debug)]
pub(super) struct Merge {
    log: LogRef,
    inputs: Vec<Listed>,
    writes: Writes,
    step: Step,
}

impl Merge {
    pub fn new(cx: &mut Context<'_>, log: LogRef, settings: &LogSettings, inputs: &[Listed]) -> Merge {
        // A tail comes alone, and has not been listed.
        let size_max = |it: &Listed| if inputs.len() == 1 { OBJECT_SIZE_MAX } else { it.size };
        let calls = inputs.iter().map(|it| cx.issue(Request::Get { key: it.key.clone(), size_max: size_max(it) }));
        Merge {
            log,
            inputs: inputs.into(),
            writes: Writes::new(settings),
            step: Step::Read(calls.collect(), Vec::new()),
        }
    }

    /// `None` if an input has gone, because somebody else is at work.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Listed>>> {
        loop {
            self.step = match &mut self.step {
                Step::Read(calls, objects) => {
                    while let Some(call) = calls.get_mut(objects.len()) {
                        let Response::Object(object) = ready!(cx.poll_call(call))? else {
                            return Poll::Ready(Ok(None));
                        };
                        objects.push(object);
                    }
                    let (log, inputs, objects) = (self.log.id, self.inputs.clone(), std::mem::take(objects));
                    let size = objects.iter().map(segment::work_size).sum();
                    Step::Join(cx.start_work(size, move || join(log, &inputs, &objects)))
                }
                Step::Join(work) => {
                    let records = ready!(cx.poll_work(work))??;
                    let segment = records.key(self.inputs[self.inputs.len() - 1].segment.epoch);
                    // The size is only a bound for the download, should this one be merged in its turn.
                    let size = records.object_size_max();
                    self.writes.add_segment(&self.log, segment.epoch, records);
                    Step::Write(Listed { key: self.log.segment(&segment), size, segment, written_at: cx.clock() })
                }
                Step::Write(output) => return self.writes.poll(cx).map_ok(|()| Some(output.clone())),
            };
        }
    }
}
