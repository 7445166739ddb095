//! What one run covers.

pub(super) const CLIENTS_MAX: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Takes the log over, and stays in that epoch for ever.
    Writer,
    /// Takes the log over, and may end its epoch at its commit point, asking no member, to open the next.
    Resumer,
    /// Closes the open epoch.
    Fencer,
    /// A writer whose store is the copy. It reaches the same nodes.
    WriterOnCopy,
}

/// Who can tell that a disk is from a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Witness {
    /// The node has been started since the snapshot. No peer remembers anything.
    Registry,
    /// The same, but the node starts while it cannot reach the store, and checks later.
    LateRegistry,
    /// The snapshot is from the last run, and a peer has heard of the node's last write.
    Peers,
    Nobody,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The store is copied. This many times, a node changes from one of the two stores to the other.
    Copy {
        moves: u8,
    },
    ManifestBack,
    /// The manifest, the objects and the registry.
    StoreBack,
    LostSegment,
    Snapshot(Witness),
}

/// A deliberate mistake, to show why the shipped code takes a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// A transition asks no node if the manifest has an open epoch.
    OpenEpochIsTrusted,
    /// A node forgets a log without reading its manifest again.
    ForgetsUnseen,
    /// A node forgets a log whose last records are in a tail object.
    ForgetsBesideTail,
}

#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The highest number of an epoch. At most 3.
    pub epochs: u8,
    /// At most 3.
    pub lsns: u8,
    /// At most 3.
    pub clients: &'static [Role],
    pub fault: Fault,
    /// Whether watermarks reach the nodes, which then archive and evict.
    pub archiving: bool,
    /// Whether each node may forget the log, once.
    pub forgetting: bool,
    /// The fewest nodes that an inquiry hears from.
    pub heard: u32,
    /// Whether writers go on after a backup or a snapshot is put back.
    pub writers_survive: bool,
    pub flaw: Option<Flaw>,
}

impl Bounds {
    pub const fn new(epochs: u8, lsns: u8, clients: &'static [Role], fault: Fault) -> Bounds {
        Bounds {
            epochs,
            lsns,
            clients,
            fault,
            archiving: false,
            forgetting: false,
            heard: 2,
            writers_survive: true,
            flaw: None,
        }
    }
}
