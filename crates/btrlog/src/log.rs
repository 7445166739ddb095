//! A log, and all that can be done to it without being its writer.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::{Bound, RangeBounds};
use std::sync::{Arc, OnceLock};

use btrlog_proto::admin::{Fence, Hold, Trim};
use btrlog_proto::chain::Appender;
use btrlog_proto::client::Machine;
use btrlog_proto::format::keys::LogRef;
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::reader::{Extent, Selection, Survey, Watermark};
use btrlog_proto::secure::Rights;
use btrlog_proto::{self as proto, ErrorKind};

use crate::driver::{Connection, Owned};
use crate::{Error, Lsn, Mode, Record, Result, Scan, Writer};

/// A log. If it is deleted, this handle does not pass to a later log of the same name.
#[derive(Clone, Debug)]
pub struct Log {
    pub(crate) connection: Connection,
    pub(crate) log: LogRef,
    /// As of when it was found. Only the number of shards, and whether it is a chain, cannot have changed.
    pub(crate) settings: LogSettings,
    pub(crate) appender: Arc<OnceLock<Owned<Appender>>>,
}

/// A log's state at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogInfo {
    /// How its records become durable.
    pub mode: Mode,
    /// See [`LogOptions::fallback`](crate::LogOptions::fallback).
    pub fallback: Option<Mode>,
    /// How they do so now. It differs from `mode` while the log has fallen back.
    pub active_mode: Mode,
    /// See [`LogOptions::shards`](crate::LogOptions::shards). With more than one, only the settings here have meaning.
    pub shards: usize,
    /// Rises with every new writer and every change of nodes. 0 before the first writer.
    pub epoch: u64,
    /// The highest that was given to [`Log::take_over_in_term`], or 0.
    pub term: u64,
    /// Whether a writer has opened it, and has neither closed it nor been fenced. That writer may be dead.
    pub open: bool,
    /// The first record that has not been trimmed.
    pub first_lsn: Lsn,
    /// The last record that is known to be committed.
    pub committed_lsn: Lsn,
    /// The store has every record up to this one.
    pub archived_lsn: Lsn,
    /// False if a writer may have committed more than the nodes can confirm. [`Log::fence`] settles that.
    pub complete: bool,
    /// The nodes that take its appends. Empty unless an epoch is open in mode `quorum`.
    pub members: Vec<Member>,
    /// See [`LogOptions::replicas`](crate::LogOptions::replicas).
    pub replicas: usize,
    /// See [`LogOptions::write_quorum`](crate::LogOptions::write_quorum).
    pub write_quorum: usize,
    /// See [`LogOptions::segment_size`](crate::LogOptions::segment_size).
    pub segment_size: u64,
    /// See [`LogOptions::puts_in_flight`](crate::LogOptions::puts_in_flight).
    pub puts_in_flight: usize,
    /// See [`LogOptions::puts_per_second`](crate::LogOptions::puts_per_second).
    pub puts_per_second: u32,
    /// Each hold's name and LSN.
    pub holds: BTreeMap<String, Lsn>,
    /// After each of these LSNs, an operator's forced close may have lost acknowledged records.
    pub forced_ends: Vec<Lsn>,
}

/// A node that takes a log's appends.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Member {
    /// As the node prints it at its start.
    pub node_id: String,
    /// Where the node was when the epoch began.
    pub address: SocketAddr,
    /// The node's zone, if it was given one.
    pub zone: Option<String>,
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
    fn watermark(&self) -> Option<Watermark> {
        let core = self.connection.lock();
        core.client.writers_of(self.log.id).map(|writer| writer.watermark()).max_by_key(|watermark| watermark.epoch)
    }

    /// Becomes the writer, or fails with [`Conflict`](crate::ErrorKind::Conflict) if the last one has not closed.
    ///
    /// A [`Chain`](Mode::Chain) log has no owner, so there it always succeeds. Its writer is fenced as soon as anybody
    /// else appends, since the LSNs that it has given out no longer hold; [`append`](Self::append) has no such limit.
    pub async fn open(&self) -> Result<Writer> {
        Writer::open(self.clone(), false, 0).await
    }

    /// Becomes the writer, whoever was. The last writer can commit nothing more, and all that it did commit lies
    /// below [`Writer::next_lsn`]. So may some records whose outcome it never learned.
    pub async fn take_over(&self) -> Result<Writer> {
        self.take_over_in_term(0).await
    }

    /// Like [`take_over`](Self::take_over), for an application that numbers its own leaders. If the log has had a
    /// writer of a higher term, this fails with [`Fenced`](crate::ErrorKind::Fenced) and that writer goes on, so a
    /// deposed leader that starts late cannot evict its successor. An equal term takes over.
    ///
    /// The other ways to become the writer count as term 0. Logs in mode [`Chain`](Mode::Chain) have no other.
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
        let mut scan = self.scan(lsn..=lsn);
        scan.next().await?.ok_or_else(|| {
            self.error(match scan.is_complete() {
                true => ErrorKind::NotFound.because(format!("it has no committed record at LSN {lsn}")),
                false => ErrorKind::Unavailable.because(format!(
                    "LSN {lsn} is not known to be committed; try again, or fence the log to settle its end"
                )),
            })
        })
    }

    /// The committed records in `range`, up to the last one that is committed now. With no lower bound, it starts at
    /// the first record that has not been trimmed.
    ///
    /// It sees every commit of this client's writers. Another process's may take a millisecond to show.
    pub fn scan(&self, range: impl RangeBounds<Lsn>) -> Scan {
        self.select(range, false)
    }

    /// Like [`scan`](Self::scan), but waits for records that are not committed yet, across changes of writer.
    pub fn follow(&self, range: impl RangeBounds<Lsn>) -> Scan {
        self.select(range, true)
    }

    fn select(&self, range: impl RangeBounds<Lsn>, follow: bool) -> Scan {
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
        Scan::new(self.clone(), Selection { from, until, follow }, self.watermark())
    }

    /// Drops the records below `before`, which must all be committed, and returns the first LSN that is left. That is
    /// lower than `before` if a hold is in the way.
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

    /// Asks the store and the nodes about the log.
    pub async fn info(&self) -> Result<LogInfo> {
        let Extent { manifest, committed, archived, is_complete } =
            self.run(Survey::new(self.log.clone(), self.watermark())).await?;
        let mode = Mode::of(manifest.settings.mode);
        let active_mode =
            manifest.open.as_ref().map_or(mode, |it| if it.members.is_empty() { Mode::Bucket } else { Mode::Quorum });
        let members = manifest.open.into_iter().flat_map(|open| open.members);
        Ok(LogInfo {
            mode,
            fallback: manifest.settings.falls_back.then_some(Mode::Bucket),
            active_mode,
            shards: manifest.settings.shards,
            puts_in_flight: manifest.settings.puts_in_flight,
            puts_per_second: manifest.settings.puts_per_second,
            epoch: manifest.epoch.0,
            term: manifest.term,
            open: manifest.owner.is_some(),
            first_lsn: manifest.trim_lsn.0,
            committed_lsn: committed.0,
            archived_lsn: archived.0,
            complete: is_complete,
            members: members
                .map(|it| Member { node_id: it.id.to_string(), address: it.address, zone: it.zone })
                .collect(),
            replicas: manifest.settings.replicas,
            write_quorum: manifest.settings.write_quorum,
            segment_size: manifest.settings.segment_size,
            holds: manifest.holds.into_iter().map(|(name, lsn)| (name, lsn.0)).collect(),
            forced_ends: manifest.closed.iter().filter(|it| it.ending.forced).map(|it| it.ending.end.0).collect(),
        })
    }
}
