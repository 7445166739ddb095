//! A log's objects in the store: finding them, adding to them, and keeping them few.

mod chores;
mod floor;
mod flush;
mod listing;
mod merge;
mod remains;
mod removal;
mod settled;
mod tidy;
mod writes;

pub(crate) use chores::Chores;
pub(crate) use floor::FindFloor;
pub(crate) use flush::{Flush, Flushed};
pub(crate) use listing::{Coverage, Listed, Listing};
pub(crate) use remains::Remains;
pub(crate) use settled::{Closed, FindSettled};
pub use tidy::{Tidied, Tidy};
pub(crate) use writes::Writes;

/// Nodes tidy what tenants have written, so they read nothing larger than a segment can be.
const OBJECT_SIZE_MAX: u64 = *crate::limits::SEGMENT_SIZES.end() + crate::limits::BATCH_SIZE_MAX as u64;
