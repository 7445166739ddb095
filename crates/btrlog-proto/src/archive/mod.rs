//! A log's segments in the store: finding them, reading them, and adding to them.

mod download;
mod floor;
mod flush;
mod listing;
mod prefetch;
mod remains;
mod writes;

pub(crate) use download::{Damage, Object, ReadIndex};
pub(crate) use floor::FindFloor;
pub(crate) use flush::{Flush, Flushed};
pub(crate) use listing::{Coverage, Listed, Listing};
pub(crate) use prefetch::{Fetched, Prefetch};
pub(crate) use remains::Remains;
pub(crate) use writes::Writes;
