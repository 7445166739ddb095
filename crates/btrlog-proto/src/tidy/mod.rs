//! Keeping a log's objects few: merging small segments, and removing what nobody needs.

mod expiry;
mod merge;
mod pass;
mod removal;
mod settled;
mod tidier;

pub use expiry::{Expire, Expired, FindExpired};
pub use pass::{Tidied, Tidy};
pub(crate) use settled::{Closed, FindSettled};
pub(crate) use tidier::Tidier;
