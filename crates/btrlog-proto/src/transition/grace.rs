//! How long the writer that is being evicted may still answer reads, and so how long the next one must wait.

use std::time::Duration;

use crate::Epoch;
use crate::format::lease::millis_up;
use crate::format::manifest::{Ending, Manifest};
use crate::rules::Rule;

/// What a transition's caller knows about the grace that the manifest has already.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Waited {
    #[default]
    Nothing,
    /// For so long it has seen the manifest with this last epoch, open or closed. The grace rises only when that changes.
    During { epoch: Epoch, is_open: bool, time: Duration },
    /// It is the owner, and has been handed out.
    All,
}

impl Waited {
    /// The grace for the manifest that follows `manifest`. `left` is what remains of its owner's lease.
    pub fn grace_millis(self, manifest: &Manifest, ending: Option<Ending>, left: Duration) -> u64 {
        // A writer appends only once it has waited.
        let has_records = manifest.open.as_ref().zip(ending).is_some_and(|(open, ending)| ending.end >= open.first);
        let inherited = match self {
            _ if has_records || !Rule::GraceIsInherited.holds() => Duration::ZERO,
            Waited::All => Duration::ZERO,
            Waited::During { epoch, is_open, time }
                if (manifest.epoch, manifest.open.is_some()) == (epoch, is_open) =>
            {
                manifest.grace().saturating_sub(time)
            }
            Waited::During { .. } | Waited::Nothing => manifest.grace(),
        };
        millis_up(inherited.max(left))
    }
}
