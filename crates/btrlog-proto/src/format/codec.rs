//! Reading little-endian fields from bytes that nobody vouches for.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytes::BufMut;

use crate::Lsn;

pub(crate) const ADDRESS_SIZE: usize = 18;

/// Every method returns `None` where the input is too short or out of range.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn bytes(&mut self, size: usize) -> Option<&'a [u8]> {
        self.0.split_off(..size)
    }

    pub fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    pub fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn flag(&mut self) -> Option<bool> {
        self.u8().filter(|&byte| byte <= 1).map(|byte| byte == 1)
    }

    pub fn lsn(&mut self) -> Option<Lsn> {
        self.u64().map(Lsn).filter(|&lsn| lsn <= Lsn::MAX)
    }

    /// The LSN of a record, which is never 0.
    pub fn record_lsn(&mut self) -> Option<Lsn> {
        self.lsn().filter(|&lsn| lsn >= Lsn::FIRST)
    }

    pub fn address(&mut self) -> Option<SocketAddr> {
        Some(SocketAddr::new(Ipv6Addr::from(self.array::<16>()?).to_canonical(), self.u16()?))
    }
}

pub(crate) fn put_address(out: &mut Vec<u8>, address: SocketAddr) {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    out.put_slice(&ip.octets());
    out.put_u16_le(address.port());
}

/// Up to here, a call into the CRC library costs more than copying its input does.
const JOINED_SIZE_MAX: usize = 256;

/// CRC-32C. It is worth keeping for a run of records.
// The library takes whole words only from an aligned address on, so `joined` starts at one.
#[repr(C, align(8))]
pub(crate) struct Crc {
    joined: [u8; JOINED_SIZE_MAX],
    /// Making one costs about as much as a small record's checksum, so that waits for a large one.
    digest: Option<crc_fast::Digest>,
}

impl Crc {
    #[inline]
    pub fn new() -> Crc {
        Crc { joined: [0; JOINED_SIZE_MAX], digest: None }
    }

    /// The checksum of the two parts, one after the other.
    #[inline]
    pub fn of(&mut self, head: &[u8], rest: &[u8]) -> u32 {
        if let Some(joined) = self.joined.get_mut(..head.len() + rest.len()) {
            joined[..head.len()].copy_from_slice(head);
            joined[head.len()..].copy_from_slice(rest);
            return crc_fast::crc32_iscsi(joined);
        }
        let digest = self.digest.get_or_insert_with(|| crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi));
        digest.update(head);
        digest.update(rest);
        digest.finalize_reset() as u32
    }
}

/// Datagrams, journal blocks and segment headers all start with a 4-byte tag, then a checksum of all that follows.
pub(crate) const CHECKED_FROM: usize = 8;

fn checksum(bytes: &[u8]) -> [u8; 4] {
    Crc::new().of(&bytes[..4], &bytes[CHECKED_FROM..]).to_le_bytes()
}

pub(crate) fn write_checksum(bytes: &mut [u8]) {
    let checksum = checksum(bytes);
    bytes[4..CHECKED_FROM].copy_from_slice(&checksum);
}

/// What follows the tag and the checksum, if the checksum holds.
pub(crate) fn checked(bytes: &[u8]) -> Option<Input<'_>> {
    let rest = bytes.get(CHECKED_FROM..)?;
    (bytes[4..CHECKED_FROM] == checksum(bytes)).then_some(Input(rest))
}

/// The version of `bytes`, if they have the magic of `tag`, a later version and a checksum that holds.
pub(crate) fn newer_version(bytes: &[u8], tag: [u8; 4]) -> Option<u8> {
    let version = *bytes.strip_prefix(&tag[..3])?.first()?;
    (version > tag[3] && checked(bytes).is_some()).then_some(version)
}

/// Whether the checksum would hold if `bytes` started with `tag`, which recognises a header whose tag is damaged.
pub(crate) fn was_tagged(bytes: &[u8], tag: [u8; 4]) -> bool {
    bytes.get(CHECKED_FROM..).is_some_and(|rest| bytes[4..CHECKED_FROM] == Crc::new().of(&tag, rest).to_le_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_and_long_inputs_agree_with_another_implementation() {
        let (bytes, mut crc): (Vec<u8>, _) =
            ((0..2 * JOINED_SIZE_MAX).map(|at| (at % 251) as u8).collect(), Crc::new());
        for size in (32..bytes.len()).chain((32..bytes.len()).rev()) {
            assert_eq!(crc.of(&bytes[..32], &bytes[32..size]), crc32c::crc32c(&bytes[..size]), "{size} bytes");
        }
    }
}
