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
mod sql;
mod tls;
mod wire;

pub use authentication::{ACCEPTED, SASL, SASL_CONTINUE, SASL_FINAL};
pub use conninfo::quote_option;
pub use replication::{BackupPart, Identity, Server, Streamed};
pub use scram::Verifier;
pub use source::Source;
pub use tls::Acceptor;
pub use wire::text;
