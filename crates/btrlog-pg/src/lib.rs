//! PostgreSQL on a btrlog log, for the `btrlog pg` commands. **Internal: this crate has no stable API.**
//!
//! `server` speaks PostgreSQL's replication protocol, and `archive` is what the log and its store hold. The commands
//! join the two. `docs/using/postgresql.md` has the design.

mod archive;
mod backup;
mod check;
mod error;
mod fence;
mod fetch;
mod history;
mod link;
mod position;
mod primary_check;
mod promote;
mod prune;
mod restore;
mod send;
mod server;
mod stream;
mod time;
mod verify;

pub use archive::{Archive, Backup, Catalog, End, Pin, STANDBY_EXPIRY, Standby, Timeline};
pub use backup::{BackupOptions, back_up};
pub use check::{Finding, check};
pub use error::{Error, Result};
pub use fetch::{Ahead, Bounds, fetch_ahead, fetch_wal};
pub use position::Position;
pub use promote::{Promoted, Promotion};
pub use prune::{Pruned, Retention, prune};
pub use restore::{Restore, Restored, Target};
pub use send::{Route, Sender};
pub use server::Source;
pub use stream::{Bridge, Status};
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
    /// A standby is getting WAL from here on.
    Sending {
        standby: String,
        timeline: u32,
        position: Position,
    },
    /// So many bytes of a backup have been copied.
    Copied(u64),
    Warning(String),
}

pub type Observer<'a> = &'a (dyn Fn(Event) + Sync);
