//! For the command line, its benchmarks and checks, and tests, which are released together with this crate. It is not
//! part of the stable API, and no integration uses it.

use btrlog_proto::format::keys::LogRef;
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::name::LogName;
use btrlog_proto::format::settings::Mode;
use btrlog_proto::net::Traffic;
use btrlog_proto::runtime::Machine;
use btrlog_proto::secure::{Rights, Scope};
use btrlog_proto::{self as proto, NodeId};
use btrlog_store::Store;

use crate::blocking::{Client, Log, Writer};
use crate::{Appendable, Error, Lsn, Result};

/// Wraps the protocol's error. This is a function because a `From` would be part of the public API.
pub fn error(error: proto::Error) -> Error {
    Error(error)
}

pub trait ClientExt {
    /// Runs an operator's operation.
    fn run<M: Machine>(&self, machine: M) -> Result<M::Output>;

    /// The bytes of records sent to each node.
    fn traffic(&self) -> Vec<(NodeId, Traffic)>;

    /// Returns the key's scope, if there is a key.
    fn authorize(&self, rights: Rights, log: Option<&LogName>) -> Result<Option<Scope>>;

    /// What a new log's name must start with for the key to cover it.
    fn prefix(&self) -> String;

    /// The logs that [`Client::list`] names, each with its manifest unless that is damaged.
    fn list_manifests(&self, prefix: &str) -> Result<Vec<(LogName, Option<Manifest>)>>;

    fn store(&self) -> &Store;
}

impl ClientExt for Client {
    fn run<M: Machine>(&self, machine: M) -> Result<M::Output> {
        self.0.connection.serve(self.0.connection.run(machine)).map_err(Error)
    }

    fn traffic(&self) -> Vec<(NodeId, Traffic)> {
        self.0.connection.stats().nodes.iter().map(|contact| (contact.node, contact.traffic)).collect()
    }

    fn authorize(&self, rights: Rights, log: Option<&LogName>) -> Result<Option<Scope>> {
        self.0.connection.serve(self.0.connection.authorize(rights, log)).map_err(Error)
    }

    fn prefix(&self) -> String {
        self.0.connection.scope().map_or_else(String::new, |scope| scope.prefix.folder())
    }

    fn list_manifests(&self, prefix: &str) -> Result<Vec<(LogName, Option<Manifest>)>> {
        self.0.connection.serve(self.0.list_manifests(prefix))
    }

    fn store(&self) -> &Store {
        self.0.connection.store()
    }
}

pub trait LogExt {
    /// How the machines of [`ClientExt::run`] name it.
    fn to_ref(&self) -> LogRef;

    fn is_chain(&self) -> bool;

    /// Appends several batches to a chain in one commit, and returns the first LSN, which must be `lsn` if that is given.
    /// `ends_batch` says so of the record at an index.
    fn append_batches(
        &self,
        lsn: Option<Lsn>,
        records: &[impl Appendable],
        ends_batch: impl Fn(usize) -> bool + Copy,
    ) -> Result<Lsn>;

    /// Waits for the folding and tidying that appends to a chain have left to do.
    fn finish_housekeeping(&self);
}

impl LogExt for Log {
    fn to_ref(&self) -> LogRef {
        self.0.log.clone()
    }

    fn is_chain(&self) -> bool {
        self.0.settings.mode == Mode::Chain
    }

    fn append_batches(
        &self,
        lsn: Option<Lsn>,
        records: &[impl Appendable],
        ends_batch: impl Fn(usize) -> bool + Copy,
    ) -> Result<Lsn> {
        self.0.connection.serve(self.0.append_to_chain(lsn, records, ends_batch))
    }

    fn finish_housekeeping(&self) {
        self.0.connection.serve(self.0.finish_housekeeping())
    }
}

pub trait WriterExt {
    /// The slots or swaps that have been acknowledged in this epoch, in the modes that have them.
    fn commits(&self) -> u64;

    /// Whether its own close has ended it, and no other writer.
    fn has_released(&self) -> bool;
}

impl WriterExt for Writer {
    fn commits(&self) -> u64 {
        self.0.commits()
    }

    fn has_released(&self) -> bool {
        self.0.has_released()
    }
}
