//! What one run of the checker covers.

use super::properties::Sight;
use crate::records::{EPOCHS_MAX, LSNS_MAX};

pub(crate) const CLIENTS_MAX: usize = 4;

/// What a client does. `after` keeps a writer away until that epoch has been opened; writers with the same one race.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Takes the log over, and stays in that epoch for ever, whatever happens to it.
    Writer { after: u8 },
    /// Takes the log over, and may leave an epoch at any time to open the next, or to find that it is fenced.
    Resumer { after: u8 },
    /// Closes any epoch without opening another.
    Janitor,
}

/// A deliberate mistake in the part that is modelled, for showing that the checker notices it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    ProbeDoesNotSeal,
    WipeKeepsIdentity,
    FloorSkipsHoles,
}

#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// At most 3.
    pub epochs: u8,
    /// The highest LSN that is ever written. At most 3.
    pub lsns: u8,
    /// At most 4.
    pub clients: &'static [Role],
    /// The first of two LSNs that are one batch.
    pub batch: Option<u8>,
    /// Whether watermarks reach the nodes, which then archive and evict.
    pub archiving: bool,
    /// Whether nodes hear that an epoch is closed.
    pub closed_notices: bool,
    /// Whether a swap may land while its client believes that it lost.
    pub unheard_swaps: bool,
    /// How often a node may be wiped, in all.
    pub wipes: u8,
    pub flaw: Option<Flaw>,
    /// The situations that the run must reach.
    pub sights: &'static [Sight],
}

impl Bounds {
    /// Appends, probes and swaps only.
    pub const fn new(epochs: u8, lsns: u8, clients: &'static [Role]) -> Bounds {
        assert!(epochs as usize <= EPOCHS_MAX && lsns as usize <= LSNS_MAX && clients.len() <= CLIENTS_MAX);
        Bounds {
            epochs,
            lsns,
            clients,
            batch: None,
            archiving: false,
            closed_notices: false,
            unheard_swaps: false,
            wipes: 0,
            flaw: None,
            sights: &[],
        }
    }
}
