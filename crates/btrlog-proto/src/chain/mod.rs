//! Mode `chain`: any process appends by a compare-and-swap of the manifest, which holds the newest commits itself.
//!
//! There is no leader. A loser of the race reads the manifest and bids again, so the ceiling is one commit for each
//! round trip, and each commit carries all that is waiting.

mod appender;
mod fold;
mod links;
mod queue;
mod settle;
mod turn_taking;
mod upkeep;
mod writer;

pub use appender::{Appender, unexpected};
pub use fold::{FOLD_SIZE_MAX, INLINE_SIZE_DUE};
pub(crate) use links::Links;
pub use queue::{Condition, Promise};
pub use settle::Fate;
pub use turn_taking::LISTEN_INTERVAL;
pub use upkeep::FOLDS_PER_TIDY;
pub(crate) use writer::Chaining;
