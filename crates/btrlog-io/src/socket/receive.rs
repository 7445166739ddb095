//! Receiving many datagrams with one system call, and splitting the batches that the kernel has merged (GRO).

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::{fmt, io, ptr};

use libc::c_int;

pub(crate) use super::control::CONTROL_SIZE;
use super::control::IncomingControl;
use super::{ADDRESS_SIZE, Socket, address};
use crate::{AlignedBuffer, sys};

/// Holds any datagram and any GRO batch.
pub(crate) const PAYLOAD_SIZE: usize = 64 << 10;
/// The kernel's limit for one `recvmmsg`.
const BUFFERS_MAX: usize = libc::UIO_MAXIOV as usize;

/// One message as the kernel returns it: a datagram or a batch of them.
pub(crate) struct Message<'a> {
    pub sender: &'a [u8],
    pub control: &'a [u8],
    pub payload: &'a [u8],
    pub flags: c_int,
}

impl Message<'_> {
    /// Calls `each` per datagram and returns how many there were. `socket` is the one that received it.
    pub fn split(&self, socket: &Socket, mut each: impl FnMut(SocketAddr, &[u8])) -> usize {
        // Losing a datagram is allowed; delivering part of one, or several as one, is not.
        if self.flags & (libc::MSG_TRUNC | libc::MSG_CTRUNC) != 0 {
            return 0;
        }
        let Some(from) = address::decode(self.sender) else { return 0 };
        let IncomingControl { segment_size, local } = IncomingControl::decode(self.control);
        if let Some((sources, local)) = socket.sources.as_ref().zip(local) {
            sources.note(from, local);
        }
        match segment_size {
            Some(size) if size > 0 && size < self.payload.len() => {
                self.payload.chunks(size).for_each(|datagram| each(from, datagram));
                self.payload.len().div_ceil(size)
            }
            _ => {
                each(from, self.payload);
                1
            }
        }
    }
}

/// What a message's header points to.
#[derive(Clone, Copy)]
struct Parts {
    sender: [u8; ADDRESS_SIZE],
    control: [u8; CONTROL_SIZE],
    payload: libc::iovec,
}

/// Room for one [`Socket::receive`]. Keep it between calls.
pub struct ReceiveBuffers {
    payloads: AlignedBuffer,
    parts: Vec<Parts>,
    headers: Vec<libc::mmsghdr>,
    /// How many headers, from the first, need setting up: the kernel changes only those that it fills.
    stale: usize,
}

// SAFETY: the raw pointers lead only into heap memory that the value owns.
unsafe impl Send for ReceiveBuffers {}

impl ReceiveBuffers {
    /// Reserves `count` buffers (at least 1, at most 1,024) of 64 KiB. A page takes memory only once it is used.
    pub fn new(count: usize) -> ReceiveBuffers {
        let count = count.clamp(1, BUFFERS_MAX);
        let payload = libc::iovec { iov_base: ptr::null_mut(), iov_len: PAYLOAD_SIZE };
        ReceiveBuffers {
            payloads: AlignedBuffer::sparse(count * PAYLOAD_SIZE),
            parts: vec![Parts { sender: [0; ADDRESS_SIZE], control: [0; CONTROL_SIZE], payload }; count],
            headers: vec![sys::empty_header(); count],
            stale: count,
        }
    }

    fn prepare(&mut self) {
        for index in 0..std::mem::take(&mut self.stale) {
            // SAFETY: `index` is in bounds. Indexing would borrow the whole slice and so invalidate the pointers
            // that the other headers hold.
            let parts = unsafe { &mut *self.parts.as_mut_ptr().add(index) };
            parts.payload.iov_base = self.payloads.start().wrapping_add(index * PAYLOAD_SIZE).cast();
            let header = &mut self.headers[index].msg_hdr;
            header.msg_name = (&raw mut parts.sender).cast();
            header.msg_namelen = ADDRESS_SIZE as _;
            header.msg_control = (&raw mut parts.control).cast();
            header.msg_controllen = CONTROL_SIZE as _;
            header.msg_iov = &raw mut parts.payload;
            header.msg_iovlen = 1;
        }
    }

    fn message(&self, index: usize) -> Message<'_> {
        let (header, parts) = (&self.headers[index], &self.parts[index]);
        Message {
            sender: &parts.sender,
            control: &parts.control[..CONTROL_SIZE.min(header.msg_hdr.msg_controllen as _)],
            payload: &self.payloads[index * PAYLOAD_SIZE..][..header.msg_len as usize],
            flags: header.msg_hdr.msg_flags,
        }
    }
}

impl fmt::Debug for ReceiveBuffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveBuffers").field("count", &self.headers.len()).finish_non_exhaustive()
    }
}

impl Socket {
    /// Calls `each` with the sender and bytes of the datagrams that are waiting, and returns how many there were.
    ///
    /// Never blocks. It makes one system call, so more may be waiting afterwards. One buffer can take a batch of
    /// datagrams, so the result can exceed the number of buffers.
    pub fn receive(&self, buffers: &mut ReceiveBuffers, mut each: impl FnMut(SocketAddr, &[u8])) -> io::Result<usize> {
        buffers.prepare();
        let headers = buffers.headers.as_mut_ptr();
        let count = buffers.headers.len();
        // SAFETY: each header points to its own part of `buffers`, with the right lengths, and we hold `buffers`
        // exclusively.
        let result = sys::check(unsafe {
            libc::recvmmsg(self.udp.as_raw_fd(), headers, count as _, libc::MSG_DONTWAIT as _, ptr::null_mut())
        });
        buffers.stale = match result {
            Ok(filled) => filled,
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => 0,
            Err(error) => return Err(error),
        };
        Ok((0..buffers.stale).map(|index| buffers.message(index).split(self, &mut each)).sum())
    }
}
