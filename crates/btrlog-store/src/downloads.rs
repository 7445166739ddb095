//! Memory for large objects that are being read. Touching fresh pages costs more than the download itself, so a scan
//! uses the same few buffers again. They are freed with the last one that is out.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bytes::Bytes;

/// The allocator keeps smaller ones at hand anyway.
const SIZE_MIN: usize = 1 << 20;
const SPARE_SIZE_MAX: usize = 96 << 20;
/// A size comes from a server, so no more than this is reserved before the bytes arrive.
const RESERVED_SIZE_MAX: u64 = 272 << 20;

type Spares = Mutex<Vec<Vec<u8>>>;

#[derive(Debug, Default)]
pub(crate) struct Downloads(Mutex<Weak<Spares>>);

pub(crate) struct Download {
    pub bytes: Vec<u8>,
    spares: Option<Arc<Spares>>,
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
        let size = size.min(RESERVED_SIZE_MAX) as usize;
        if size < SIZE_MIN {
            return Ok(Download { bytes: Vec::with_capacity(size), spares: None });
        }
        let mut current = lock(&self.0);
        let spares = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&spares);
        let mut all = lock(&spares);
        let spare = all.iter().rposition(|spare| (size..=2 * size).contains(&spare.capacity()));
        // Rounded up, because full segments differ by a record.
        let bytes = spare.map_or_else(|| Vec::with_capacity(size.next_multiple_of(SIZE_MIN)), |at| all.remove(at));
        drop(all);
        Ok(Download { bytes, spares: Some(spares) })
    }
}

impl Download {
    pub fn finish(mut self) -> Bytes {
        if self.spares.is_some() { Bytes::from_owner(self) } else { std::mem::take(&mut self.bytes).into() }
    }
}

impl AsRef<[u8]> for Download {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let Some(spares) = &self.spares else { return };
        let mut spares = lock(spares);
        self.bytes.clear();
        spares.push(std::mem::take(&mut self.bytes));
        while spares.iter().map(Vec::capacity).sum::<usize>() > SPARE_SIZE_MAX {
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
        let (mut first, second) =
            (downloads.begin(3 << 20, u64::MAX).unwrap(), downloads.begin(3 << 20, u64::MAX).unwrap());
        first.bytes.extend_from_slice(b"old");
        let first = first.finish();
        let address = first.as_ptr();
        drop(first);
        let third = downloads.begin((3 << 20) - 100, u64::MAX).unwrap();
        assert_eq!((third.bytes.as_ptr(), third.bytes.len()), (address, 0));
        drop((second, third));
        assert!(lock(&downloads.0).upgrade().is_none());
    }
}
