//! Finding the local log's records after a checkpoint.
//!
//! | The next record is | A later one exists | Verdict |
//! |---|---|---|
//! | Whole | | Replay it |
//! | Missing or bad | Yes | Damage, since the later one was written after this one's sync |
//! | One bit from whole | No | Replay it: it may have been acknowledged, and is known either way |
//! | Missing or bad | No | A torn write, and the end |

use std::collections::BTreeMap;

use btrlog::Lsn;
use btrlog_io::{AlignedBuffer, FILLER};

use super::record::{HEADER_SIZE, Header, HeaderBytes};
use super::{Fragment, LocalLog, RedoLog, Replay};
use crate::codec::{BLOCK, with_buffer};
use crate::{Error, Result};

struct Reader<'a> {
    log: &'a LocalLog,
    buffer: AlignedBuffer,
    /// The offset of the segment that the buffer holds.
    loaded: Option<u64>,
}

impl Reader<'_> {
    /// Returns the bytes from `offset` to the end of its segment.
    fn at(&mut self, offset: u64) -> Result<&mut [u8]> {
        let within = offset % self.log.segment_size as u64;
        let start = offset - within;
        let size = (self.log.size() - start).min(self.log.segment_size as u64);
        let segment = &mut self.buffer[..size as usize];
        if self.loaded != Some(start) {
            self.log.file.read(start, segment)?;
            self.loaded = Some(start);
        }
        Ok(&mut segment[within as usize..])
    }

    fn header(&mut self, offset: u64) -> Result<Option<HeaderBytes>> {
        Ok(self.at(offset)?.first_chunk().copied())
    }

    fn payload(&mut self, offset: u64, header: Header) -> Result<&mut [u8]> {
        let outside = || Error::damaged(format!("redo record {} is malformed", header.lsn));
        self.at(offset)?.get_mut(HEADER_SIZE..HEADER_SIZE + header.size).ok_or_else(outside)
    }
}

impl LocalLog {
    pub fn recover(&self, replay: &mut Replay<'_>) -> Result<()> {
        let buffer = AlignedBuffer::zeroed(self.size().min(self.segment_size as u64) as usize);
        let mut reader = Reader { log: self, buffer, loaded: None };
        let heads = self.read_heads()?;
        let found = self.index(&mut reader, &heads, replay.position().lsn)?;
        loop {
            let lsn = replay.position().lsn + 1;
            let Some(&(offset, header)) = found.get(&lsn) else { break };
            let bytes = reader.payload(offset, header)?;
            let is_last = found.range(lsn + 1..).next().is_none();
            if !(header.matches(bytes) || is_last && header.mend_bytes(bytes)) {
                // The next record will have the same LSN, and perhaps another place.
                return if is_last { self.erase(&mut reader, offset) } else { Err(lost(lsn)) };
            }
            replay.take(Fragment { lsn, flags: header.flags, bytes })?;
        }
        let lsn = replay.position().lsn + 1;
        if found.range(lsn..).next().is_some() {
            return Err(lost(lsn));
        }
        // The last record may have a flipped bit in its header, and so be missing from the index. It can only be right
        // behind the one before, or at the start of a segment.
        let next = found.get(&(lsn - 1)).map(|(offset, header)| offset + self.footprint(header.size));
        let next = next.filter(|offset| offset % self.segment_size as u64 != 0 && *offset < self.size());
        let next = next.map(|offset| reader.header(offset).map(|it| it.map(|it| (offset, it)))).transpose()?.flatten();
        for (offset, bytes) in next.into_iter().chain(heads) {
            if let Some(header) = Header::mend(&bytes, self.salt, offset).filter(|header| header.lsn == lsn)
                && let Ok(bytes) = reader.payload(offset, header)
                && header.matches(bytes)
            {
                return replay.take(Fragment { lsn, flags: header.flags, bytes });
            }
        }
        Ok(())
    }

    /// Reads the first header of each segment that has ever been used.
    fn read_heads(&self) -> Result<Vec<(u64, HeaderBytes)>> {
        let mut heads = Vec::new();
        for offset in (0..self.size()).step_by(self.segment_size) {
            with_buffer(BLOCK, |block| {
                self.file.read(offset, block)?;
                heads.extend(block.first_chunk().filter(|head| **head != [FILLER; _]).map(|head| (offset, *head)));
                Ok::<_, Error>(())
            })?;
        }
        Ok(heads)
    }

    /// Finds every header from `checkpoint` on. Those can only be in the last segment that starts at or before it, in
    /// segments that start later, and in those whose start is unreadable.
    fn index(
        &self,
        reader: &mut Reader<'_>,
        heads: &[(u64, HeaderBytes)],
        checkpoint: Lsn,
    ) -> Result<BTreeMap<Lsn, (u64, Header)>> {
        let first_lsn = |(offset, head): &(u64, HeaderBytes)| Header::decode(head, self.salt, *offset).map(|it| it.lsn);
        let from = heads.iter().filter_map(first_lsn).filter(|&lsn| lsn <= checkpoint).max().unwrap_or(0);
        let mut found = BTreeMap::new();
        for &(start, _) in heads.iter().filter(|head| first_lsn(head).is_none_or(|lsn| lsn >= from)) {
            let mut offset = start;
            let end = self.size().min(start + self.segment_size as u64);
            while offset < end {
                let header = reader.header(offset)?.and_then(|bytes| Header::decode(&bytes, self.salt, offset));
                // A stale header says nothing about where later records are.
                match header.filter(|header| header.lsn >= checkpoint) {
                    Some(header) => {
                        // A torn record may outlive its erasure if that sync fails, beside the one that replaced it.
                        if !found.contains_key(&header.lsn) || header.matches(reader.payload(offset, header)?) {
                            found.insert(header.lsn, (offset, header));
                        }
                        offset += self.footprint(header.size);
                    }
                    None => offset += self.alignment as u64,
                }
            }
        }
        Ok(found)
    }

    fn erase(&self, reader: &mut Reader<'_>, offset: u64) -> Result<()> {
        let within = offset as usize % BLOCK;
        let blocks = &mut reader.at(offset - within as u64)?[..(within + HEADER_SIZE).next_multiple_of(BLOCK)];
        blocks[within..within + HEADER_SIZE].fill(0);
        self.file.write(offset - within as u64, blocks)?;
        self.file.sync()
    }
}

fn lost(lsn: Lsn) -> Error {
    Error::damaged(format!("redo record {lsn} is unreadable, and later ones are not"))
}
