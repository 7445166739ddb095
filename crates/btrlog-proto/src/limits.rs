//! Every limit on what users may ask for.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::{ErrorKind, Result};

pub const RECORD_SIZE_MAX: usize = 8 << 20;
/// The encoded records of one batch, in bytes. A node with the smallest journal still has room for that.
pub const BATCH_SIZE_MAX: usize = 16 << 20;
/// The same for an append to a chain without a writer.
pub const CHAIN_BATCH_SIZE_MAX: usize = 64 << 20;
/// A slot takes at least one batch, however large.
pub const SLOT_SIZE_MAX: usize = 4 << 20;
/// Nodes tidy what tenants have written, so they read and inflate nothing larger than a segment can be.
pub const OBJECT_SIZE_MAX: u64 = *SEGMENT_SIZES.end() + CHAIN_BATCH_SIZE_MAX as u64;
/// The most that a manifest, the registry or a catalog may take.
pub const DOCUMENT_SIZE_MAX: u64 = 8 << 20;
pub const NAME_SIZE_MAX: usize = 255;
/// Applies to zones and holds.
pub const LABEL_SIZE_MAX: usize = 64;
pub const HOLDS_MAX: usize = 64;
/// Applies to a writer's name and address.
pub const HOLDER_TEXT_SIZE_MAX: usize = 255;
pub const LEASE_LENGTHS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(3600);
pub const REPLICAS_MAX: usize = 9;
pub const SHARDS_MAX: usize = 1024;
pub const PUTS_IN_FLIGHT_MAX: usize = 64;
pub const PUTS_PER_SECOND_MAX: u32 = 100_000;
pub const NODES_MAX: usize = 4096;
/// The most secrets that one file may have.
pub const SECRETS_MAX: usize = 8;
pub const REVOKED_MAX: usize = 10_000;
/// Prefixes that have limits.
pub const TENANTS_MAX: usize = 1024;
pub const SEGMENT_SIZES: RangeInclusive<u64> = 1 << 10..=256 << 20;
pub const JOURNAL_SIZES: RangeInclusive<u64> = 64 << 20..=1 << 40;
pub const THREADS_MAX: usize = 256;
/// The smallest holds any control frame whole, and fits any IPv6 path. The largest is the most that UDP carries.
pub const DATAGRAM_SIZES: RangeInclusive<usize> = 1024..=65_507;

#[inline]
pub fn check_record_size(size: usize) -> Result<()> {
    if size > RECORD_SIZE_MAX {
        return Err(
            ErrorKind::Invalid.because(format!("a record of {size} bytes is over the limit of 8 MiB: split it up"))
        );
    }
    Ok(())
}
