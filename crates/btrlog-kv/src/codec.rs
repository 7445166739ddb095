//! Small pieces that every format uses.

use std::cell::RefCell;

use btrlog_io::AlignedBuffer;

use crate::{ErrorKind, Result};

pub use btrlog_io::BLOCK_SIZE as BLOCK;

/// The buffer of each thread has room for a 16 KiB page with all its slots.
const SCRATCH_SIZE: usize = 40 << 10;

#[inline]
pub fn u16_at(bytes: &[u8], at: usize) -> usize {
    u16::from_le_bytes(array_at(bytes, at)).into()
}

#[inline]
pub fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(array_at(bytes, at))
}

#[inline]
pub fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(array_at(bytes, at))
}

#[inline]
fn array_at<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("a slice of N bytes")
}

#[inline]
pub fn put_at(bytes: &mut [u8], at: usize, field: &[u8]) {
    bytes[at..at + field.len()].copy_from_slice(field);
}

pub fn crc32(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

pub fn crc64(bytes: &[u8]) -> u64 {
    crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Nvme, bytes)
}

pub fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| ErrorKind::Other.because(format!("no random numbers: {error}")))
}

/// Lends aligned memory, whose contents are left from earlier use. Calls must not nest.
pub fn with_buffer<T>(size: usize, body: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local!(static SCRATCH: RefCell<AlignedBuffer> = RefCell::new(AlignedBuffer::zeroed(SCRATCH_SIZE)));
    // A handle in another thread-local may be closed after this one has gone.
    if size > SCRATCH_SIZE || SCRATCH.try_with(|_| ()).is_err() {
        return body(&mut AlignedBuffer::zeroed(size));
    }
    SCRATCH.with_borrow_mut(|scratch| body(&mut scratch[..size]))
}
