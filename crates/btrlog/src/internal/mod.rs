//! For the other crates of btrlog, which are released together with this one. Not part of the stable API.

mod attachments;

use std::task::Waker;

pub use attachments::{Attachments, in_parallel};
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
use crate::{Error, Lsn, Result};

/// A `From` would be public.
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
        self.0.connection.serve(self.0.authorize(rights, log)).map_err(Error)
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

    fn attachments(&self, application: &str) -> Attachments;

    fn is_chain(&self) -> bool;

    /// Refuses a log that cannot be a database's, which needs one writer and one run of LSNs.
    fn check_single_writer(&self) -> Result<()>;

    /// Waits for the folding and tidying that appends to a chain have left to do.
    fn finish_chores(&self);
}

impl LogExt for Log {
    fn to_ref(&self) -> LogRef {
        self.0.log.clone()
    }

    fn attachments(&self, application: &str) -> Attachments {
        Attachments::new(self.0.clone(), application)
    }

    fn is_chain(&self) -> bool {
        self.0.settings.mode == Mode::Chain
    }

    fn check_single_writer(&self) -> Result<()> {
        if self.shards() > 1 || self.is_chain() {
            let problem = "it is a chain or has shards: use a log in mode quorum or bucket, without shards";
            return Err(self.0.error(proto::ErrorKind::Invalid.because(problem)));
        }
        Ok(())
    }

    fn finish_chores(&self) {
        self.0.connection.serve(self.0.finish_chores())
    }
}

pub trait WriterExt {
    /// For an event loop: sends what is waiting, and returns the commit point and the writer's health. `refused` is the
    /// size of a record that found no room.
    fn watch(&self, waker: &Waker, refused: &mut Option<usize>) -> (Lsn, Result<()>);

    /// The slots or swaps that have been acknowledged in this epoch, in the modes that have them.
    fn commits(&self) -> u64;

    /// Whether its own close has ended it, and no other writer.
    fn has_released(&self) -> bool;
}

impl WriterExt for Writer {
    fn watch(&self, waker: &Waker, refused: &mut Option<usize>) -> (Lsn, Result<()>) {
        self.0.watch(waker, refused)
    }

    fn commits(&self) -> u64 {
        self.0.commits()
    }

    fn has_released(&self) -> bool {
        self.0.has_released()
    }
}
