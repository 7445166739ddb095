//! Mode `chain`: any process appends by a compare-and-swap of the manifest, which holds the newest commits itself.
//!
//! There is no leader. A loser of the race reads the manifest and bids again, so the ceiling is one commit for each
//! round trip, and each commit carries all that is waiting.

mod appender;
mod courtesy;
mod fold;
mod links;
mod queue;
mod settle;
mod upkeep;

pub use appender::{Appender, unexpected};
pub use courtesy::LISTEN_INTERVAL;
pub(crate) use courtesy::knock;
pub use fold::{FOLD_SIZE_MAX, INLINE_SIZE_DUE};
pub(crate) use links::Links;
pub use queue::{Condition, Promise};
pub use settle::Fate;
pub use upkeep::FOLDS_PER_TIDY;
