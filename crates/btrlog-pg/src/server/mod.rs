//! A client of PostgreSQL's physical replication protocol, as of version 15.

mod certificate;
mod conninfo;
mod login;
mod replication;
mod source;
mod tls;
mod wire;

pub use replication::{BackupPart, Identity, Server, Streamed};
pub use source::Source;
