//! The one write that a driver may have outstanding.

use std::sync::Arc;
use std::{io, mem};

use crate::{AlignedBuffer, BLOCK_SIZE, Disk, disk};

#[derive(Debug)]
enum State {
    Idle,
    /// The kernel may be reading the buffer.
    Writing {
        offset: u64,
        length: usize,
    },
    /// The result is still to be delivered.
    Ended(io::Result<()>),
}

/// The disk, the write buffer, and the rule that the buffer is out of reach until a write's result is delivered.
#[derive(Debug)]
pub(super) struct WriteSlot {
    disk: Arc<Disk>,
    buffer: AlignedBuffer,
    state: State,
}

impl WriteSlot {
    pub fn new(disk: Arc<Disk>, write_size_max: usize) -> WriteSlot {
        let buffer = AlignedBuffer::contiguous(write_size_max.next_multiple_of(BLOCK_SIZE));
        WriteSlot { disk, buffer, state: State::Idle }
    }

    pub fn buffer(&mut self) -> Option<&mut [u8]> {
        matches!(self.state, State::Idle).then_some(&mut self.buffer)
    }

    /// Returns what to write and where. An invalid write ends at once, and returns `None`.
    pub fn begin(&mut self, offset: u64, length: usize) -> Option<(&Disk, &[u8])> {
        assert!(matches!(self.state, State::Idle), "a write is already outstanding");
        // io_uring reports a write's length as an `i32`.
        let length_max = self.buffer.len().min(i32::MAX as usize);
        let valid = if length > length_max {
            let message = format!("a write of {length} bytes exceeds the limit of {length_max}");
            Err(io::Error::new(io::ErrorKind::InvalidInput, message))
        } else {
            disk::check_aligned(offset, &self.buffer[..length])
        };
        if valid.is_err() {
            self.state = State::Ended(valid);
            return None;
        }
        self.state = State::Writing { offset, length };
        Some((&self.disk, &self.buffer[..length]))
    }

    /// The write that has begun and not ended, with its offset.
    pub fn outstanding(&self) -> (&Disk, u64, &[u8]) {
        let State::Writing { offset, length } = self.state else { panic!("no write is outstanding") };
        (&self.disk, offset, &self.buffer[..length])
    }

    /// Records how many bytes the kernel wrote.
    pub fn end(&mut self, written: io::Result<usize>) {
        let State::Writing { length, .. } = self.state else { panic!("a write ended that had not begun") };
        self.state = State::Ended(written.and_then(|written| disk::check_complete(written, length)));
    }

    pub fn is_writing(&self) -> bool {
        matches!(self.state, State::Writing { .. })
    }

    /// Takes the result of a write that has ended, which frees the buffer.
    pub fn take_result(&mut self) -> Option<io::Result<()>> {
        match mem::replace(&mut self.state, State::Idle) {
            State::Ended(result) => Some(result),
            state => {
                self.state = state;
                None
            }
        }
    }
}
