//! From the log to PostgreSQL's segment files.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::{Archive, Catalog, Patches, Timeline};
use crate::{Error, Position, Result};

/// The WAL in `range` as a server on `timeline` saw it. The range begins with a segment.
pub struct Segments<'a> {
    pub catalog: &'a Catalog,
    pub timeline: &'a Timeline,
    pub range: Range<Position>,
    pub patches: &'a Patches,
}

impl Segments<'_> {
    /// Calls `create` and `finish` for each segment in turn, with its start. An error names `place`.
    pub fn write(
        &self,
        archive: &Archive,
        place: &Path,
        mut create: impl FnMut(Position) -> io::Result<File>,
        mut finish: impl FnMut(Position, &File) -> io::Result<()>,
    ) -> Result<()> {
        let size = self.catalog.system.segment_size;
        let (mut next, mut open) = (self.range.start, None);
        let mut write = |mut bytes: &[u8]| {
            while !bytes.is_empty() {
                let start = next.floor(size);
                let end = self.range.end.min(start + size);
                let mut file = match open.take() {
                    Some(file) => file,
                    None => BufWriter::with_capacity(1 << 20, create(start)?),
                };
                let (part, rest) = bytes.split_at(bytes.len().min((end - next) as usize));
                file.write_all(part)?;
                next = next + part.len() as u64;
                bytes = rest;
                if next < end {
                    open = Some(file);
                    continue;
                }
                let file = file.into_inner()?;
                // The server takes only whole segments, and reads zeros as the end.
                file.set_len(size)?;
                for (offset, byte) in self.patches.within(start, end - start) {
                    file.write_all_at(&[byte], offset)?;
                }
                finish(start, &file)?;
            }
            io::Result::Ok(())
        };
        let failed = Error::file("write", place);
        archive.read(self.catalog, self.timeline, self.range.clone(), |bytes| write(bytes).map_err(&failed))
    }
}
