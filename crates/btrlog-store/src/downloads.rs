//! Memory for objects that are being read.
//!
//! Touching fresh pages costs more than the download itself, so a scan uses the same few buffers again. They are freed
//! with the last one that is out. Each is a mapping of its own, in huge pages: those are far cheaper to touch first,
//! and the allocator would keep a freed buffer for every thread that has ever had one.

use std::io::{self, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use btrlog_io::AlignedBuffer;
use bytes::Bytes;

/// Smaller buffers are not worth keeping, since the allocator has those at hand anyway.
const SIZE_MIN: usize = 1 << 20;
const SPARE_SIZE_MAX: usize = 96 << 20;
/// A size comes from a server, so no more than this is reserved before the bytes arrive.
const RESERVED_SIZE_MAX: u64 = 272 << 20;

type Spares = Mutex<Vec<AlignedBuffer>>;

#[derive(Debug, Default)]
pub(crate) struct Downloads(Mutex<Weak<Spares>>);

pub(crate) enum Download {
    Growing(Vec<u8>),
    Mapped(Mapped),
}

pub(crate) struct Mapped {
    /// It is `None` only during the drop, which has to move it out.
    buffer: Option<AlignedBuffer>,
    filled: usize,
    spares: Arc<Spares>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Downloads {
    /// An empty buffer for an object of this size.
    pub fn begin(&self, size: u64, size_max: u64) -> Result<Download, &'static str> {
        if size > size_max {
            return Err("it is larger than anything that btrlog reads there; find out who wrote it");
        }
        if !(SIZE_MIN as u64..=RESERVED_SIZE_MAX).contains(&size) {
            return Ok(Download::Growing(Vec::with_capacity(size.min(RESERVED_SIZE_MAX) as usize)));
        }
        let size = size as usize;
        let mut current = lock(&self.0);
        let spares = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&spares);
        let mut all = lock(&spares);
        let spare = all.iter().rposition(|spare| (size..=2 * size).contains(&spare.len())).map(|at| all.remove(at));
        drop((all, current));
        // Full segments differ by a record, so rounding up lets one's buffer serve the next.
        let buffer = spare.or_else(|| Some(AlignedBuffer::contiguous(size.next_multiple_of(SIZE_MIN))));
        Ok(Download::Mapped(Mapped { buffer, filled: 0, spares }))
    }
}

impl Download {
    pub fn extend(&mut self, part: &[u8]) {
        match self {
            Download::Growing(bytes) => bytes.extend_from_slice(part),
            Download::Mapped(mapped) => match mapped.room().get_mut(..part.len()) {
                Some(room) => {
                    room.copy_from_slice(part);
                    mapped.filled += part.len();
                }
                // The object is longer than it was said to be, which is for its checks to judge.
                None => *self = Download::Growing([mapped.as_ref(), part].concat()),
            },
        }
    }

    pub fn read_to_end(&mut self, mut input: impl Read) -> io::Result<()> {
        let mapped = match self {
            Download::Growing(bytes) => return input.read_to_end(bytes).map(drop),
            Download::Mapped(mapped) => mapped,
        };
        while !mapped.room().is_empty() {
            match input.read(mapped.room()) {
                Ok(0) => return Ok(()),
                Ok(count) => mapped.filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        let mut rest = Vec::new();
        input.read_to_end(&mut rest)?;
        self.extend(&rest);
        Ok(())
    }

    pub fn finish(self) -> Bytes {
        match self {
            Download::Growing(bytes) => bytes.into(),
            Download::Mapped(mapped) => Bytes::from_owner(mapped),
        }
    }
}

impl Mapped {
    fn room(&mut self) -> &mut [u8] {
        &mut self.buffer.as_deref_mut().unwrap_or_default()[self.filled..]
    }
}

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &self.buffer.as_deref().unwrap_or_default()[..self.filled]
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let mut spares = lock(&self.spares);
        spares.extend(self.buffer.take());
        while spares.iter().map(|spare| spare.len()).sum::<usize>() > SPARE_SIZE_MAX {
            spares.remove(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_while_another_is_out() {
        let downloads = Downloads::default();
        let begin = |size| downloads.begin(size, u64::MAX).unwrap();
        let (mut first, second) = (begin(3 << 20), begin(3 << 20));
        first.extend(b"older");
        let address = first.finish().as_ptr();
        let mut third = begin((3 << 20) - 100);
        third.extend(b"new");
        let third = third.finish();
        assert_eq!((third.as_ptr(), &third[..]), (address, &b"new"[..]));
        drop((second, third));
        assert!(lock(&downloads.0).upgrade().is_none());
    }

    #[test]
    fn an_object_arrives_whole_whatever_size_was_announced() {
        let downloads = Downloads::default();
        let object: Vec<u8> = (0..2 * SIZE_MIN).map(|at| (at % 251) as u8).collect();
        for announced in [0, SIZE_MIN, 2 * SIZE_MIN, 3 * SIZE_MIN] {
            let begin = || downloads.begin(announced as u64, u64::MAX).unwrap();
            let (mut streamed, mut read) = (begin(), begin());
            object.chunks(70_000).for_each(|part| streamed.extend(part));
            read.read_to_end(&object[..]).unwrap();
            assert!(streamed.finish() == object && read.finish() == object, "{announced} bytes announced");
        }
    }
}
