//! The ways to become a log's writer: opening, taking over, and standing by.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use btrlog_proto::format::lease::Holder;
use btrlog_proto::writer::{Claim, When};
use btrlog_proto::{Epoch, ErrorKind};

use crate::{Log, Result, Writer};

/// Settings of a writer, for [`Log::stand_by`], [`Log::open_with`] and [`Log::take_over_with`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WriterOptions {
    lease: Option<Duration>,
    name: Option<String>,
    address: Option<String>,
    term: u64,
    epoch: Option<u64>,
}

impl Default for WriterOptions {
    fn default() -> Self {
        WriterOptions { lease: Some(Duration::from_secs(3)), name: None, address: None, term: 0, epoch: None }
    }
}

impl WriterOptions {
    /// How long the writer may be silent before a standby takes over, from 100 ms to an hour. Default: 3 s.
    ///
    /// Its client renews the lease by itself, for all its logs at once: at the nodes, or in mode `bucket` by three writes
    /// to the store in each such time. With `None` an idle writer sends nothing, and no standby ever evicts it.
    pub fn lease(self, lease: Option<Duration>) -> Self {
        Self { lease, ..self }
    }

    /// What [`Log::info`] calls the writer: 1 to 255 bytes without control characters. Default: `HOST:PID`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Where the writer's own clients can reach it, as free text like the name. btrlog only shows it. Default: none.
    pub fn address(self, address: impl Into<String>) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// See [`Log::take_over_in_term`]. Default: 0.
    pub fn term(self, term: u64) -> Self {
        Self { term, ..self }
    }

    /// Fails with [`Conflict`](crate::ErrorKind::Conflict) unless [`LogInfo::epoch`](crate::LogInfo::epoch) is still
    /// this. So of several that have seen the same writer fail, one takes over, and the others leave that one alone.
    pub fn if_epoch(self, epoch: u64) -> Self {
        Self { epoch: Some(epoch), ..self }
    }

    fn to_claim(&self, when: When) -> btrlog_proto::Result<Claim> {
        let name = self.name.clone().unwrap_or_else(|| {
            let host = btrlog_io::host_name().replace(|c: char| !c.is_ascii_graphic(), "?");
            format!("{host}:{}", std::process::id())
        });
        let holder = Holder::new(name, self.address.clone(), self.lease);
        holder.check()?;
        Ok(Claim { when, term: self.term, epoch: self.epoch.map(Epoch), holder: Some(holder) })
    }
}

impl Log {
    /// Becomes the writer, or fails with [`Conflict`](crate::ErrorKind::Conflict) if the last one has not closed.
    ///
    /// A [`Chain`](crate::Mode::Chain) log has no owner, so there it always succeeds. Its writer is fenced as soon as anybody
    /// else appends, since the LSNs that it has given out no longer hold; [`append`](Self::append) has no such limit.
    pub async fn open(&self) -> Result<Writer> {
        self.open_with(&WriterOptions::default().lease(None)).await
    }

    /// Becomes the writer, whoever was. The last writer can commit nothing more, and all that it did commit lies
    /// below [`Writer::next_lsn`]. So may some records whose outcome it never learned.
    ///
    /// It fences at once. If the last writer has a [lease](WriterOptions::lease), it returns only when that is over.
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
        self.take_over_with(&WriterOptions::default().lease(None).term(term)).await
    }

    async fn claim(&self, when: When, options: &WriterOptions, is_wanted: &AtomicBool) -> Result<Writer> {
        Writer::open(self.clone(), options.to_claim(when).map_err(|error| self.error(error))?, is_wanted).await
    }

    /// Like [`open`](Self::open), with settings. Unlike there, the writer has a lease by default.
    pub async fn open_with(&self, options: &WriterOptions) -> Result<Writer> {
        self.claim(When::Free, options, &AtomicBool::new(true)).await
    }

    /// Like [`take_over`](Self::take_over), with settings. Unlike there, the writer has a lease by default.
    pub async fn take_over_with(&self, options: &WriterOptions) -> Result<Writer> {
        self.claim(When::Now, options, &AtomicBool::new(true)).await
    }

    /// Waits until the log has no writer, or one whose lease has run out, and becomes the writer. Of any number of
    /// standbys, one wins each time, and the others go on waiting.
    ///
    /// It waits through any outage, and never evicts a writer that has no lease. Dropping the future ends the wait.
    ///
    /// ```
    /// # let cluster = btrlog::testing::Cluster::with_nodes(0).unwrap();
    /// # pollster::block_on(async {
    /// # let client = btrlog::Client::connect(cluster.store()).await?;
    /// # let log = client.create("accounts", Default::default()).await?;
    /// # let state = 42;
    /// let options = btrlog::WriterOptions::default().name("db-1").address("10.0.0.1:5432");
    /// let writer = log.stand_by(&options).await?;
    /// // Replay the log up to `writer.next_lsn()`, and serve.
    ///
    /// let answer = state; // a read from memory
    /// writer.confirm().await?; // no successor has written yet; this costs no I/O while the lease holds
    /// # assert_eq!(answer, 42);
    /// # writer.close().await
    /// # }).unwrap();
    /// ```
    pub async fn stand_by(&self, options: &WriterOptions) -> Result<Writer> {
        self.stand_by_while(options, &AtomicBool::new(true)).await
    }

    pub(crate) async fn stand_by_while(&self, options: &WriterOptions, is_wanted: &AtomicBool) -> Result<Writer> {
        loop {
            match self.claim(When::Vacant, options, is_wanted).await {
                result if !is_wanted.load(Relaxed) => return result,
                // Its nodes have not joined, or it was evicted while it waited out its predecessor's lease. A term
                // that is over stays so.
                Err(error) if error.0.is_outage() => {}
                Err(error) if error.0.kind == ErrorKind::Fenced && self.may_claim(options).await? => {}
                result => return result,
            }
        }
    }

    async fn may_claim(&self, options: &WriterOptions) -> Result<bool> {
        match self.info().await {
            Err(error) if error.0.is_outage() => Ok(true),
            info => Ok(info?.term <= options.term),
        }
    }
}
