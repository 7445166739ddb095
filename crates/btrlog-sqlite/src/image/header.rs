//! The first 100 bytes of a SQLite database.

use std::ops::Range;

use super::{Image, Target};
use crate::error::Result;

const MAGIC: &[u8] = b"SQLite format 3\0";
const MODE: Range<usize> = 18..20;
const COUNTER: Range<usize> = 24..28;
const PAGE_COUNT: Range<usize> = 28..32;
/// The page count is valid only while this equals the counter.
const COUNTED_AT: Range<usize> = 92..96;
/// These differ on a replica, so no checksum covers them. The last four are the version of the library.
pub const UNCHECKED: [Range<usize>; 3] = [MODE, COUNTER, COUNTED_AT.start..100];

#[derive(Clone, Debug)]
pub struct Header([u8; 100]);

impl Header {
    pub fn of(image: &impl Image) -> Result<Header> {
        let mut header = Header([0; _]);
        image.read(0, &mut header.0).map(|()| header)
    }

    fn number(&self, range: Range<usize>) -> u32 {
        self.0[range].iter().fold(0, |number, byte| number << 8 | u32::from(*byte))
    }

    pub fn page_size(&self) -> u32 {
        Some(self.number(16..18)).filter(|size| *size != 1).unwrap_or(1 << 16)
    }

    /// A file may be longer than its database.
    pub fn size(&self) -> Option<u64> {
        let is_valid = self.0.starts_with(MAGIC) && self.counter() == self.number(COUNTED_AT);
        Some(u64::from(self.number(PAGE_COUNT)) * u64::from(self.page_size())).filter(|size| is_valid && *size > 0)
    }

    pub fn counter(&self) -> u32 {
        self.number(COUNTER)
    }

    pub fn is_wal(&self) -> bool {
        self.0[MODE] == [2, 2]
    }

    /// Sets the mode, and a counter that follows that of `earlier`, so that all connections drop their caches.
    pub fn renew(file: &mut (impl Image + Target), earlier: &Header, is_wal: bool) -> Result<()> {
        let mut header = Header::of(file)?;
        if !header.0.starts_with(MAGIC) {
            return Ok(());
        }
        let counter = earlier.counter().wrapping_add(1);
        let counted_at = counter.wrapping_add(header.number(COUNTED_AT).wrapping_sub(header.counter()));
        header.0[MODE].fill(1 + u8::from(is_wal));
        header.0[COUNTER].copy_from_slice(&counter.to_be_bytes());
        header.0[COUNTED_AT].copy_from_slice(&counted_at.to_be_bytes());
        file.write(0, &header.0)
    }
}
