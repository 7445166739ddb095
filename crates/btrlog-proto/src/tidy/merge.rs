//! Copying several objects into one. Every close and every early flush leaves a small one.

use std::ops::Range;
use std::task::{Poll, ready};

use crate::archive::{Listed, OBJECT_SIZE_MAX, Writes};
use crate::format::keys::{LogRef, SegmentKey};
use crate::format::segment::{self, Section};
use crate::runtime::{Call, Context};
use crate::store::{Request, Response};
use crate::{Lsn, Result};

const GROUP_COUNTS: std::ops::RangeInclusive<usize> = 8..=64;
/// Objects merge with others of their class, so that a record is copied a few times at most.
const SIZE_CLASSES: [u64; 3] = [16 << 10, 128 << 10, 1 << 20];
/// Its checksums are verified on a thread that also serves appends.
const GROUP_SIZE_MAX: u64 = 8 << 20;

/// A run of `objects` that is worth merging. They are sorted, and none contains another.
pub(super) fn choose_group(objects: &[Listed], segment_size: u64) -> Option<Range<usize>> {
    SIZE_CLASSES.iter().find_map(|class| {
        let (mut group, mut size) = (0..0, 0);
        for (index, object) in objects.iter().enumerate() {
            let is_small = object.size < *class.min(&(segment_size / 4));
            let joins = group.is_empty() || object.segment.lsns.start <= objects[index - 1].segment.lsns.end;
            if !(is_small && joins && group.len() < *GROUP_COUNTS.end() && size + object.size <= GROUP_SIZE_MAX) {
                if GROUP_COUNTS.contains(&group.len()) {
                    break;
                }
                let start = if is_small { index } else { index + 1 };
                group = start..start;
                size = 0;
            }
            if is_small {
                group.end = index + 1;
                size += object.size;
            }
        }
        GROUP_COUNTS.contains(&group.len()).then_some(group)
    })
}

/// Writes the records of `inputs` as one segment. The inputs stay.
#[derive(Debug)]
pub(super) struct Merge {
    log: LogRef,
    inputs: std::collections::VecDeque<(Listed, Call)>,
    output: SegmentKey,
    next: Lsn,
    sections: Vec<Section>,
    write: Option<(Writes, Listed)>,
}

impl Merge {
    pub fn new(cx: &mut Context<'_>, log: LogRef, inputs: &[Listed]) -> Merge {
        let next = inputs[0].segment.lsns.start;
        let last = &inputs[inputs.len() - 1].segment;
        let output = SegmentKey { lsns: next..last.lsns.end, epoch: last.epoch };
        // A tail comes alone, and has not been listed.
        let size_max = |it: &Listed| if inputs.len() == 1 { OBJECT_SIZE_MAX } else { it.size };
        let read = |it: &Listed| (it.clone(), cx.issue(Request::Get { key: it.key.clone(), size_max: size_max(it) }));
        let inputs = inputs.iter().map(read).collect();
        Merge { log, inputs, output, next, sections: Vec::new(), write: None }
    }

    /// `None` if an input has gone, because somebody else is at work.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Listed>>> {
        while let Some((input, call)) = self.inputs.front_mut() {
            let Response::Object(bytes) = ready!(cx.poll_call(call))? else { return Poll::Ready(Ok(None)) };
            for batch in segment::decode(&input.key, &bytes, self.log.id, input.segment.lsns.clone())? {
                let Some(batch) = batch.clip(self.next..Lsn::MAX) else { continue };
                let section = batch.into_section()?;
                self.next = self.next + section.count;
                match self.sections.last_mut().filter(|last| last.epoch == section.epoch) {
                    Some(last) => {
                        last.count += section.count;
                        last.parts.extend(section.parts);
                    }
                    None => self.sections.push(section),
                }
            }
            self.inputs.pop_front();
        }
        let (writes, output) = self.write.get_or_insert_with(|| {
            assert_eq!(self.next, self.output.lsns.end, "the inputs leave no gap");
            let mut writes = Writes::default();
            let key = self.log.segment(&self.output);
            let body = segment::encode(self.log.id, self.output.lsns.start, std::mem::take(&mut self.sections));
            writes.add(Request::Create { key: key.clone(), body });
            let size = writes.size() as u64;
            (writes, Listed { key, size, segment: self.output.clone() })
        });
        writes.poll(cx).map_ok(|()| Some(output.clone()))
    }
}
