//! Packing frames into datagrams.

use std::net::SocketAddr;

use crate::format::codec;
use crate::secure::Session;
use crate::wire::envelope::ENCRYPTION_SIZE;
use crate::wire::{CLEAR, FIELDS_SIZE, Frame, HEADER_SIZE, Header, Versions};

/// Padding takes at most one part in this many of a datagram.
const PADDING_SHARE: usize = 6;

/// Datagrams that are ready to send, back to back. The driver reuses it, so sending allocates nothing.
#[derive(Debug, Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    datagrams: Vec<(SocketAddr, usize)>,
    /// A datagram that is yet to be encrypted.
    plain: Vec<u8>,
}

impl Outbox {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The destination and size of each datagram.
    pub fn datagrams(&self) -> &[(SocketAddr, usize)] {
        &self.datagrams
    }

    pub fn iter(&self) -> impl Iterator<Item = (SocketAddr, &[u8])> {
        self.datagrams.iter().scan(0, |at, &(to, size)| {
            *at += size;
            Some((to, &self.bytes[*at - size..*at]))
        })
    }

    pub fn is_empty(&self) -> bool {
        self.datagrams.is_empty()
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.datagrams.clear();
    }

    /// Moves all of `other` to the end of this outbox.
    pub fn append(&mut self, other: &mut Outbox) {
        if self.is_empty() {
            std::mem::swap(self, other);
        } else {
            self.bytes.append(&mut other.bytes);
            self.datagrams.append(&mut other.datagrams);
        }
    }

    /// Adds a datagram that is complete.
    pub(crate) fn push(&mut self, to: SocketAddr, datagram: &[u8]) {
        self.bytes.extend_from_slice(datagram);
        self.datagrams.push((to, datagram.len()));
    }

    /// Begins datagrams to `to`. Without a session, they go in the clear.
    pub fn pack(&mut self, to: SocketAddr, header: Header, session: Option<Session>) -> Packer<'_> {
        Packer { outbox: self, to, header, session, start: None, previous_size: 0 }
    }
}

/// Fills datagrams for one destination. Dropping it finishes the last one.
#[derive(Debug)]
pub struct Packer<'a> {
    outbox: &'a mut Outbox,
    to: SocketAddr,
    /// Applies from the next datagram on.
    pub header: Header,
    session: Option<Session>,
    /// Where the current datagram's frames start in its buffer.
    start: Option<usize>,
    previous_size: usize,
}

impl Packer<'_> {
    fn buffer(&mut self) -> &mut Vec<u8> {
        if self.session.is_some() { &mut self.outbox.plain } else { &mut self.outbox.bytes }
    }

    /// What a datagram takes besides its frames.
    fn overhead(&self) -> usize {
        if self.session.is_some() { ENCRYPTION_SIZE + FIELDS_SIZE } else { HEADER_SIZE }
    }

    /// The current datagram's, as it will be sent.
    pub fn size(&self) -> usize {
        let end = if self.session.is_some() { self.outbox.plain.len() } else { self.outbox.bytes.len() };
        self.overhead() + self.start.map_or(0, |start| end - start)
    }

    /// The bytes of frames that the current datagram can still take.
    pub fn room(&self) -> usize {
        self.header.datagram_size - self.size()
    }

    pub fn room_when_fresh(&self) -> usize {
        self.header.datagram_size - self.overhead()
    }

    pub fn is_fresh(&self) -> bool {
        self.start.is_none()
    }

    /// Starts a datagram unless one is under way. One with no frames is a message too.
    pub fn begin(&mut self) {
        if self.start.is_none() {
            if self.session.is_none() {
                self.outbox.bytes.extend_from_slice(&CLEAR);
                self.outbox.bytes.extend_from_slice(&[Versions::OURS.newest, 0, 0, 0, 0]);
            }
            let header = self.header;
            let buffer = self.buffer();
            header.encode(buffer);
            self.start = Some(buffer.len());
        }
    }

    pub fn push(&mut self, frame: &Frame<'_>) {
        self.push_with(|bytes| frame.encode(bytes));
    }

    pub fn push_encoded(&mut self, frames: &[u8]) {
        self.push_with(|bytes| bytes.extend_from_slice(frames));
    }

    fn push_with(&mut self, write: impl Fn(&mut Vec<u8>)) {
        self.begin();
        let room = self.room();
        let buffer = self.buffer();
        let before = buffer.len();
        write(buffer);
        let size = buffer.len() - before;
        if size > room {
            buffer.truncate(before);
            assert!(size <= self.room_when_fresh(), "a frame fits an empty datagram");
            self.finish_full();
            self.begin();
            write(self.buffer());
        }
    }

    /// Adds zeros to the current datagram.
    pub fn pad(&mut self, size: usize) {
        let buffer = self.buffer();
        buffer.resize(buffer.len() + size, 0);
    }

    /// Ends a datagram that another will follow. One that is a little shorter than the last is padded to match,
    /// because the kernel sends a run of equal datagrams at the cost of one.
    pub fn finish_full(&mut self) -> usize {
        let shortfall = self.previous_size.saturating_sub(self.size());
        if !self.is_fresh() && shortfall <= self.previous_size / PADDING_SHARE {
            self.pad(shortfall);
        }
        self.finish()
    }

    /// Ends the current datagram, and returns its size.
    pub fn finish(&mut self) -> usize {
        let size = self.size();
        let Some(start) = self.start.take() else { return 0 };
        let Outbox { bytes, datagrams, plain } = self.outbox;
        match &self.session {
            Some(session) => {
                session.encrypt(plain, bytes);
                plain.clear();
            }
            None => codec::write_checksum(&mut bytes[start - HEADER_SIZE..]),
        }
        datagrams.push((self.to, size));
        self.previous_size = size;
        size
    }
}

impl Drop for Packer<'_> {
    fn drop(&mut self) {
        self.finish();
    }
}
