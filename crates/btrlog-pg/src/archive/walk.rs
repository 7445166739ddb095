//! Finding PostgreSQL's own records in the WAL, and checking them as recovery does. The log may end within one.
//!
//! The layout is that of a 64-bit, little-endian server.

use std::ops::Range;

use btrlog::ErrorKind;

use crc_fast::{CrcAlgorithm, Digest};

use super::System;
use super::meaning::{CHECKSUM_OFFSET, HEADER_SIZE, Meaning, is_switch, number};
use crate::{Error, Position, Result};

const ALIGNMENT: u64 = 8;
const PAGE_HEADER_SIZE: usize = 24;
/// The size of the header on a segment's first page.
const LONG_PAGE_HEADER_SIZE: usize = 40;
const PAGE_CONTINUES_RECORD: u8 = 1;
/// This much of each record is kept, which is enough for one that creates a tablespace with the longest path.
const HEAD_SIZE: usize = 1100;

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
    /// The checksum of the record's bytes after its header.
    checksum: Digest,
    state: State,
    last: Option<Range<Position>>,
    boundary: Position,
}

/// Whether `bytes` can be the start of this system's segment. Too few to tell count as such.
pub fn starts_segment(system: &System, start: Position, bytes: &[u8]) -> bool {
    let fields = [number::<8>(bytes, 8), number::<8>(bytes, 24), number::<4>(bytes, 32)];
    bytes.len() < LONG_PAGE_HEADER_SIZE || fields == [Some(start.0), system.id.parse().ok(), Some(system.segment_size)]
}

impl Walker {
    /// `start` is that of a segment, or the end of a record.
    pub fn new(system: &System, start: Position) -> Walker {
        Walker {
            segment_size: system.segment_size,
            page_size: system.page_size,
            position: start,
            is_first_page: start.0.is_multiple_of(system.segment_size),
            page_header: Vec::new(),
            head: Vec::new(),
            state: State::Between,
            checksum: Digest::new(CrcAlgorithm::Crc32Iscsi),
            last: None,
            boundary: start,
        }
    }

    /// The position of the next byte to feed.
    pub fn position(&self) -> Position {
        self.position
    }

    /// The last whole record, with its padding.
    pub fn last(&self) -> Option<&Range<Position>> {
        self.last.as_ref()
    }

    /// The end of that, or of the record that the walk began in, or else the walk's start.
    pub fn boundary(&self) -> Position {
        self.boundary
    }

    /// Hands `take` each record that ends in `bytes`.
    pub fn feed(&mut self, mut bytes: &[u8], mut take: impl FnMut(Range<Position>, Meaning)) -> Result<()> {
        while !bytes.is_empty() {
            let room = self.page_size - self.position.0 % self.page_size;
            let used = self.step(&bytes[..bytes.len().min(room as usize)])?;
            bytes = &bytes[used..];
            self.position = self.position + used as u64;
            if let Some(record) = self.settle()? {
                let meaning = Meaning::of(&self.head, |offset| self.place(record.start, offset));
                self.last = Some(record.clone());
                take(record, meaning.unwrap_or(Meaning::Other));
            }
        }
        Ok(())
    }

    fn header_size(&self, page: Position) -> usize {
        if page.0.is_multiple_of(self.segment_size) { LONG_PAGE_HEADER_SIZE } else { PAGE_HEADER_SIZE }
    }

    /// Where a byte of the record that begins at `start` lies, between the pages' headers.
    fn place(&self, mut start: Position, offset: usize) -> Position {
        let mut offset = offset as u64;
        loop {
            let next_page = start.floor(self.page_size) + self.page_size;
            if start + offset < next_page {
                return start + offset;
            }
            offset -= next_page - start;
            start = next_page + self.header_size(next_page) as u64;
        }
    }

    /// Uses some of `bytes`, which lie in one page.
    fn step(&mut self, bytes: &[u8]) -> Result<usize> {
        let page = self.position.floor(self.page_size);
        let header_size = self.header_size(page);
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
                self.checksum.reset();
                self.state = State::Record { start: Some(self.position), left: None };
                Ok(0)
            }
            State::Record { left, .. } => {
                let part = up_to(left.unwrap_or_else(|| 4 - self.head.len() as u64));
                self.checksum.update(&part[HEADER_SIZE.saturating_sub(self.head.len()).min(part.len())..]);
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

    /// Makes the changes of state that need no more bytes. Returns the record that has just ended.
    fn settle(&mut self) -> Result<Option<Range<Position>>> {
        if let (State::Record { start: Some(_), .. }, Some(last)) = (&self.state, &self.last)
            && number::<8>(&self.head, 8).is_some_and(|previous| previous != last.start.0)
        {
            return Err(self.malformed());
        }
        let padding = |start, unit| State::Padding { start, end: Position(self.position.0.next_multiple_of(unit)) };
        match self.state {
            State::Record { start, left: None } => match number::<4>(&self.head, 0) {
                Some(size) if size >= HEADER_SIZE as u64 => {
                    self.state = State::Record { start, left: Some(size - 4) };
                }
                // The record that the walk began in was a switch.
                Some(0) if self.last.is_none() => self.state = padding(None, self.segment_size),
                Some(_) => return Err(self.malformed()),
                None => {}
            },
            State::Record { start, left: Some(0) } => {
                if start.is_some() {
                    self.checksum.update(&self.head[..CHECKSUM_OFFSET]);
                    if number::<4>(&self.head, CHECKSUM_OFFSET) != Some(self.checksum.finalize()) {
                        return Err(self.malformed());
                    }
                }
                let is_switch = start.is_some() && is_switch(&self.head);
                self.state = padding(start, if is_switch { self.segment_size } else { ALIGNMENT });
            }
            _ => {}
        }
        if let State::Padding { start, end } = self.state
            && end == self.position
        {
            self.state = State::Between;
            self.boundary = end;
            return Ok(start.map(|start| start..end));
        }
        Ok(None)
    }

    fn malformed(&self) -> Error {
        let advice = "a restore needs a later backup, or a target before that";
        Error::new(ErrorKind::Corrupt, format!("the WAL is malformed near {}: {advice}", self.position))
    }
}

#[cfg(test)]
mod tests;
