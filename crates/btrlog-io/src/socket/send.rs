//! Sending many datagrams with few system calls.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering;
use std::{io, ptr};

use super::control::OutgoingControl;
use super::sources::Sources;
use super::{ADDRESS_SIZE, IPV4_PAYLOAD_MAX, Socket, address};
use crate::sys;

/// Messages per `sendmmsg`. Their headers are on the stack, so that threads can share a socket without a lock.
const MESSAGES_MAX: usize = 64;
/// The most datagrams in a GSO message that every kernel accepts.
const SEGMENTS_MAX: usize = 64;

/// What [`Socket::send`] could not hand to the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendReport {
    /// How many datagrams were not sent.
    pub dropped: usize,
    /// Whether any of them exceeded the path MTU; see [`path_datagram_max`](crate::path_datagram_max).
    pub too_large: bool,
}

/// Datagrams and their bytes, back to back.
#[derive(Clone, Copy, Default)]
struct Run<'a> {
    bytes: &'a [u8],
    datagrams: &'a [(SocketAddr, usize)],
}

impl<'a> Run<'a> {
    /// Splits off the longest prefix that can be one message. The run must not be empty.
    fn take_message(&mut self, segments_max: usize) -> Run<'a> {
        let (destination, segment_size) = self.datagrams[0];
        let (mut count, mut size) = (1, segment_size);
        for &(next, length) in self.datagrams[1..].iter().take(segments_max - 1) {
            // An empty datagram would vanish in a batch.
            if next != destination || length == 0 || length > segment_size || size + length > IPV4_PAYLOAD_MAX {
                break;
            }
            count += 1;
            size += length;
            if length < segment_size {
                break;
            }
        }
        let (bytes, bytes_left) = self.bytes.split_at_checked(size).expect("datagram lengths exceed the bytes");
        let (datagrams, datagrams_left) = self.datagrams.split_at(count);
        *self = Run { bytes: bytes_left, datagrams: datagrams_left };
        Run { bytes, datagrams }
    }
}

/// What a message's header points to.
#[derive(Clone, Copy)]
struct Parts {
    destination: [u8; ADDRESS_SIZE],
    payload: libc::iovec,
    control: OutgoingControl,
}

impl Parts {
    const EMPTY: Parts = Parts {
        destination: [0; ADDRESS_SIZE],
        payload: libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 },
        control: OutgoingControl::EMPTY,
    };

    /// Returns a header for `message` that points into it and into `self`.
    fn describe(&mut self, message: Run<'_>, source: Option<IpAddr>, ipv6_socket: bool) -> libc::mmsghdr {
        let (destination, segment_size) = message.datagrams[0];
        self.destination = address::encode(destination, ipv6_socket);
        self.payload = libc::iovec { iov_base: message.bytes.as_ptr().cast_mut().cast(), iov_len: message.bytes.len() };
        let mut header = sys::empty_header();
        header.msg_hdr.msg_name = (&raw mut self.destination).cast();
        header.msg_hdr.msg_namelen = ADDRESS_SIZE as _;
        header.msg_hdr.msg_iov = &raw mut self.payload;
        header.msg_hdr.msg_iovlen = 1;
        if message.datagrams.len() > 1 {
            // It fits, because the whole message does.
            self.control.set_segment_size(segment_size as u16);
        }
        if let Some(source) = source {
            self.control.set_source(source);
        }
        if self.control.size > 0 {
            header.msg_hdr.msg_controllen = self.control.size as _;
            header.msg_hdr.msg_control = (&raw mut self.control.bytes).cast();
        }
        header
    }
}

impl Socket {
    /// Sends `datagrams`, each a destination and the length of its slice of `bytes`; the slices are consecutive.
    ///
    /// Never blocks or fails: a datagram that can't be sent is dropped and counted, and the rest still go.
    /// Consecutive datagrams of one size to one destination (the last may be shorter) cross the kernel as a single
    /// packet, so group them that way.
    ///
    /// # Panics
    ///
    /// If the lengths add up to more than `bytes` holds.
    pub fn send(&self, bytes: &[u8], datagrams: &[(SocketAddr, usize)]) -> SendReport {
        let segments_max = if self.segmenting.load(Ordering::Relaxed) { SEGMENTS_MAX } else { 1 };
        let mut report = SendReport::default();
        self.send_run(Run { bytes, datagrams }, segments_max, self.sources.as_ref(), &mut report);
        report
    }

    fn send_run(&self, mut run: Run<'_>, segments_max: usize, sources: Option<&Sources>, report: &mut SendReport) {
        while !run.datagrams.is_empty() {
            let mut messages = [Run::default(); MESSAGES_MAX];
            let mut parts = [Parts::EMPTY; MESSAGES_MAX];
            let mut headers = [sys::empty_header(); MESSAGES_MAX];
            let mut count = 0;
            for parts in &mut parts {
                if run.datagrams.is_empty() {
                    break;
                }
                messages[count] = run.take_message(segments_max);
                let source = sources.and_then(|sources| sources.get(messages[count].datagrams[0].0));
                headers[count] = parts.describe(messages[count], source, self.ipv6);
                count += 1;
            }

            // sendmmsg stops at a message that fails, and gives its error only when that message comes first.
            let mut next = 0;
            while next < count {
                let left = &mut headers[next..count];
                // SAFETY: the headers point into `parts` and the caller's bytes, which are alive and unmoved.
                let result = sys::check(unsafe {
                    libc::sendmmsg(self.udp.as_raw_fd(), left.as_mut_ptr(), left.len() as _, libc::MSG_DONTWAIT as _)
                });
                next += result.unwrap_or_else(|error| {
                    self.handle_refusal(messages[next], &error, sources, report);
                    1
                });
            }
        }
    }

    fn handle_refusal(&self, message: Run<'_>, error: &io::Error, sources: Option<&Sources>, report: &mut SendReport) {
        let code = error.raw_os_error().unwrap_or(0);
        // Segments above the MTU give EINVAL or EMSGSIZE, by kernel version; a device that can't segment gives EIO.
        let may_be_segmentation = matches!(code, libc::EINVAL | libc::EMSGSIZE | libc::EIO | libc::EOPNOTSUPP);
        // The machine may have lost that address since, and another is better than none.
        let may_be_source = matches!(code, libc::EINVAL | libc::ENETUNREACH | libc::EADDRNOTAVAIL);
        if may_be_source && sources.is_some_and(|sources| sources.get(message.datagrams[0].0).is_some()) {
            self.send_run(message, message.datagrams.len(), None, report);
        } else if message.datagrams.len() > 1 && may_be_segmentation {
            let dropped_before = report.dropped;
            self.send_run(message, 1, sources, report);
            // They all went singly, so the fault was neither their size nor their destination.
            if report.dropped == dropped_before {
                self.segmenting.store(false, Ordering::Relaxed);
            }
        } else {
            report.dropped += message.datagrams.len();
            report.too_large |= code == libc::EMSGSIZE;
        }
    }
}
