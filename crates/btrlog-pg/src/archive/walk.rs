//! Finding the bounds of PostgreSQL's own records in the WAL. The log may end in the middle of one.
//!
//! The layout is that of a 64-bit, little-endian server.

use std::ops::Range;

use btrlog::ErrorKind;

use super::System;
use crate::{Error, Position, Result, Time};

const ALIGNMENT: u64 = 8;
const PAGE_HEADER_SIZE: usize = 24;
/// That of a segment's first page.
const LONG_PAGE_HEADER_SIZE: usize = 40;
const PAGE_CONTINUES_RECORD: u8 = 1;
const RECORD_HEADER_SIZE: usize = 24;
/// Enough for a commit's time.
const HEAD_SIZE: usize = 48;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// The last whole record, with its padding.
    pub last: Option<Range<Position>>,
    /// The latest time at which a transaction ended.
    pub latest: Option<Time>,
}

#[derive(Debug)]
enum State {
    Between,
    /// It has no start if that lies before the walk's, and no size until its first four bytes are in.
    Record {
        start: Option<Position>,
        left: Option<u64>,
    },
    Padding {
        start: Option<Position>,
        end: Position,
    },
}

#[derive(Debug)]
pub struct Walker {
    segment_size: u64,
    page_size: u64,
    position: Position,
    is_first_page: bool,
    page_header: Vec<u8>,
    /// The first bytes of the record.
    head: Vec<u8>,
    state: State,
    pub findings: Findings,
}

fn number<const N: usize>(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(bytes.get(offset..offset + N)?.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
}

/// Whether `bytes` can be the start of this system's segment. Too few to tell count as such.
pub fn starts_segment(system: &System, start: Position, bytes: &[u8]) -> bool {
    let fields = [number::<8>(bytes, 8), number::<8>(bytes, 24), number::<4>(bytes, 32)];
    bytes.len() < LONG_PAGE_HEADER_SIZE || fields == [Some(start.0), system.id.parse().ok(), Some(system.segment_size)]
}

fn is_switch(head: &[u8]) -> bool {
    matches!(head.get(16..18), Some(&[info, 0]) if info & 0xf0 == 0x40)
}

/// The time in a commit or an abort, prepared or not.
fn end_of_transaction(head: &[u8]) -> Option<Time> {
    let &[info, 1] = head.get(16..18)? else { return None };
    if !matches!(info & 0x70, 0x00 | 0x20 | 0x30 | 0x40) {
        return None;
    }
    // Such a record names no page. Its origin and its top transaction may come before the size of its data.
    let mut offset = RECORD_HEADER_SIZE;
    let data = loop {
        match head.get(offset)? {
            252 => offset += 5,
            253 => offset += 3,
            254 => break offset + 5,
            255 => break offset + 2,
            _ => return None,
        }
    };
    Some(Time::of_postgres(number::<8>(head, data)? as i64))
}

impl Walker {
    /// `start` is that of a segment.
    pub fn new(system: &System, start: Position) -> Walker {
        Walker {
            segment_size: system.segment_size,
            page_size: system.page_size,
            position: start,
            is_first_page: true,
            page_header: Vec::new(),
            head: Vec::new(),
            state: State::Between,
            findings: Findings::default(),
        }
    }

    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let room = self.page_size - self.position.0 % self.page_size;
            let used = self.step(&bytes[..bytes.len().min(room as usize)])?;
            bytes = &bytes[used..];
            self.position = self.position + used as u64;
            self.settle()?;
        }
        Ok(())
    }

    /// Uses some of `bytes`, which lie in one page.
    fn step(&mut self, bytes: &[u8]) -> Result<usize> {
        let page = self.position.floor(self.page_size);
        let header_size =
            if page.0.is_multiple_of(self.segment_size) { LONG_PAGE_HEADER_SIZE } else { PAGE_HEADER_SIZE };
        let header_left = (header_size as u64).saturating_sub(self.position - page);
        let up_to = |size: u64| &bytes[..size.min(bytes.len() as u64) as usize];
        match &mut self.state {
            State::Padding { end, .. } => Ok(up_to(*end - self.position).len()),
            _ if header_left > 0 => {
                self.page_header.extend_from_slice(up_to(header_left));
                if self.page_header.len() == header_size {
                    self.enter_page(page)?;
                }
                Ok(up_to(header_left).len())
            }
            State::Between => {
                self.head.clear();
                self.state = State::Record { start: Some(self.position), left: None };
                Ok(0)
            }
            State::Record { left, .. } => {
                let part = up_to(left.unwrap_or_else(|| 4 - self.head.len() as u64));
                self.head.extend_from_slice(&part[..part.len().min(HEAD_SIZE - self.head.len())]);
                *left = left.map(|left| left - part.len() as u64);
                Ok(part.len())
            }
        }
    }

    fn enter_page(&mut self, page: Position) -> Result<()> {
        let header = std::mem::take(&mut self.page_header);
        let continued = number::<4>(&header, 16).filter(|_| header[2] & PAGE_CONTINUES_RECORD != 0);
        match (&self.state, continued) {
            _ if number::<8>(&header, 8) != Some(page.0) => return Err(self.malformed()),
            // After a crash, the server abandons a record whose rest it had not written.
            (_, None) => self.state = State::Between,
            (_, left) if self.is_first_page => self.state = State::Record { start: None, left },
            (State::Record { left, .. }, _) if *left == continued => {}
            _ => return Err(self.malformed()),
        }
        self.is_first_page = false;
        Ok(())
    }

    /// Makes the changes of state that need no more bytes.
    fn settle(&mut self) -> Result<()> {
        let padding = |start, unit| State::Padding { start, end: Position(self.position.0.next_multiple_of(unit)) };
        match self.state {
            State::Record { start, left: None } => match number::<4>(&self.head, 0) {
                Some(size) if size >= RECORD_HEADER_SIZE as u64 => {
                    self.state = State::Record { start, left: Some(size - 4) };
                }
                // The record that the walk began in was a switch.
                Some(0) if self.findings.last.is_none() => self.state = padding(None, self.segment_size),
                Some(_) => return Err(self.malformed()),
                None => {}
            },
            State::Record { start, left: Some(0) } => {
                let is_switch = start.is_some() && is_switch(&self.head);
                self.state = padding(start, if is_switch { self.segment_size } else { ALIGNMENT });
            }
            _ => {}
        }
        if let State::Padding { start, end } = self.state
            && end == self.position
        {
            if let Some(start) = start {
                self.findings.last = Some(start..end);
                self.findings.latest = self.findings.latest.max(end_of_transaction(&self.head));
            }
            self.state = State::Between;
        }
        Ok(())
    }

    fn malformed(&self) -> Error {
        Error::new(ErrorKind::Corrupt, format!("the WAL is malformed near {}: run `btrlog verify`", self.position))
    }
}

#[cfg(test)]
mod tests;
