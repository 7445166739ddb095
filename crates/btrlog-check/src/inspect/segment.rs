//! Segments, tails and slots, read one record at a time.

use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::{ControlFlow, Range};
use std::path::Path;

use btrlog_proto::format::keys::{self, ObjectKey};
use btrlog_proto::format::newer;
use btrlog_proto::format::record::{self, Record, Stamp};
use btrlog_proto::format::segment::{Block, Header};
use btrlog_proto::{Lsn, Result, Time};

use super::source::{Source, unreadable};
use super::{Remarks, Salvaged, Sink, show_lsns};

/// Room for a million sections, which is more than a merge makes.
const HEADER_SIZE_MAX: usize = 24 << 20;
/// After so many bad records in a row, a length was wrong and the rest of the block cannot be found.
const FAILURES_MAX: u64 = 64;
const BUFFER_SIZE: usize = 256 << 10;

#[derive(Debug)]
pub struct Segment {
    pub header: Header,
    /// Records whose checksums hold.
    pub intact: u64,
    /// The encoded size of each section's records. It leaves out the damaged ones of a block that has several epochs.
    pub section_sizes: Vec<u64>,
    /// The times of its first and last intact records.
    pub first_time: Time,
    pub last_time: Time,
    source: Source,
}

enum Found<'a> {
    Record(Lsn, Record<'a>),
    Damage(Range<Lsn>),
    /// A compressed block that gives no record, with the reason.
    BadBlock(String),
    /// Bytes of a block behind its last record.
    Surplus(u64),
}

pub(super) fn kind(path: &Path) -> &'static str {
    let path = std::path::absolute(path).unwrap_or_default();
    let is_in = |levels, folder| path.ancestors().nth(levels).is_some_and(|it| it.ends_with(folder));
    [(1, "tail"), (2, "slot")].into_iter().find(|(levels, folder)| is_in(*levels, *folder)).map_or("segment", |it| it.1)
}

/// The place among the sections of the one that has this record.
fn section_of(header: &Header, lsn: Lsn) -> usize {
    header.sections.partition_point(|section| section.lsns.end <= lsn)
}

/// The place of the section that has all of a block's records, if one does.
fn owner_of(header: &Header, block: &Block) -> Option<usize> {
    let index = section_of(header, block.lsns.start);
    header.sections.get(index).filter(|section| section.lsns.end >= block.lsns.end).map(|_| index)
}

impl Segment {
    pub(super) fn read(source: Source, remarks: &mut Remarks) -> Result<Option<Segment>> {
        let size = Header::claimed_size(source.start()).filter(|&it| it <= HEADER_SIZE_MAX && it as u64 <= source.size);
        let bytes = source.read_prefix(size.unwrap_or(0))?;
        newer::check_object(&source.name(), &bytes)?;
        let Some(header) = Header::parse(&bytes) else {
            remarks.problem("the header is damaged or cut short, so no record can be found");
            return Ok(None);
        };
        if !header.is_intact {
            remarks.problem("the header is damaged, so only the records that pass their own checksums are certain");
        }
        if header.size != source.size {
            let verdict = if source.size < header.size { "is cut short" } else { "is too long" };
            remarks.problem(format!("it {verdict}: it has {} bytes, and its header says {}", source.size, header.size));
        }
        let section_sizes = Vec::new();
        let mut segment =
            Segment { header, intact: 0, section_sizes, first_time: Time::NONE, last_time: Time::NONE, source };
        segment.check_key(remarks);
        segment.check_records(remarks)?;
        Ok(Some(segment))
    }

    fn check_records(&mut self, remarks: &mut Remarks) -> Result<()> {
        let header = &self.header;
        let mut sizes = vec![0; header.sections.len()];
        for block in &header.blocks {
            owner_of(header, block).into_iter().for_each(|section| sizes[section] += block.records_size);
        }
        let (mut intact, mut first_time, mut last_time) = (0, None, Time::NONE);
        self.walk(&mut |found| {
            match found {
                Found::Record(lsn, record) => {
                    intact += 1;
                    last_time = record.content().time;
                    first_time.get_or_insert(last_time);
                    // The index does not say how a block divides among its epochs.
                    if header.blocks[header.blocks_with(&(lsn..lsn + 1))]
                        .iter()
                        .any(|it| owner_of(header, it).is_none())
                    {
                        sizes[section_of(header, lsn)] += record.encoded().len() as u64;
                    }
                }
                Found::Damage(lsns) => remarks.problem(format!("records {} are damaged or missing", show_lsns(&lsns))),
                Found::BadBlock(problem) => remarks.problem(problem),
                Found::Surplus(size) => remarks.problem(format!("a block has {size} bytes behind its last record")),
            }
            ControlFlow::Continue(())
        })?;
        self.intact = intact;
        self.section_sizes = sizes;
        self.first_time = first_time.unwrap_or(Time::NONE);
        self.last_time = last_time;
        Ok(())
    }

    pub fn size(&self) -> u64 {
        self.source.size
    }

    /// In a store, a reader refuses a segment that is not what its key says. A copy elsewhere may have any name.
    fn check_key(&self, remarks: &mut Remarks) {
        let path = std::path::absolute(&self.source.path).unwrap_or_default();
        let Some(key) = path.ancestors().nth(3).and_then(|folder| path.strip_prefix(folder).ok()?.to_str()) else {
            return;
        };
        if let Some((log, ObjectKey::Segment(key))) = keys::parse("", key)
            && self.header.is_intact
            && (log, &key.lsns) != (self.header.log, &self.header.lsns)
        {
            remarks
                .problem(format!("it is misplaced: its path promises records {} of log {log}", show_lsns(&key.lsns)));
        }
    }

    pub(super) fn records(&self, kind: &str, sink: Sink<'_>) -> Result<Vec<String>> {
        self.walk(&mut |found| match found {
            Found::Record(lsn, record) => {
                sink(Salvaged { lsn, epoch: self.stamp_of(lsn).epoch, record, is_known_committed: None })
            }
            _ => ControlFlow::Continue(()),
        })?;
        Ok(Vec::from_iter(match kind {
            "tail" => Some("a tail's records are committed only if the log's manifest names it".into()),
            "slot" => Some("a slot's records are committed only if every earlier slot of its epoch had records".into()),
            _ => None,
        }))
    }

    fn walk(&self, visit: &mut dyn FnMut(Found<'_>) -> ControlFlow<()>) -> Result<()> {
        let mut reader = BufReader::with_capacity(BUFFER_SIZE, &self.source.file);
        let mut buffer = Vec::new();
        reader.rewind().map_err(unreadable)?;
        for block in &self.header.blocks {
            // Seeking drops what is buffered, and in version 1 a chain has a block for each commit.
            let start = block.bytes.start.min(self.source.size);
            if reader.stream_position().map_err(unreadable)? != start {
                reader.seek(SeekFrom::Start(start)).map_err(unreadable)?;
            }
            let bytes = reader.by_ref().take(block.bytes.end.min(self.source.size) - start);
            let walked = match block.is_compressed() {
                true => self.walk_compressed(block, bytes, visit),
                false => self.walk_plain(block, bytes, &mut buffer, visit),
            };
            if walked.map_err(unreadable)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// It gives all of its records, or none.
    fn walk_compressed(
        &self,
        block: &Block,
        mut bytes: impl Read,
        visit: &mut dyn FnMut(Found<'_>) -> ControlFlow<()>,
    ) -> std::io::Result<ControlFlow<()>> {
        let mut stored = Vec::new();
        bytes.read_to_end(&mut stored)?;
        let place = format!("the block at byte {}", block.bytes.start);
        if (stored.len() as u64) < block.bytes.end - block.bytes.start {
            let problem = format!("records {} are missing, because {place} is cut short", show_lsns(&block.lsns));
            return Ok(visit(Found::BadBlock(problem)));
        }
        let batches = match self.header.batches(block, stored.into(), &place.into()) {
            Ok(batches) => batches,
            Err(error) => return Ok(visit(Found::BadBlock(error.message))),
        };
        Ok(batches.into_iter().try_for_each(|mut batch| {
            loop {
                let rest = batch.wanted();
                match batch.next_record() {
                    Ok(Some((lsn, record))) => visit(Found::Record(lsn, record))?,
                    Ok(None) => return ControlFlow::Continue(()),
                    Err(_) => return visit(Found::Damage(rest)),
                }
            }
        }))
    }

    fn stamp_of(&self, lsn: Lsn) -> Stamp {
        let section = self.header.sections.get(section_of(&self.header, lsn));
        Stamp { log: self.header.log, epoch: section.map(|section| section.epoch).unwrap_or_default() }
    }

    /// Goes on behind a bad record. Each checksum covers the LSN, so losing the way cannot yield a wrong record.
    fn walk_plain(
        &self,
        block: &Block,
        mut bytes: std::io::Take<impl Read>,
        buffer: &mut Vec<u8>,
        visit: &mut dyn FnMut(Found<'_>) -> ControlFlow<()>,
    ) -> std::io::Result<ControlFlow<()>> {
        let (mut lsn, mut unreported) = (block.lsns.start, block.lsns.start);
        while lsn < block.lsns.end && lsn < unreported + FAILURES_MAX {
            buffer.clear();
            bytes.by_ref().take(record::HEADER_SIZE as u64).read_to_end(buffer)?;
            let Some(size) = record::claimed_size(buffer).filter(|&size| size <= record::ENCODED_SIZE_MAX) else {
                break;
            };
            bytes.by_ref().take((size - record::HEADER_SIZE) as u64).read_to_end(buffer)?;
            let Some(record) = Record::parse(buffer) else { break };
            if record.is_intact(self.stamp_of(lsn), lsn) {
                if unreported < lsn && visit(Found::Damage(unreported..lsn)).is_break()
                    || visit(Found::Record(lsn, record)).is_break()
                {
                    return Ok(ControlFlow::Break(()));
                }
                unreported = lsn + 1;
            }
            lsn = lsn + 1;
        }
        Ok(match bytes.limit() {
            _ if unreported < block.lsns.end => visit(Found::Damage(unreported..block.lsns.end)),
            0 => ControlFlow::Continue(()),
            surplus => visit(Found::Surplus(surplus)),
        })
    }
}
