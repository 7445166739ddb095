//! The same API for threads.
//!
//! The calling thread sends its own records, and a thread that waits in [`Writer::sync`] reads the socket itself, so
//! a commit involves no other thread. Do not call these from async code.
//!
//! ```
//! # let cluster = btrlog::testing::Cluster::start()?;
//! # let store = cluster.store();
//! let client = btrlog::blocking::Client::connect(store)?; // such as "./btrlog-data"
//! let log = client.create_if_missing("accounts", Default::default())?;
//! let writer = log.take_over()?;
//! for record in log.scan(..) {
//!     println!("{:?}", record?.data());
//! }
//! let transfer = writer.append_batch(&["debit a 10", "credit b 10"])?;
//! writer.sync(transfer.end - 1)?;
//! writer.close()?;
//! # Ok::<(), btrlog::Error>(())
//! ```

mod attachments;
mod lease;
mod scan;

use std::ops::{Range, RangeBounds};
use std::task::Waker;
use std::time::{Duration, SystemTime};

pub use attachments::Attachments;
pub use scan::{Canceller, Scan};

use crate::{
    Appendable, ClientOptions, ClientStats, Consumer, Drained, ForceClosed, LogInfo, LogOptions, Lsn, NodeStatus,
    Progress, Record, Result, Tidied, Verified,
};

/// See [`crate::Client`].
#[derive(Clone, Debug)]
pub struct Client(pub(crate) crate::Client);

impl Client {
    /// See [`crate::Client::connect`].
    pub fn connect(store: &str) -> Result<Client> {
        Client::connect_with(store, ClientOptions::default())
    }

    /// See [`crate::Client::connect_with`].
    pub fn connect_with(store: &str, options: ClientOptions) -> Result<Client> {
        crate::Client::open(store, options).map(Client)
    }

    /// See [`crate::Client::create`].
    pub fn create(&self, name: &str, options: LogOptions) -> Result<Log> {
        self.0.connection.serve(self.0.create(name, options)).map(Log)
    }

    /// See [`crate::Client::create_if_missing`].
    pub fn create_if_missing(&self, name: &str, options: LogOptions) -> Result<Log> {
        self.0.connection.serve(self.0.create_if_missing(name, options)).map(Log)
    }

    /// See [`crate::Client::log`].
    pub fn log(&self, name: &str) -> Result<Log> {
        self.0.connection.serve(self.0.log(name)).map(Log)
    }

    /// See [`crate::Client::list`].
    pub fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.0.connection.serve(self.0.list(prefix))
    }

    /// See [`crate::Client::nodes`].
    pub fn nodes(&self) -> Result<Vec<NodeStatus>> {
        self.0.connection.serve(self.0.nodes())
    }

    /// See [`crate::Client::drain_node`].
    pub fn drain_node(&self, node_id: &str) -> Result<Drained> {
        self.0.connection.serve(self.0.drain_node(node_id))
    }

    /// See [`crate::Client::forget_node`].
    pub fn forget_node(&self, node_id: &str) -> Result<Drained> {
        self.0.connection.serve(self.0.forget_node(node_id))
    }

    /// See [`crate::Client::stats`].
    pub fn stats(&self) -> ClientStats {
        self.0.stats()
    }
}

/// See [`crate::Log`].
#[derive(Clone, Debug)]
pub struct Log(pub(crate) crate::Log);

impl Log {
    /// The log's name.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// See [`crate::Log::id`].
    pub fn id(&self) -> u64 {
        self.0.id()
    }

    /// See [`crate::Log::check_single_writer`].
    pub fn check_single_writer(&self) -> Result<()> {
        self.0.check_single_writer()
    }

    /// See [`crate::Log::attachments`].
    pub fn attachments(&self, application: &str) -> Attachments {
        Attachments(self.0.attachments(application))
    }

    /// See [`crate::Log::open`].
    pub fn open(&self) -> Result<Writer> {
        self.0.connection.serve(self.0.open()).map(Writer)
    }

    /// See [`crate::Log::take_over`].
    pub fn take_over(&self) -> Result<Writer> {
        self.0.connection.serve(self.0.take_over()).map(Writer)
    }

    /// See [`crate::Log::take_over_in_term`].
    pub fn take_over_in_term(&self, term: u64) -> Result<Writer> {
        self.0.connection.serve(self.0.take_over_in_term(term)).map(Writer)
    }

    /// See [`crate::Log::fence`].
    pub fn fence(&self) -> Result<Lsn> {
        self.0.connection.serve(self.0.fence())
    }

    /// See [`crate::Log::force_close`].
    pub fn force_close(&self) -> Result<ForceClosed> {
        self.0.connection.serve(self.0.force_close())
    }

    /// See [`crate::Log::verify`].
    pub fn verify(&self) -> Result<Verified> {
        self.0.connection.serve(self.0.verify())
    }

    /// See [`crate::Log::tidy`].
    pub fn tidy(&self) -> Result<Tidied> {
        self.0.connection.serve(self.0.tidy())
    }

    /// See [`crate::Log::read`].
    pub fn read(&self, lsn: Lsn) -> Result<Record> {
        self.0.connection.serve(self.0.read(lsn))
    }

    /// See [`crate::Log::seek`].
    pub fn seek(&self, time: SystemTime) -> Result<Lsn> {
        self.0.connection.serve(self.0.seek(time))
    }

    /// See [`crate::Log::scan`].
    pub fn scan(&self, range: impl RangeBounds<Lsn>) -> Scan {
        Scan::new(self.0.scan(range))
    }

    /// See [`crate::Log::scan_partial`].
    pub fn scan_partial(&self, range: impl RangeBounds<Lsn>) -> Scan {
        Scan::new(self.0.scan_partial(range))
    }

    /// See [`crate::Log::follow`].
    pub fn follow(&self, range: impl RangeBounds<Lsn>) -> Scan {
        Scan::new(self.0.follow(range))
    }

    /// See [`crate::Log::trim`].
    pub fn trim(&self, before: Lsn) -> Result<Lsn> {
        self.0.connection.serve(self.0.trim(before))
    }

    /// See [`crate::Log::hold`].
    pub fn hold(&self, name: &str, lsn: Lsn) -> Result<()> {
        self.0.connection.serve(self.0.hold(name, lsn))
    }

    /// See [`crate::Log::release`].
    pub fn release(&self, name: &str) -> Result<()> {
        self.0.connection.serve(self.0.release(name))
    }

    /// See [`crate::Log::save_consumer`].
    pub fn save_consumer(&self, name: &str, next_lsn: Lsn, expiry: Option<Duration>) -> Result<()> {
        self.0.connection.serve(self.0.save_consumer(name, next_lsn, expiry))
    }

    /// See [`crate::Log::consumer`].
    pub fn consumer(&self, name: &str) -> Result<Option<Consumer>> {
        self.0.connection.serve(self.0.consumer(name))
    }

    /// See [`crate::Log::consumers`].
    pub fn consumers(&self) -> Result<Vec<Consumer>> {
        self.0.connection.serve(self.0.consumers())
    }

    /// See [`crate::Log::remove_consumer`].
    pub fn remove_consumer(&self, name: &str) -> Result<()> {
        self.0.connection.serve(self.0.remove_consumer(name))
    }

    /// See [`crate::Log::info`].
    pub fn info(&self) -> Result<LogInfo> {
        self.0.connection.serve(self.0.info())
    }

    /// See [`crate::Log::append`].
    pub fn append(&self, records: &[impl Appendable]) -> Result<Range<Lsn>> {
        self.0.connection.serve(self.0.append(records))
    }

    /// See [`crate::Log::append_at`].
    pub fn append_at(&self, lsn: Lsn, records: &[impl Appendable]) -> Result<Range<Lsn>> {
        self.0.connection.serve(self.0.append_at(lsn, records))
    }

    /// See [`crate::Log::shards`].
    pub fn shards(&self) -> usize {
        self.0.shards()
    }

    /// See [`crate::Log::shard_for`].
    pub fn shard_for(&self, key: &[u8]) -> usize {
        self.0.shard_for(key)
    }

    /// See [`crate::Log::shard`].
    pub fn shard(&self, index: usize) -> Result<Log> {
        self.0.connection.serve(self.0.shard(index)).map(Log)
    }

    /// See [`crate::Log::configure`].
    pub fn configure(&self, options: LogOptions) -> Result<()> {
        self.0.connection.serve(self.0.configure(options))
    }

    /// See [`crate::Log::delete`].
    pub fn delete(&self) -> Result<()> {
        self.0.connection.serve(self.0.delete())
    }
}

/// See [`crate::Writer`].
#[derive(Debug)]
pub struct Writer(pub(crate) crate::Writer);

impl Writer {
    /// The LSN that the next record will get.
    pub fn next_lsn(&self) -> Lsn {
        self.0.next_lsn()
    }

    /// This record and all before it are durable.
    pub fn committed_lsn(&self) -> Lsn {
        self.0.committed_lsn()
    }

    /// See [`crate::Writer::append`].
    pub fn append(&self, data: &[u8]) -> Result<Lsn> {
        self.0.log().connection.serve(self.0.append(data))
    }

    /// See [`crate::Writer::try_append`].
    pub fn try_append(&self, data: &[u8]) -> Result<Option<Lsn>> {
        self.0.try_append(data)
    }

    /// See [`crate::Writer::append_batch`].
    pub fn append_batch(&self, records: &[impl Appendable]) -> Result<Range<Lsn>> {
        self.0.log().connection.serve(self.0.append_batch(records))
    }

    /// See [`crate::Writer::try_append_batch`].
    pub fn try_append_batch(&self, records: &[impl Appendable]) -> Result<Option<Range<Lsn>>> {
        self.0.try_append_batch(records)
    }

    /// See [`crate::Writer::sync`].
    pub fn sync(&self, lsn: Lsn) -> Result<()> {
        self.0.log().connection.serve(self.0.sync(lsn))
    }

    /// Like [`sync`](Self::sync), but returns false if the record has not committed within `timeout`, which is not
    /// rounded to milliseconds. The writer keeps trying. With a timeout of zero, it sends and receives without waiting.
    pub fn sync_timeout(&self, lsn: Lsn, timeout: Duration) -> Result<bool> {
        Ok(self.0.log().connection.serve_for(self.0.sync(lsn), timeout).transpose()?.is_some())
    }

    /// See [`crate::Writer::watch`].
    pub fn watch(&self, waker: &Waker, refused: Option<usize>) -> Progress {
        self.0.watch(waker, refused)
    }

    /// See [`crate::Writer::confirm`].
    pub fn confirm(&self) -> Result<()> {
        self.0.log().connection.serve(self.0.confirm())
    }

    /// See [`crate::Writer::trim`].
    pub fn trim(&self, before: Lsn) -> Result<Lsn> {
        self.0.log().connection.serve(self.0.trim(before))
    }

    /// See [`crate::Writer::read`].
    pub fn read(&self, lsn: Lsn) -> Result<Record> {
        self.0.log().connection.serve(self.0.read(lsn))
    }

    /// See [`crate::Writer::close`].
    pub fn close(&self) -> Result<()> {
        self.0.log().connection.serve(self.0.close())
    }
}
