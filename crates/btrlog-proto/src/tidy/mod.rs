//! Keeping a log's objects few: merging small segments, and removing what nobody needs.

mod merge;
mod pass;
mod removal;
mod settled;
mod tidier;

pub use pass::{Tidied, Tidy};
pub(crate) use settled::{Closed, FindSettled};
pub(crate) use tidier::Tidier;
