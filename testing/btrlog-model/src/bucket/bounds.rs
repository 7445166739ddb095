//! What one run covers.

pub(super) const CLIENTS_MAX: usize = 3;

/// Each client begins once the first has opened an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Takes the log over, and stays in that epoch until it meets a seal.
    Writer,
    /// The same, but it may close at any time, and then walks from its first slot that is not confirmed.
    Closer,
    /// Closes the open epoch.
    Fencer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A committed slot of the open epoch is removed.
    LostSlot,
    ManifestBack,
    /// The manifest and the objects.
    StoreBack,
}

/// When the fault may strike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    BetweenTransitions,
    /// Also after a transition has read the manifest, as long as it has listed nothing.
    BeforeAudits,
    AnyTime,
}

#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The highest number of an epoch. At most 3.
    pub epochs: u8,
    /// At most 3.
    pub lsns: u8,
    pub window: u8,
    /// At most 3.
    pub clients: &'static [Role],
    pub folding: bool,
    /// Whether a walk may plant a seal ahead of the writer.
    pub roadblocks: bool,
    pub fault: Option<Fault>,
    /// A slot is lost only if there are records a window beyond it. A backup is put back only if each epoch that it
    /// lacks has an object.
    pub needs_witness: bool,
    pub timing: Timing,
    /// A deliberate mistake: an audit also counts for an earlier revision of the manifest.
    pub trusts_older_manifest: bool,
    /// A deliberate mistake, to show that a false alarm is noticed: an audit does not read the manifest again.
    pub skips_reread: bool,
}

impl Bounds {
    pub const fn new(epochs: u8, lsns: u8, window: u8, clients: &'static [Role]) -> Bounds {
        Bounds {
            epochs,
            lsns,
            window,
            clients,
            folding: true,
            roadblocks: false,
            fault: None,
            needs_witness: true,
            timing: Timing::BetweenTransitions,
            trusts_older_manifest: false,
            skips_reread: false,
        }
    }
}
