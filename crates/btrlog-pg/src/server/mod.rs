//! A client of PostgreSQL's physical replication protocol, as of version 15.

mod authentication;
mod conninfo;
mod login;
mod options;
mod password;
mod replication;
mod scram;
mod service;
mod socket;
mod source;
mod tls;
mod wire;

pub use replication::{BackupPart, Identity, Server, Streamed};
pub use source::Source;
