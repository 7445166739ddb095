//! Counts the bytes on their way to a disk. It can also simulate a compressing drive, by deflating each block.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use btrlog_kv::internal::{Disk, File, names};
use flate2::{Compress, Compression, FlushCompress, Status};

const BLOCK_SIZE: usize = 4096;

/// What a block takes on the drive: zlib at its default level, or the block as it is if that is smaller.
fn compressed_size(block: &[u8]) -> u64 {
    thread_local! {
        static ZLIB: RefCell<Compress> = RefCell::new(Compress::new(Compression::default(), true));
    }
    ZLIB.with_borrow_mut(|zlib| {
        zlib.reset();
        let status = zlib.compress(block, &mut [0; 2 * BLOCK_SIZE], FlushCompress::Finish);
        assert!(matches!(status, Ok(Status::StreamEnd)), "twice a block's size is room enough");
        zlib.total_out().min(block.len() as u64)
    })
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Bytes {
    pub logical: u64,
    pub compressed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Written {
    /// What was written to every file but the log.
    pub data: Bytes,
    pub log: Bytes,
}

#[derive(Debug, Default)]
struct State {
    /// `None` while it is not counting, which saves the time to compress.
    written: Option<Written>,
    /// The offsets of the blocks that are trimmed, for each file.
    trimmed: BTreeMap<String, HashSet<u64>>,
}

#[derive(Clone, Debug)]
pub(super) struct Meter {
    state: Arc<Mutex<State>>,
    /// Otherwise the compressed bytes are the logical ones.
    compresses: bool,
}

impl Meter {
    pub fn new(compresses: bool) -> Meter {
        Meter { state: Arc::default(), compresses }
    }

    pub fn attach(&self, disk: Arc<dyn Disk>) -> Arc<dyn Disk> {
        Arc::new(Metered { inner: disk, name: String::new(), meter: self.clone() })
    }

    pub fn count(&self, work: impl FnOnce() -> crate::Result<()>) -> crate::Result<Written> {
        self.state().written = Some(Written::default());
        work()?;
        Ok(self.state().written.take().unwrap_or_default())
    }

    /// What a closed database takes on the simulated drive, but for its log and the blocks that are trimmed.
    pub fn compressed_space(&self, directory: &Path, mut is_stopped: impl FnMut() -> bool) -> io::Result<u64> {
        let mut space = 0;
        let mut block = [0; BLOCK_SIZE];
        // Much of a file is as it was first filled, or zeroed.
        let mut uniform_sizes = [None; 256];
        for (name, trimmed) in self.state().trimmed.iter().filter(|(name, _)| *name != names::REDO) {
            let file = std::fs::File::open(directory.join(name))?;
            for offset in (0..file.metadata()?.len()).step_by(BLOCK_SIZE).filter(|offset| !trimmed.contains(offset)) {
                if is_stopped() {
                    return Err(io::ErrorKind::Interrupted.into());
                }
                file.read_exact_at(&mut block, offset)?;
                space += match block[1..] == block[..BLOCK_SIZE - 1] {
                    true => *uniform_sizes[usize::from(block[0])].get_or_insert_with(|| compressed_size(&block)),
                    false => compressed_size(&block),
                };
            }
        }
        Ok(space)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A disk, or a file with this name.
#[derive(Debug)]
struct Metered<T: ?Sized> {
    inner: Arc<T>,
    name: String,
    meter: Meter,
}

impl Disk for Metered<dyn Disk> {
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.meter.state().trimmed.entry(name.into()).or_default();
        Ok(Arc::new(Metered { inner: self.inner.open(name)?, name: name.into(), meter: self.meter.clone() }))
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        self.inner.has(name)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.inner.remove(name)
    }

    fn sync(&self) -> io::Result<()> {
        self.inner.sync()
    }
}

impl File for Metered<dyn File> {
    fn size(&self) -> io::Result<u64> {
        self.inner.size()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.inner.read(offset, buffer)
    }

    fn read_each(&self, reads: &mut [(u64, &mut [u8])]) -> io::Result<()> {
        self.inner.read_each(reads)
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.inner.set_size(size)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.inner.write(offset, bytes)?;
        let is_counting = self.meter.state().written.is_some();
        let compressed = match is_counting && self.meter.compresses {
            true => bytes.chunks(BLOCK_SIZE).map(compressed_size).sum(),
            false => bytes.len() as u64,
        };
        let mut state = self.meter.state();
        if let Some(written) = state.written.as_mut().filter(|_| is_counting) {
            let sum = if self.name == names::REDO { &mut written.log } else { &mut written.data };
            sum.logical += bytes.len() as u64;
            sum.compressed += compressed;
        }
        if let Some(trimmed) = state.trimmed.get_mut(&self.name).filter(|trimmed| !trimmed.is_empty()) {
            (offset..offset + bytes.len() as u64).step_by(BLOCK_SIZE).for_each(|block| _ = trimmed.remove(&block));
        }
        Ok(())
    }

    fn trim(&self, offset: u64, length: u64) -> io::Result<()> {
        self.inner.trim(offset, length)?;
        let blocks = (offset..offset + length).step_by(BLOCK_SIZE);
        self.meter.state().trimmed.entry(self.name.clone()).or_default().extend(blocks);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.inner.sync()
    }

    fn allocate(&self, offset: u64, length: u64) -> io::Result<()> {
        self.inner.allocate(offset, length)
    }

    fn next_hole(&self, offset: u64) -> io::Result<u64> {
        self.inner.next_hole(offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kv::buffered::Buffered;

    #[test]
    fn each_block_is_compressed_on_its_own_and_counted_for_its_file() {
        let (directory, meter) = (tempfile::tempdir().unwrap(), Meter::new(true));
        let disk = meter.attach(Buffered::disk(directory.path()));
        let [pages, redo] = [names::PAGES, names::REDO].map(|name| disk.open(name).unwrap());
        let mut noise = [0; BLOCK_SIZE];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        pages.write(0, &noise).unwrap();
        let written = meter.count(|| {
            pages.write(4096, &noise.repeat(2)).unwrap();
            redo.write(0, &[&noise[..100], &[0; BLOCK_SIZE - 100]].concat()).unwrap();
            Ok(())
        });
        let Written { data, log } = written.unwrap();
        assert_eq!(data, Bytes { logical: 8192, compressed: 8192 });
        assert!(log.logical == 4096 && (110..170).contains(&log.compressed), "{log:?}");

        pages.trim(0, 8192).unwrap();
        pages.write(0, &[0; BLOCK_SIZE]).unwrap();
        let space = meter.compressed_space(directory.path(), || false).unwrap();
        assert!((4096 + 10..4096 + 50).contains(&space), "{space}");
    }
}
