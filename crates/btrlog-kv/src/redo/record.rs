//! A record of the local log.

use btrlog::Lsn;

use super::Fragment;
use crate::codec::{crc32, crc64, put_at, u32_at, u64_at};

pub const HEADER_SIZE: usize = 24;
/// The polynomial of CRC-64/NVME, reflected.
const POLYNOMIAL: u64 = 0x9a6c_9329_ac4b_c9b5;

pub type HeaderBytes = [u8; HEADER_SIZE];

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub lsn: Lsn,
    pub flags: u8,
    pub size: usize,
    checksum: u64,
}

impl Header {
    pub fn encode(Fragment { lsn, flags, bytes }: Fragment<'_>, salt: u64, offset: u64) -> HeaderBytes {
        let mut header = [0; HEADER_SIZE];
        put_at(&mut header, 4, &crc64(bytes).to_le_bytes());
        put_at(&mut header, 12, &(bytes.len() as u32 | u32::from(flags) << 24).to_le_bytes());
        // The LSN is big-endian, so that the header's zeros are one run, which compresses.
        put_at(&mut header, 16, &lsn.to_be_bytes());
        let checksum = header_checksum(&header, salt, offset);
        put_at(&mut header, 0, &checksum.to_le_bytes());
        header
    }

    pub fn decode(header: &HeaderBytes, salt: u64, offset: u64) -> Option<Header> {
        let size = u32_at(header, 12) as usize & 0xff_ffff;
        let flags = header[15];
        // The cheap tests come first, since recovery tries every place where a record could begin.
        let lsn = Some(u64_at(header, 16).swap_bytes()).filter(|lsn| flags <= 3 && (1..1 << 62).contains(lsn))?;
        let checksum = u64_at(header, 4);
        (u32_at(header, 0) == header_checksum(header, salt, offset)).then_some(Header { lsn, flags, size, checksum })
    }

    /// Decodes a header in which exactly one bit has flipped.
    pub fn mend(header: &HeaderBytes, salt: u64, offset: u64) -> Option<Header> {
        (0..8 * HEADER_SIZE).find_map(|bit| {
            let mut mended = *header;
            mended[bit / 8] ^= 1 << (bit % 8);
            Header::decode(&mended, salt, offset)
        })
    }

    pub fn matches(&self, bytes: &[u8]) -> bool {
        crc64(bytes) == self.checksum
    }

    /// Flips the one bit that makes `bytes` match, if there is one. A checksum is linear, so its error names the bit;
    /// with 64 bits, a torn record passes by chance less than once in 10¹².
    pub fn mend_bytes(&self, bytes: &mut [u8]) -> bool {
        let error = crc64(bytes) ^ self.checksum;
        let mut effect = 1u64;
        let flipped = (0..8 * bytes.len()).rev().find(|_| {
            effect = effect >> 1 ^ if effect & 1 == 1 { POLYNOMIAL } else { 0 };
            effect == error
        });
        flipped.inspect(|bit| bytes[bit / 8] ^= 1 << (bit % 8));
        self.matches(bytes)
    }
}

/// The checksum also covers the database's id and the record's offset, so that no value can pose as a record.
fn header_checksum(header: &HeaderBytes, salt: u64, offset: u64) -> u32 {
    let mut covered = [0; HEADER_SIZE + 12];
    put_at(&mut covered, 0, &salt.to_le_bytes());
    put_at(&mut covered, 8, &offset.to_le_bytes());
    put_at(&mut covered, 16, &header[4..]);
    crc32(&covered)
}
