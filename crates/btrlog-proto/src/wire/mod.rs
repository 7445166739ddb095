//! Datagrams: a header, then frames of any number of logs. `docs/understanding/formats.md` has the layouts.

mod encoding;
pub(crate) mod envelope;
mod frame;

use bytes::BufMut;
pub use envelope::{Encrypted, Envelope, Hello, MAC_SIZE, Notice, Reason, Subject, Versions, Welcome};
pub use frame::{
    Assignment, Body, FRAME_HEADER_SIZE, Fetch, Frame, Held, Holdings, NodeLoad, Ranges, Refusal, Renewal, Renewed,
    Watch,
};

use crate::NodeId;
use crate::format::codec::{self, Input};
use crate::limits::DATAGRAM_SIZES;

pub(crate) const CLEAR: [u8; 3] = *b"bLW";
pub(crate) const FIELDS_SIZE: usize = 21;
/// The size of the header of a datagram in the clear.
pub const HEADER_SIZE: usize = codec::CHECKED_FROM + FIELDS_SIZE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// It goes to the node that the header names.
    Request,
    /// It comes from the node that the header names.
    Reply,
    /// The node that was asked for is not at this address. Any frames hold what is left of its records.
    WrongId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub direction: Direction,
    pub node: NodeId,
    /// Counts the datagrams that carry records, so that the node can give a receipt. Otherwise 0.
    pub number: u64,
    /// The largest datagram that the sender believes this path to carry.
    pub datagram_size: usize,
    /// In a request, the port that it is sent to. In a reply, where to send further requests about its logs.
    /// 0 is the node's well-known port.
    pub reply_to: u16,
}

impl Header {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.node.0);
        out.put_u8(self.direction as u8);
        out.put_u64_le(self.number);
        out.put_u16_le(self.datagram_size as u16);
        out.put_u16_le(self.reply_to);
    }
}

/// A datagram whose checksum holds, or that a session has opened.
#[derive(Clone, Copy, Debug)]
pub struct Datagram<'a> {
    pub header: Header,
    frames: Input<'a>,
}

impl<'a> Datagram<'a> {
    /// Parses a datagram in the clear. `None` for junk: anything truncated, damaged, or not ours.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Option<Datagram<'a>> {
        if !bytes.starts_with(&CLEAR) || bytes.get(3) != Some(&Versions::OURS.newest) {
            return None;
        }
        Datagram::from_plain(codec::checked(bytes)?.0)
    }

    /// Parses the header's fields and the frames, as decryption leaves them.
    #[inline(always)]
    pub(crate) fn from_plain(bytes: &'a [u8]) -> Option<Datagram<'a>> {
        let mut input = Input(bytes);
        let node = NodeId(input.u64()?);
        let direction = *[Direction::Request, Direction::Reply, Direction::WrongId].get(usize::from(input.u8()?))?;
        let number = input.u64().filter(|&number| number < u64::MAX)?;
        let datagram_size = Some(usize::from(input.u16()?)).filter(|size| DATAGRAM_SIZES.contains(size))?;
        let header = Header { direction, node, number, datagram_size, reply_to: input.u16()? };
        Some(Datagram { header, frames: input })
    }

    /// Frames that were taken out of a datagram with this header.
    pub(crate) fn from_parts(header: Header, frames: &'a [u8]) -> Datagram<'a> {
        Datagram { header, frames: Input(frames) }
    }

    /// The frames that have not been taken yet, as they were sent.
    pub fn rest(&self) -> &'a [u8] {
        self.frames.0
    }
}

/// A frame that does not parse. It ends its datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

impl<'a> Iterator for Datagram<'a> {
    type Item = Result<Frame<'a>, Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        // Zeros are padding.
        if self.frames.0.iter().all(|&byte| byte == 0) {
            return None;
        }
        Some(Frame::decode(&mut self.frames).ok_or_else(|| {
            self.frames.rest();
            Malformed
        }))
    }
}
