//! A log, and all that can be done to it without being its writer.

use std::ops::{Bound, RangeBounds};
use std::sync::{Arc, OnceLock};

use btrlog_proto::admin::{Fence, Hold, Trim};
use btrlog_proto::chain::Appender;
use btrlog_proto::format::keys::LogRef;
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::reader::{Extension, Selection, Watermark};
use btrlog_proto::runtime::Machine;
use btrlog_proto::secure::Rights;
use btrlog_proto::{self as proto, ErrorKind};

use crate::driver::{Connection, Owned};
use crate::{Error, Lsn, Record, Result, Scan, Writer};

/// A log. If it is deleted, this handle does not pass to a later log of the same name.
#[derive(Clone, Debug)]
pub struct Log {
    pub(crate) connection: Connection,
    pub(crate) log: LogRef,
    /// As of when it was found. Only the number of shards, and whether it is a chain, cannot have changed.
    pub(crate) settings: LogSettings,
    pub(crate) appender: Arc<OnceLock<Owned<Appender>>>,
}

/// LSNs from users may be any number.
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

    pub(crate) fn error(&self, error: proto::Error) -> Error {
        Error::about(self.name())(error)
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

    /// Becomes the writer, or fails with [`Conflict`](crate::ErrorKind::Conflict) if the last one has not closed.
    ///
    /// A [`Chain`](crate::Mode::Chain) log has no owner, so there it always succeeds. Its writer is fenced as soon as anybody
    /// else appends, since the LSNs that it has given out no longer hold; [`append`](Self::append) has no such limit.
    pub async fn open(&self) -> Result<Writer> {
        Writer::open(self.clone(), false, 0).await
    }

    /// Becomes the writer, whoever was. The last writer can commit nothing more, and all that it did commit lies
    /// below [`Writer::next_lsn`]. So may some records whose outcome it never learned.
    ///
    /// ```
    /// # let cluster = btrlog::testing::Cluster::with_nodes(0).unwrap();
    /// # pollster::block_on(async {
    /// # let client = btrlog::Client::connect(cluster.store()).await?;
    /// # let log = client.create("accounts", Default::default()).await?;
    /// let old = log.open().await?;
    /// old.sync(old.append(b"acknowledged").await?).await?;
    ///
    /// let new = log.take_over().await?;
    /// assert_eq!(new.next_lsn(), 2);
    /// assert_eq!(old.confirm().await.unwrap_err().kind(), btrlog::ErrorKind::Fenced);
    /// # btrlog::Result::<()>::Ok(())
    /// # }).unwrap();
    /// ```
    pub async fn take_over(&self) -> Result<Writer> {
        self.take_over_in_term(0).await
    }

    /// Like [`take_over`](Self::take_over), for an application that numbers its own leaders. If the log has had a
    /// writer of a higher term, this fails with [`Fenced`](crate::ErrorKind::Fenced) and that writer goes on, so a
    /// deposed leader that starts late cannot evict its successor. An equal term takes over.
    ///
    /// The other ways to become the writer count as term 0. Logs in mode [`Chain`](crate::Mode::Chain) have no other.
    pub async fn take_over_in_term(&self, term: u64) -> Result<Writer> {
        Writer::open(self.clone(), true, term).await
    }

    /// Evicts the writer without becoming one, and returns the log's last LSN. After that, the store alone has the
    /// whole log.
    pub async fn fence(&self) -> Result<Lsn> {
        Ok(self.change(Fence::new(self.log.clone(), false)).await?.end.0)
    }

    /// One committed record. An archived one costs the download of its segment, so use a scan for many.
    pub async fn read(&self, lsn: Lsn) -> Result<Record> {
        let absent = || self.error(ErrorKind::NotFound.because(format!("it has no committed record at LSN {lsn}")));
        self.scan(lsn..=lsn).next().await?.ok_or_else(absent)
    }

    /// The records in `range`, up to at least the last one that was acknowledged before this call. With no lower bound,
    /// it starts at the first record that has not been trimmed.
    ///
    /// It gives them all, or it fails: with [`Unavailable`](crate::ErrorKind::Unavailable) if the nodes cannot say in
    /// time how far the log reaches, and with [`NotFound`](crate::ErrorKind::NotFound) if `range` starts more than one
    /// past the log's end. Just after a writer's death, it waits a second or two for the nodes to settle the end.
    pub fn scan(&self, range: impl RangeBounds<Lsn>) -> Scan {
        self.select(range, Extension::Whole)
    }

    /// Like [`scan`](Self::scan), but content with the records that are known to be committed and can be had now, such
    /// as those in the store while the nodes are down. [`Scan::is_complete`] says whether that was all.
    pub fn scan_partial(&self, range: impl RangeBounds<Lsn>) -> Scan {
        self.select(range, Extension::Partial)
    }

    /// Like [`scan`](Self::scan), but waits for records that are not committed yet, across changes of writer.
    ///
    /// ```
    /// # let cluster = btrlog::testing::Cluster::with_nodes(0).unwrap();
    /// # pollster::block_on(async {
    /// # let client = btrlog::Client::connect(cluster.store()).await?;
    /// # let log = client.create("accounts", Default::default()).await?;
    /// let mut follower = log.follow(..);
    /// let writer = log.open().await?;
    /// writer.append(b"news").await?;
    /// assert_eq!(follower.next().await?.unwrap().data(), b"news");
    /// # btrlog::Result::<()>::Ok(())
    /// # }).unwrap();
    /// ```
    pub fn follow(&self, range: impl RangeBounds<Lsn>) -> Scan {
        self.select(range, Extension::Follow)
    }

    fn select(&self, range: impl RangeBounds<Lsn>, extension: Extension) -> Scan {
        let from = match range.start_bound() {
            Bound::Included(&lsn) => Some(clamp(lsn)),
            Bound::Excluded(&lsn) => Some(clamp(lsn) + 1),
            Bound::Unbounded => None,
        };
        let until = match range.end_bound() {
            Bound::Included(&lsn) => clamp(lsn) + 1,
            Bound::Excluded(&lsn) => clamp(lsn),
            Bound::Unbounded => proto::Lsn::MAX,
        };
        Scan::new(self.clone(), Selection { from, until, extension }, self.watermark())
    }

    /// Drops the records below `before`, which must all be committed, and returns the first LSN that is left. That is
    /// lower than `before` if a hold is in the way.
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
        Ok(self.change(Trim::new(self.log.clone(), clamp(before), self.watermark())).await?.0)
    }

    /// Keeps `lsn` and all later records from being trimmed, until the hold is moved or released.
    pub async fn hold(&self, name: &str, lsn: Lsn) -> Result<()> {
        self.change(Hold::new(self.log.clone(), name, Some(clamp(lsn)))).await
    }

    /// Removes a hold, if it exists.
    pub async fn release(&self, name: &str) -> Result<()> {
        self.change(Hold::new(self.log.clone(), name, None)).await
    }
}
