//! The control messages that go with a datagram: the size of its segments, and its address on this machine.

use std::net::IpAddr;

use libc::c_int;

use super::address::field;

/// Each message starts at a multiple of this, with its length, then its level and its type.
const WORD: usize = size_of::<usize>();
const HEADER_SIZE: usize = size_of::<libc::cmsghdr>();
/// Holds one message of each kind.
pub(crate) const CONTROL_SIZE: usize = space(size_of::<c_int>()) + space(size_of::<libc::in6_pktinfo>());

const fn space(value_size: usize) -> usize {
    HEADER_SIZE + value_size.next_multiple_of(WORD)
}

/// What the kernel says about a received message.
#[derive(Default)]
pub(super) struct IncomingControl {
    pub segment_size: Option<usize>,
    /// The address that it was sent to. That is in the socket's family, so it may be IPv4-mapped.
    pub local: Option<IpAddr>,
}

impl IncomingControl {
    pub fn decode(mut bytes: &[u8]) -> IncomingControl {
        let mut control = IncomingControl::default();
        while let Some(value) = field(bytes, 0).and_then(|length| bytes.get(HEADER_SIZE..usize::from_ne_bytes(length)))
        {
            let integer = |offset| field(bytes, offset).map_or(0, c_int::from_ne_bytes);
            match (integer(WORD), integer(WORD + 4)) {
                (libc::SOL_UDP, libc::UDP_GRO) => control.segment_size = integer(HEADER_SIZE).try_into().ok(),
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => control.local = field::<4>(value, 4).map(IpAddr::from),
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => control.local = field::<16>(value, 0).map(IpAddr::from),
                _ => {}
            }
            bytes = bytes.get(space(value.len())..).unwrap_or_default();
        }
        control
    }
}

/// What the kernel is told about a message to send.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(super) struct OutgoingControl {
    pub bytes: [u8; CONTROL_SIZE],
    pub size: usize,
}

impl OutgoingControl {
    pub const EMPTY: OutgoingControl = OutgoingControl { bytes: [0; CONTROL_SIZE], size: 0 };

    pub fn set_segment_size(&mut self, size: u16) {
        self.push(libc::SOL_UDP, libc::UDP_SEGMENT, size_of::<u16>()).copy_from_slice(&size.to_ne_bytes());
    }

    /// The interface stays 0, which leaves it to the route.
    pub fn set_source(&mut self, source: IpAddr) {
        match source {
            IpAddr::V4(ip) => self.push(libc::IPPROTO_IP, libc::IP_PKTINFO, size_of::<libc::in_pktinfo>())[4..8]
                .copy_from_slice(&ip.octets()),
            IpAddr::V6(ip) => self.push(libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, size_of::<libc::in6_pktinfo>())[..16]
                .copy_from_slice(&ip.octets()),
        }
    }

    /// Returns the room for the value.
    fn push(&mut self, level: c_int, kind: c_int, value_size: usize) -> &mut [u8] {
        let message = &mut self.bytes[self.size..][..HEADER_SIZE + value_size];
        message[..WORD].copy_from_slice(&(HEADER_SIZE + value_size).to_ne_bytes());
        message[WORD..][..4].copy_from_slice(&level.to_ne_bytes());
        message[WORD + 4..][..4].copy_from_slice(&kind.to_ne_bytes());
        self.size += space(value_size);
        &mut message[HEADER_SIZE..]
    }
}
