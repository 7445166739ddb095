//! What the modes share: a writer's records, the reasons to end an epoch, and the choice of the next one's members.

mod placement;
mod roll_call;
mod tail;

use std::time::Duration;

pub use placement::{Placed, Placement};
pub(crate) use placement::{failures_tolerated, no_nodes};
pub(crate) use roll_call::RollCall;
pub(crate) use tail::{OwnEnding, Tail};

use crate::format::manifest::NextEpoch;
use crate::{Error, ErrorKind};

/// A writer waits this long before it repeats work that the store has failed.
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(500);

/// Why a writer leaves its epoch.
#[derive(Debug)]
pub(crate) enum Exit {
    /// Somebody else is ending it.
    Sealed,
    /// The log is better off in another.
    Move(NextEpoch),
    Fatal(Error),
}

pub(crate) fn fenced_by_deletion() -> Error {
    ErrorKind::Fenced.because("this writer was fenced, because the log was deleted")
}
