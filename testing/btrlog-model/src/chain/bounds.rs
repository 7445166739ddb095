//! What one run covers.

pub(super) const CLIENTS_MAX: usize = 3;

/// The appenders that go on when the manifest is put back, apart from those that have not yet read any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Survivors {
    /// Those that have seen a later manifest.
    Informed,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    ManifestBack(Survivors),
    /// The manifest is removed, and the appenders that have read it stop. The others create the log if they find none.
    LostManifest,
    /// Other bytes lie under the key of a segment that has not been written.
    TakenKey,
}

#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// How many appends each client makes. At most 3 clients, and 3 appends in all.
    pub appends: &'static [u8],
    /// Whether records go into blobs, and not into the manifest.
    pub blobs: bool,
    /// Whether one pass of tidying may condemn blobs.
    pub tidying: bool,
    pub folding: bool,
    pub fault: Option<Fault>,
    /// A manifest is put back only if a segment lies past its end or a blob has a later revision, and is lost only if
    /// the log has any object.
    pub needs_witness: bool,
    /// Whether tidying audits before it condemns a blob. False is a deliberate mistake.
    pub tidying_audits: bool,
}

impl Bounds {
    pub const fn new(appends: &'static [u8]) -> Bounds {
        Bounds {
            appends,
            blobs: false,
            tidying: false,
            folding: true,
            fault: None,
            needs_witness: true,
            tidying_audits: true,
        }
    }
}
