//! Leases: a writer's sign of life, and its leave to answer reads from its own state.
//!
//! Fencing alone keeps the log safe. A lease adds one promise: **while it holds, no successor has been handed out.**
//!
//! 1. The holder counts from the moment that it *sent* a renewal, and stops a tenth early, in case clocks drift.
//! 2. Whoever ends its epoch also ends the renewals for that epoch, and learns how long ago the last one was.
//! 3. What is left of the lease then goes into the manifest, and the next writer waits that long.
//!
//! | | Renewed by | Ended for one epoch by |
//! |---|---|---|
//! | Mode `quorum` | One datagram to each member, for all logs | The seal, which each later answer reports |
//! | Mode `bucket` | A swap of one document, for all logs | An entry in that document, which fails the next swap |

mod keeper;
mod node_watch;
mod poller;
mod poster;
mod revocation;
mod store_watch;
mod tenure;

use std::time::Duration;

pub(crate) use keeper::Keeper;
pub(crate) use node_watch::{NodeWatch, Sighting};
pub(crate) use poller::Poller;
pub(crate) use revocation::Revocation;
pub use store_watch::FindSilence;
pub(crate) use store_watch::StoreWatch;
pub use tenure::Validity;
pub(crate) use tenure::{Tenure, poll_place};

use crate::Instant;
use crate::rules::Rule;

/// When a renewal that was sent at `sent_at` stops counting for its holder.
fn runs_out_at(sent_at: Instant, length: Duration) -> Instant {
    sent_at + if Rule::LeaseHasMargin.holds() { length / 10 * 9 } else { length }
}
