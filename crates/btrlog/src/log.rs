//! The handle of a log, and what decides which of its records are kept. Other modules add reading and writing.

use std::sync::{Arc, OnceLock};

use btrlog_proto::admin::{Fence, Hold, Trim};
use btrlog_proto::chain::Appender;
use btrlog_proto::format::keys::LogRef;
use btrlog_proto::format::settings::{LogSettings, Mode};
use btrlog_proto::reader::Watermark;
use btrlog_proto::runtime::Machine;
use btrlog_proto::secure::Rights;
use btrlog_proto::{self as proto, ErrorKind};

use crate::driver::{Connection, Owned};
use crate::{Error, Lsn, Result};
use btrlog_proto::writer::Ownership;

/// A log. If it is deleted, this handle does not pass to a later log of the same name.
#[derive(Clone, Debug)]
pub struct Log {
    pub(crate) connection: Connection,
    pub(crate) log: LogRef,
    /// The settings when it was found. Only the number of shards, and whether it is a chain, cannot have changed since.
    pub(crate) settings: LogSettings,
    pub(crate) appender: Arc<OnceLock<Owned<Appender>>>,
}

/// Limits an LSN from a user, which may be any number, so that arithmetic on it cannot overflow.
pub(crate) fn clamp(lsn: Lsn) -> proto::Lsn {
    proto::Lsn(lsn).min(proto::Lsn::MAX)
}

impl Log {
    pub(crate) fn new(connection: Connection, log: LogRef, settings: LogSettings) -> Log {
        Log { connection, log, settings, appender: Arc::default() }
    }

    /// The log's name.
    pub fn name(&self) -> &str {
        self.log.name.as_str()
    }

    /// A random number from the log's creation. Keep it to tell this log from another of the same name.
    pub fn id(&self) -> u64 {
        self.log.id.0
    }

    /// Fails with [`Invalid`](crate::ErrorKind::Invalid) if the log is a chain or has shards. Any other has one writer
    /// at a time and one run of LSNs, as a database needs. That never changes, so this sends no request.
    pub fn check_single_writer(&self) -> Result<()> {
        if self.settings.shards > 1 || self.settings.mode == Mode::Chain {
            let problem = "it is a chain or has shards: use a log in mode quorum or bucket, without shards";
            return Err(self.error(ErrorKind::Invalid.because(problem)));
        }
        Ok(())
    }

    pub(crate) fn error(&self, error: proto::Error) -> Error {
        Error::about(self.name())(error)
    }

    /// A chain's records are stamped with the ids of their links, which mean nothing to a reader.
    #[inline]
    pub(crate) fn shown_epoch(&self, stamped: proto::Epoch) -> u64 {
        if self.settings.mode == Mode::Chain { 0 } else { stamped.0 }
    }

    pub(crate) async fn run<M: Machine>(&self, machine: M) -> Result<M::Output> {
        self.connection.run(machine).await.map_err(|error| self.error(error))
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        self.connection.check_rights(Rights::Write, Some(&self.log.name)).map_err(|error| self.error(error))
    }

    /// Runs a machine that changes the log.
    pub(crate) async fn change<M: Machine>(&self, machine: M) -> Result<M::Output> {
        self.check_writable()?;
        self.run(machine).await
    }

    /// A writer in this client knows of a commit before the nodes do.
    pub(crate) fn watermark(&self) -> Option<Watermark> {
        let core = self.connection.lock();
        core.client.writers_of(self.log.id).map(|writer| writer.watermark()).max_by_key(|watermark| watermark.epoch)
    }

    /// Evicts the writer without becoming one, and returns the log's last LSN. After that, the store alone has the
    /// whole log. If the writer has a [lease](crate::WriterOptions::lease), this returns only when that is over.
    pub async fn fence(&self) -> Result<Lsn> {
        Ok(self.change(Fence::new(self.log.clone(), false)).await?.end.0)
    }

    /// Drops the records below `before`, which must all be committed, and returns the first LSN that is left. That is
    /// lower than `before` if a hold is in the way, or if `before` lies within a batch, which then stays whole.
    ///
    /// While this client has a [`Writer`](crate::Writer) of the log, this is [`Writer::trim`](crate::Writer::trim) on the
    /// newest one, so a process that has been fenced cannot trim what its successor needs.
    ///
    /// ```
    /// # let cluster = btrlog::testing::Cluster::with_nodes(0).unwrap();
    /// # pollster::block_on(async {
    /// # let client = btrlog::Client::connect(cluster.store()).await?;
    /// # let log = client.create("accounts", Default::default()).await?;
    /// # let writer = log.open().await?;
    /// # for _ in 0..9 { writer.append(b"").await?; }
    /// # writer.close().await?;
    /// log.hold("replica", 4).await?;
    /// assert_eq!(log.trim(8).await?, 4);
    /// log.release("replica").await?;
    /// assert_eq!(log.trim(8).await?, 8);
    /// # btrlog::Result::<()>::Ok(())
    /// # }).unwrap();
    /// ```
    pub async fn trim(&self, before: Lsn) -> Result<Lsn> {
        let writer = {
            let core = self.connection.lock();
            let writers = core.client.writers_of(self.log.id).filter(|writer| writer.epoch() > proto::Epoch(0));
            writers.max_by_key(|writer| writer.epoch()).filter(|writer| writer.is_in_use()).map(|it| it.ownership())
        };
        self.trim_as(writer, before).await
    }

    pub(crate) async fn trim_as(&self, writer: Option<Ownership>, before: Lsn) -> Result<Lsn> {
        Ok(self.change(Trim::new(self.log.clone(), clamp(before), self.watermark()).by(writer)).await?.0)
    }

    /// Keeps `lsn` and all later records from being trimmed, by a call or by retention, until the hold is moved or released.
    pub async fn hold(&self, name: &str, lsn: Lsn) -> Result<()> {
        self.change(Hold::new(self.log.clone(), name, Some(clamp(lsn)))).await
    }

    /// Removes a hold, if it exists.
    pub async fn release(&self, name: &str) -> Result<()> {
        self.change(Hold::new(self.log.clone(), name, None)).await
    }
}
