//! The ways to open a database.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Open,
    OpenExisting,
    Restore,
    TakeOver,
    Replica,
    /// Creates a local database with data from elsewhere.
    Copy,
    Read,
    ReadWithoutLog,
    /// Reads a directory that a writer may have open.
    BackUp,
}

impl Start {
    pub fn may_create(self) -> bool {
        matches!(self, Start::Open | Start::Restore | Start::TakeOver | Start::Replica | Start::Copy)
    }

    /// Whether it may take the log from another directory.
    pub fn may_fence(self) -> bool {
        matches!(self, Start::Restore | Start::TakeOver)
    }

    pub fn is_read_only(self) -> bool {
        matches!(self, Start::Read | Start::ReadWithoutLog | Start::BackUp)
    }
}
