//! Memory that is aligned for direct I/O.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};
use std::{fmt, ptr, slice};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use crate::memory::{HUGE_PAGE_SIZE, prefer_huge_pages};

/// The unit of disk I/O: offsets, lengths and buffer addresses are multiples of it.
pub const BLOCK_SIZE: usize = 4096;

/// Bytes that start at a multiple of [`BLOCK_SIZE`].
///
/// Each buffer is a mapping of its own, so a page costs no memory until it is touched. Creating one is a system
/// call: keep it and reuse it.
pub struct AlignedBuffer {
    /// The mapping, of which the buffer may be a part.
    mapping: (*mut std::ffi::c_void, usize),
    start: *mut u8,
    len: usize,
}

// SAFETY: the buffer owns its mapping, as a `Box<[u8]>` owns its allocation.
unsafe impl Send for AlignedBuffer {}
// SAFETY: a shared reference gives read access only.
unsafe impl Sync for AlignedBuffer {}

impl AlignedBuffer {
    /// Allocates `len` zero bytes. Like `Vec`, it aborts if there is no memory.
    pub fn zeroed(len: usize) -> AlignedBuffer {
        let layout = Layout::from_size_align(len, BLOCK_SIZE).expect("buffer length overflows");
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new anonymous mapping at an address the kernel chooses overlaps nothing.
        let mapped = unsafe { mmap_anonymous(ptr::null_mut(), len.max(1), protection, MapFlags::PRIVATE) };
        let start = mapped.unwrap_or_else(|_| handle_alloc_error(layout));
        AlignedBuffer { mapping: (start, len.max(1)), start: start.cast(), len }
    }

    /// Uses huge pages, if the kernel has some. A direct write then pins one page, and reaches the device in one piece.
    pub fn contiguous(len: usize) -> AlignedBuffer {
        let mut buffer = AlignedBuffer::zeroed(len.next_multiple_of(HUGE_PAGE_SIZE) + HUGE_PAGE_SIZE);
        buffer.start = buffer.start.map_addr(|start| start.next_multiple_of(HUGE_PAGE_SIZE));
        buffer.len = len.next_multiple_of(HUGE_PAGE_SIZE);
        prefer_huge_pages(&buffer);
        buffer.len = len;
        buffer
    }

    /// Avoids huge pages, which would make memory that mostly stays untouched resident all at once.
    pub(crate) fn sparse(len: usize) -> AlignedBuffer {
        let buffer = AlignedBuffer::zeroed(len);
        // SAFETY: the range is our own mapping, and this advice leaves its contents alone. Failure is harmless.
        let _ = unsafe { madvise(buffer.start.cast(), len, Advice::LinuxNoHugepage) };
        buffer
    }

    /// The address, without making a reference to bytes that the kernel may be writing.
    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Deref for AlignedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping holds `len` initialised bytes and lives as long as `self`.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for AlignedBuffer {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `zeroed`, and no borrow of it is left.
        let _ = unsafe { munmap(self.mapping.0, self.mapping.1) };
    }
}

impl fmt::Debug for AlignedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AlignedBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}
