//! Mode `quorum` on a sound store: how one epoch of a log ends and the next begins, with races and late messages.
//!
//! # What is real
//!
//! | Decision | Shipped code |
//! |---|---|
//! | What a node accepts, keeps, evicts and reports | `Replica`, with a `RecordBuffer` of encoded records |
//! | When a record is committed | `quorum::commit_point` |
//! | Whether an epoch reaches an LSN | `quorum::verdict`, `OpenEpoch::read_quorum` |
//! | Where it then ends | `quorum::recovered_end` |
//! | Whether a client goes on, is done or is fenced | `Goal::plan`, for `Open`, `Resume` and `Close` |
//! | Whether a node may drop its epoch | `Manifest::standing` |
//! | The next manifest | `Goal::apply`, hence `Manifest::close_epoch`, `open_epoch` and `prune` |
//!
//! # What is modelled
//!
//! The code around those calls is written again here, so a mistake in the shipped `Node`, `Writer`, `Transition`,
//! `Recovery`, `Pull` or `Flush` is not found. That includes checking a node's identity, sealing on a probe, acting on
//! a verdict, splitting recovered records into segments and a tail, and choosing what to archive and to read.
//!
//! - **Network.** A request that was once sent can arrive at any later time, any number of times or never. A writer
//!   sends all its records as soon as its epoch opens; a watermark travels alone. Each commit is tried with every
//!   subset of the acknowledgements sent, and each verdict with every choice of one answer or none for each member.
//! - **Clients.** Loading the manifest, finding and uploading an ending, and the swap are separate steps, and a client
//!   may stop after any of them. Any epoch may be probed at any time, as by a recoverer that then stops. A writer that
//!   resumes either probes, or ends its epoch at its commit point. Each writer's records differ from all others'.
//! - **Nodes.** A step is atomic and durable. Uploading a record and raising the floor are separate steps. A wiped
//!   node ignores the epochs opened so far and is a member of later ones; its old replies may still arrive.
//! - **Looks.** A node closes an epoch that the store shows closed, and raises its floor over what the store has. It
//!   may join any epoch that the store has once shown open, since the answer to its look can be late.
//! - **Store.** It is linearizable. Segments are tracked record by record.
//!
//! Left out: restarts and the journal, answers under a retired identity, full nodes, fragments, trimming, deleting,
//! `Release`, `Fence`, forced closes, other quorum sizes, and liveness. Three epochs are too few for `prune` to drop an
//! entry.
//!
//! # Bounds
//!
//! There are always three nodes and a write quorum of two. No run has a cap on depth, states or time. States that
//! differ only in the order of the nodes count as one, and the checker tells states apart by a 64-bit hash.
//!
//! | Configuration | Epochs | LSNs | Clients | Also |
//! |---|---|---|---|---|
//! | `racing_takeovers` | 3 | 2 | 3 writers | |
//! | `racing_from_the_start` | 3 | 1 | 3 writers | unheard swaps |
//! | `racing_with_every_node_event` | 3 | 1 | 3 writers | archiving, closed notices, 1 wipe |
//! | `takeover_with_archiving` | 2 | 2 | 2 writers | archiving |
//! | `takeover_with_wipes` | 2 | 2 | 2 writers | closed notices, 2 wipes |
//! | `resuming_against_a_takeover` | 3 | 2 | resumer, writer | |
//! | `resuming_with_archiving` | 2 | 2 | resumer | archiving |
//! | `two_resumers` | 3 | 1 | 2 resumers | unheard swaps |
//! | `janitor_and_resumer` | 3 | 1 | resumer, janitor | unheard swaps |
//! | `janitor_resumer_and_takeover` | 3 | 1 | resumer, writer, janitor | |
//! | `janitor_over_three_records` | 1 | 3 | writer, janitor | |
//! | `takeover_of_a_batch` | 2 | 2 | resumer, writer | one batch, archiving |
//! | `janitor_over_a_record_and_a_batch` | 1 | 3 | writer, janitor | LSNs 2 and 3 are one batch |
//!
//! [`Bounds`] and [`Role`] explain the terms. Only in `racing_from_the_start` do writers race for the first epoch.
//!
//! # The check can fail
//!
//! The tests switch off the rules `WriteQuorum`, `CommitInOrder`, `ReadQuorum`, `EvictedIsNotAbsent`,
//! `OwnerIsChecked`, `CommitEndsBatch` and `EpochEndsBatch` in the shipped code, and switch on each [`Flaw`] in the
//! model, one at a time. Each must yield a counterexample, and between them they must break every promise.

mod bounds;
mod client;
mod model;
mod node;
mod properties;
mod recovery;
mod state;

pub use bounds::{Bounds, Flaw, Role};
pub use model::{Action, Takeover};
pub use properties::{Promise, Sight};
pub use state::State;
