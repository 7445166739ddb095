//! Several reads of a file at once, so that their caller waits for the disk only once.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use io_uring::{IoUring, opcode, types};

use crate::AlignedBuffer;

const READS_MAX: usize = 4;
const BUFFER_SIZE: usize = 64 << 10;
/// Each ring takes a descriptor. With more callers than this, the disk is busy enough with one read from each.
const READERS_MAX: usize = 32;

static IDLE: Mutex<Vec<Reader>> = Mutex::new(Vec::new());
/// Counts the attempts too, so a kernel that refuses io_uring is soon left alone.
static MADE: AtomicUsize = AtomicUsize::new(0);

struct Reader {
    ring: IoUring,
    /// The kernel reads into this, since a caller's memory could not be kept from it if waiting fails.
    buffer: AlignedBuffer,
    /// After a fork, the ring is still the parent's.
    process: u32,
}

/// Fills each buffer from its offset. Sizes and offsets must suit the file's direct I/O. Without io_uring, the reads go one
/// after the other.
pub fn read_together(file: &File, reads: &mut [(u64, &mut [u8])]) -> io::Result<()> {
    let size: usize = reads.iter().map(|(_, buffer)| buffer.len()).sum();
    let mut is_done = [false; READS_MAX];
    if (2..=READS_MAX).contains(&reads.len())
        && size <= BUFFER_SIZE
        && let Some(mut reader) = Reader::take()
    {
        match reader.read(file, reads, &mut is_done) {
            Ok(()) => IDLE.lock().unwrap_or_else(PoisonError::into_inner).push(reader),
            Err(_) => std::mem::forget(reader),
        }
    }
    // A read that has failed or come up short is made again, for its error.
    let left = reads.iter_mut().enumerate().filter(|(index, _)| is_done.get(*index) != Some(&true));
    left.map(|(_, read)| read).try_for_each(|(offset, buffer)| file.read_exact_at(buffer, *offset))
}

impl Reader {
    fn take() -> Option<Reader> {
        let process = std::process::id();
        let idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner).pop();
        idle.filter(|reader| reader.process == process).or_else(|| {
            MADE.fetch_update(Relaxed, Relaxed, |made| (made < READERS_MAX).then_some(made + 1)).ok()?;
            let ring = IoUring::builder().setup_coop_taskrun().build(READS_MAX as u32).ok()?;
            Some(Reader { ring, buffer: AlignedBuffer::zeroed(BUFFER_SIZE), process })
        })
    }

    /// After an error, reads may still be running, so the reader must never be dropped or used again.
    fn read(&mut self, file: &File, reads: &mut [(u64, &mut [u8])], is_done: &mut [bool]) -> io::Result<()> {
        let mut starts = [0; READS_MAX + 1];
        for (index, (offset, buffer)) in reads.iter().enumerate() {
            starts[index + 1] = starts[index] + buffer.len();
            let address = self.buffer.start().wrapping_add(starts[index]);
            let read = opcode::Read::new(types::Fd(file.as_raw_fd()), address, buffer.len() as u32).offset(*offset);
            // SAFETY: the range is within our buffer, which nobody touches or frees until the read has completed.
            unsafe { self.ring.submission().push(&read.build().user_data(index as u64)) }.map_err(io::Error::other)?;
        }
        while self.ring.completion().len() < reads.len() {
            match self.ring.submit_and_wait(reads.len()) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        for completion in self.ring.completion() {
            let index = completion.user_data() as usize;
            is_done[index] = usize::try_from(completion.result()) == Ok(reads[index].1.len());
            reads[index].1.copy_from_slice(&self.buffer[starts[index]..starts[index + 1]]);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn each_buffer_gets_its_own_bytes_and_a_short_file_is_an_error() {
        let mut file = tempfile::tempfile().unwrap();
        (0..8).for_each(|block| file.write_all(&[block; 4096]).unwrap());
        for count in 0..=6 {
            let mut buffers = vec![[9; 4096]; count];
            let offsets = (0..8).rev().map(|block| block * 4096);
            read_together(&file, &mut offsets.zip(buffers.iter_mut().map(|it| &mut it[..])).collect::<Vec<_>>())
                .unwrap();
            assert!(buffers.iter().zip((0..8).rev()).all(|(buffer, block)| *buffer == [block; 4096]));
        }
        let error = read_together(&file, &mut [(0, &mut [0; 4096]), (7 * 4096, &mut [0; 8192])]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }
}
