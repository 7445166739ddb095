//! A log's segments in the store: finding them, reading them, and adding to them.

mod floor;
mod flush;
mod listing;
mod prefetch;
mod remains;
mod writes;

pub(crate) use floor::FindFloor;
pub(crate) use flush::{Flush, Flushed};
pub(crate) use listing::{Coverage, Listed, Listing};
pub(crate) use prefetch::{Damage, Fetched, Prefetch};
pub(crate) use remains::Remains;
pub(crate) use writes::Writes;

/// Nodes tidy what tenants have written, so they read nothing larger than a segment can be.
pub(crate) const OBJECT_SIZE_MAX: u64 = *crate::limits::SEGMENT_SIZES.end() + crate::limits::BATCH_SIZE_MAX as u64;
