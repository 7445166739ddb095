//! What an application puts in a record, and how much of that it may append at once.

use std::time::Duration;

use bytes::BufMut;

use super::codec::Input;
use super::record::{HEADER_SIZE, OVERHEAD};
use crate::limits::check_record_size;
use crate::{ErrorKind, Result, Time};

pub(super) const TIME_SIZE: usize = 8;
/// A log's time never falls, so a mistaken time in the future would stay on all later records.
const AHEAD_MAX: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Content<'a> {
    /// A record of format 1 has none. In an append, none stands for the present.
    pub time: Time,
    /// As [`put_header`] writes them.
    pub headers: &'a [u8],
    pub data: &'a [u8],
}

/// Adds a header to those in `headers`. A size that its field cannot hold is far over the limit of a record.
pub fn put_header(headers: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    for part in [name, value] {
        headers.put_u32_le(part.len() as u32);
        headers.put_slice(part);
    }
}

fn take_sized<'a>(input: &mut Input<'a>) -> Option<&'a [u8]> {
    let size = input.u32()?;
    input.bytes(size as usize)
}

impl<'a> Content<'a> {
    /// Data alone.
    #[inline]
    pub fn of(data: &'a [u8]) -> Content<'a> {
        Content { data, ..Content::default() }
    }

    /// Each header's name and value.
    pub fn headers(self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone {
        let mut input = Input(self.headers);
        std::iter::from_fn(move || Some((take_sized(&mut input)?, take_sized(&mut input)?)))
    }

    /// What counts towards the limit of a record.
    #[inline]
    pub fn size(&self) -> usize {
        self.data.len() + if self.headers.is_empty() { 0 } else { 4 + self.headers.len() }
    }

    #[inline]
    pub fn encoded_size(&self) -> usize {
        self.size() + if self.time == Time::NONE { HEADER_SIZE } else { OVERHEAD }
    }

    /// Gives it the time that it has in a log whose last record has `last`, and makes that the log's.
    #[inline]
    pub fn timed(self, clock: Time, last: &mut Time) -> Content<'a> {
        *last = (*last).max(if self.time == Time::NONE { clock } else { self.time });
        Content { time: *last, ..self }
    }

    #[inline]
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        if self.time != Time::NONE {
            out.put_u64_le(self.time.0);
        }
        if !self.headers.is_empty() {
            out.put_u32_le(self.headers.len() as u32);
            out.put_slice(self.headers);
        }
        out.put_slice(self.data);
    }

    #[inline]
    pub(super) fn decode(body: &'a [u8], has_time: bool, has_headers: bool) -> Option<Content<'a>> {
        let mut input = Input(body);
        let time = if has_time { Time(input.u64()?) } else { Time::NONE };
        let headers = if has_headers { take_sized(&mut input)? } else { &[] };
        Some(Content { time, headers, data: input.rest() })
    }
}

/// Checks the records of one append, and returns their number and their encoded size.
#[inline]
pub fn check_batch<'a>(
    contents: impl Iterator<Item = Content<'a>>,
    clock: Time,
    size_max: usize,
) -> Result<(u64, usize)> {
    let (mut count, mut size) = (0, 0);
    for content in contents {
        check_record_size(content.size())?;
        count += 1;
        size += OVERHEAD + content.size();
        if size > size_max {
            return Err(ErrorKind::Invalid.because(format!(
                "this batch is over the limit of {} MiB, where each record counts {OVERHEAD} bytes more: split it up",
                size_max >> 20
            )));
        }
        if content.time > clock && content.time.since(clock) > AHEAD_MAX {
            return Err(ErrorKind::Invalid.because(
                "a record's time is more than a day ahead of this machine's clock, and all later records would get it \
                 too: correct the time or the clock",
            ));
        }
    }
    if count == 0 {
        return Err(ErrorKind::Invalid.because("there is nothing to append: give at least one record"));
    }
    Ok((count, size))
}
