//! What a transition is for, and what it therefore does to the manifest.

use crate::format::manifest::{Ending, Manifest, NextEpoch};
use crate::rules::Rule;
use crate::{Epoch, Error, ErrorKind, Lsn, Nonce, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Goal {
    /// A new writer's first epoch, unless the log has seen a higher term.
    Open {
        owner: Nonce,
        take_over: bool,
        term: u64,
    },
    /// The epoch after `epoch`, for the writer that had that one.
    Resume {
        owner: Nonce,
        epoch: Epoch,
    },
    /// A writer's clean close.
    Release {
        owner: Nonce,
    },
    /// Closes `epoch` and leaves the owner free to resume.
    Close {
        epoch: Epoch,
    },
    /// Closes the open epoch and evicts the owner. With `force`, even if too few members answer.
    Fence {
        force: bool,
    },
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    Done,
    Lost,
    Proceed,
}

impl Goal {
    pub fn opens(self) -> bool {
        matches!(self, Goal::Open { .. } | Goal::Resume { .. })
    }

    pub(super) fn is_by_owner(self) -> bool {
        matches!(self, Goal::Resume { .. } | Goal::Release { .. })
    }

    /// Asked of every version of the manifest that is read, since an earlier swap of ours may have landed
    /// unannounced, and since ownership may have passed on while we prepared.
    pub fn plan(self, manifest: &Manifest, operation: Nonce) -> Result<Plan> {
        let has_landed = manifest.closed.iter().any(|closed| closed.operation == operation);
        let is_open = manifest.open.is_some();
        if self != Goal::Delete {
            manifest.check_unsharded()?;
        }
        Ok(match self {
            Goal::Open { term: 1.., .. } if manifest.is_chain() => {
                let message = "in mode chain anybody may append, so it has no terms: use mode quorum or bucket";
                return Err(ErrorKind::Invalid.because(message));
            }
            Goal::Resume { .. } if manifest.is_chain() => {
                let message = "its manifest says that it is a chain, which has no epochs: was it edited?";
                return Err(ErrorKind::Corrupt.because(message));
            }
            Goal::Open { term, .. } if term < manifest.term => return Err(outranked(term, manifest.term)),
            Goal::Open { take_over: false, .. } if manifest.is_chain() => Plan::Done,
            // Counting a fence twice does no harm.
            Goal::Open { .. } | Goal::Fence { .. } if manifest.is_chain() => Plan::Proceed,
            // Only its owner opens an epoch, so an open one that the owner has not used is its own.
            Goal::Open { owner, .. } if manifest.owner == Some(owner) && is_open => Plan::Done,
            Goal::Open { owner, take_over: false, .. } if manifest.owner.is_some_and(|other| other != owner) => {
                let name = manifest.holder.as_ref().map_or_else(String::new, |holder| format!(" ({:?})", holder.name));
                return Err(ErrorKind::Conflict.because(format!(
                    "another writer{name} has it open, or ended without closing it; take it over with `Log::take_over`, \
                     which fences that writer"
                )));
            }
            Goal::Release { .. } | Goal::Fence { .. } if has_landed => Plan::Done,
            Goal::Resume { owner, .. } | Goal::Release { owner }
                if manifest.owner != Some(owner) && Rule::OwnerIsChecked.holds() =>
            {
                Plan::Lost
            }
            Goal::Resume { epoch, .. } if is_open && manifest.epoch > epoch => Plan::Done,

            Goal::Close { epoch } if !manifest.is_open(epoch) => Plan::Done,
            Goal::Fence { .. } if manifest.owner.is_none() => Plan::Done,
            _ => Plan::Proceed,
        })
    }

    /// `ending` is needed if an epoch is open, and `next` if one is to be opened.
    /// `operation` becomes that epoch's nonce.
    pub fn apply(
        self,
        mut manifest: Manifest,
        ending: Option<Ending>,
        next: Option<NextEpoch>,
        operation: Nonce,
    ) -> Manifest {
        if manifest.open.is_some() {
            manifest.close_epoch(ending.expect("an open epoch has been given an ending"), operation);
        }
        if let Goal::Open { term, .. } = self {
            manifest.term = term;
        }
        match self {
            Goal::Open { .. } | Goal::Fence { .. } if manifest.is_chain() => manifest.epoch = manifest.epoch.next(),
            Goal::Open { owner, .. } | Goal::Resume { owner, .. } => {
                manifest.open_epoch(owner, operation, next.expect("the next epoch has been chosen"));
            }
            Goal::Close { .. } => {}
            Goal::Release { .. } | Goal::Fence { .. } => manifest.drop_owner(),
            Goal::Delete => {
                manifest.drop_owner();
                manifest.deleted = true;
                manifest.drop_links_below(Lsn::MAX);
                manifest.closed.clear();
                manifest.holds.clear();
            }
        }
        manifest
    }
}

/// Fails if a takeover was meant for another epoch than the manifest's.
pub(crate) fn check_epoch(manifest: &Manifest, expected: Option<Epoch>) -> Result<()> {
    match expected.filter(|&expected| expected != manifest.epoch) {
        Some(expected) => Err(ErrorKind::Conflict.because(format!(
            "its epoch is {}, not {expected}, so it has had another writer or other nodes since: look at it again",
            manifest.epoch
        ))),
        None => Ok(()),
    }
}

fn outranked(term: u64, known: u64) -> Error {
    ErrorKind::Fenced.because(match term {
        0 => format!("it belongs to an application that takes it over in terms, now {known}: write through that one"),
        _ => format!("a writer of term {known} has had it, so term {term} is over: leave it to the newer writer"),
    })
}
