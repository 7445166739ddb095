//! Mode `quorum`, seen from a client: writing an epoch, reading it from its members, and finding its end.

mod pull;
mod recovery;
mod verdict;
mod writer;

pub(crate) use pull::{ASK_LONGEST, BURST_MAX, Pull, Purpose};
pub(crate) use recovery::{Recovery, Waivers};
pub use verdict::{Verdict, recovered_end, verdict};
pub(crate) use writer::Replication;
pub use writer::commit_point;
