//! The buffers that a multishot receive fills, and the ring through which the kernel gets them back.

use std::{fmt, io, slice};

use io_uring::Submitter;
use io_uring::types::{BufRingEntry, RecvMsgOut};

use crate::socket::ADDRESS_SIZE;
use crate::socket::receive::{CONTROL_SIZE, Message, PAYLOAD_SIZE};
use crate::{AlignedBuffer, sys};

pub(super) const GROUP: u16 = 0;
/// It must be a power of two. When all are in use, datagrams wait in the socket. More would take more cache.
pub(super) const BUFFER_COUNT: u16 = 64;
/// The kernel puts a 16-byte header, the sender and the control message before the payload.
const BUFFER_SIZE: usize = (16 + ADDRESS_SIZE + CONTROL_SIZE + PAYLOAD_SIZE).next_multiple_of(64);

pub(super) struct BufferRing {
    entries: AlignedBuffer,
    buffers: AlignedBuffer,
    /// Tells the kernel how much of a buffer to set aside for the sender and the control message.
    layout: Box<libc::msghdr>,
    tail: u16,
}

impl BufferRing {
    /// Creates the buffers and gives all of them to the kernel.
    ///
    /// # Safety
    ///
    /// The result must outlive every receive on this io_uring that selects from [`GROUP`].
    pub unsafe fn register(submitter: &Submitter<'_>) -> io::Result<BufferRing> {
        let mut layout = Box::new(sys::empty_header().msg_hdr);
        layout.msg_namelen = ADDRESS_SIZE as _;
        layout.msg_controllen = CONTROL_SIZE as _;
        let mut ring = BufferRing {
            entries: AlignedBuffer::zeroed(usize::from(BUFFER_COUNT) * size_of::<BufRingEntry>()),
            buffers: AlignedBuffer::sparse(usize::from(BUFFER_COUNT) * BUFFER_SIZE),
            layout,
            tail: 0,
        };
        // SAFETY: `entries` is page-aligned and holds that many entries; the caller keeps it alive while in use.
        unsafe { submitter.register_buf_ring_with_flags(ring.entries.start() as u64, BUFFER_COUNT, GROUP, 0)? };
        (0..BUFFER_COUNT).for_each(|id| ring.provide(id));
        Ok(ring)
    }

    pub fn layout(&self) -> *const libc::msghdr {
        &raw const *self.layout
    }

    /// Lends the message in buffer `id` to `read`, then gives the buffer back to the kernel.
    ///
    /// # Safety
    ///
    /// `id` and `length` must come from a receive's completion, and each completion may be used only once.
    pub unsafe fn consume(&mut self, id: u16, length: usize, read: impl FnOnce(Message<'_>)) {
        assert!(id < BUFFER_COUNT && length <= BUFFER_SIZE);
        // SAFETY: the range is within one buffer, which the kernel leaves alone until it is provided again.
        let bytes = unsafe { slice::from_raw_parts(self.address(id), length) };
        if let Ok(message) = RecvMsgOut::parse(bytes, &self.layout) {
            read(Message {
                sender: message.name_data(),
                control: message.control_data(),
                payload: message.payload_data(),
                flags: message.flags() as libc::c_int,
            });
        }
        self.provide(id);
    }

    fn address(&self, id: u16) -> *mut u8 {
        self.buffers.start().wrapping_add(usize::from(id) * BUFFER_SIZE)
    }

    fn provide(&mut self, id: u16) {
        let entries = self.entries.start().cast::<BufRingEntry>();
        // SAFETY: the index is in bounds. The ring has an entry per buffer and we hold one buffer, so the entry at
        // the tail is free; the kernel looks at it only after the tail has moved.
        let entry = unsafe { &mut *entries.add(usize::from(self.tail % BUFFER_COUNT)) };
        entry.set_addr(self.address(id) as u64);
        entry.set_len(BUFFER_SIZE as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: `entries` is the start of the registered ring.
        unsafe { BufRingEntry::publish_tail(entries, self.tail) };
    }
}

impl fmt::Debug for BufferRing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferRing").field("tail", &self.tail).finish_non_exhaustive()
    }
}
