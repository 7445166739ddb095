//! PostgreSQL on a btrlog log, for the `btrlog pg` commands. **Internal: this crate has no stable API.**
//!
//! `server` speaks PostgreSQL's replication protocol, and `archive` is what the log and its store hold. The commands
//! join the two. `docs/postgresql.md` has the design.

mod archive;
mod backup;
mod error;
mod fetch;
mod history;
mod position;
mod prune;
mod restore;
mod server;
mod stream;
mod time;
mod verify;

pub use archive::{Archive, Backup, Catalog, End, Timeline};
pub use backup::back_up;
pub use error::{Error, Result};
pub use fetch::{Bounds, fetch_wal};
pub use position::Position;
pub use prune::{Pruned, prune};
pub use restore::{Restore, Restored, Target};
pub use server::Source;
pub use stream::Bridge;
pub use time::Time;
pub use verify::{Verified, verify};

/// What a command has to say while it runs.
#[derive(Clone, Debug)]
pub enum Event {
    /// The server is sending WAL from here on.
    Streaming {
        timeline: u32,
        position: Position,
    },
    /// So many bytes of a backup have been copied.
    Copied(u64),
    Warning(String),
}

pub type Observer<'a> = &'a (dyn Fn(Event) + Sync);
