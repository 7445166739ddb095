//! Appending to a log.

use std::future::poll_fn;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Poll, Waker};
use std::time::Duration;

use btrlog_proto as proto;
use btrlog_proto::lease::Validity;
use btrlog_proto::writer::{Claim, When, Writer as Machine};
use bytes::Bytes;

use crate::driver::{Owned, Wait};
use crate::log::clamp;
use crate::record::contents;
use crate::{Appendable, Error, Log, Lsn, Record, Result};

/// The one writer of a log, from [`Log::open`], [`Log::take_over`] or [`Log::stand_by`]. Threads and tasks may share it.
///
/// Dropping it without [`close`](Self::close) is like a crash: committed records are safe, later ones may or may not
/// survive, and the next writer has to take over. Only a writer with a [lease](crate::WriterOptions::lease) still gives the log
/// up then, in the background, if its client lives long enough.
#[derive(Debug)]
pub struct Writer {
    log: Log,
    pub(crate) machine: Owned<Machine>,
    validity: Option<Validity>,
    /// False while it is being opened.
    is_received: bool,
}

/// How far a writer has come, from [`Writer::watch`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// This record and all before it are durable, even if there is an error.
    pub committed_lsn: Lsn,
    /// Whether the record that was refused should be tried again, because the window has room or the writer has ended.
    pub may_retry: bool,
    /// The error in which a [`sync`](Writer::sync) of the next record would end.
    pub error: Option<Error>,
}

fn ready<T>(value: Option<T>) -> Poll<T> {
    value.map_or(Poll::Pending, Poll::Ready)
}

fn size_of(records: &[impl Appendable]) -> usize {
    contents(records).map(|content| content.size()).sum()
}

impl Writer {
    /// Once `is_wanted` is false, it fails as soon as it can do so without leaving the log owned.
    pub(crate) async fn open(log: Log, claim: Claim, is_wanted: &AtomicBool) -> Result<Writer> {
        log.check_writable()?;
        if claim.when == When::Vacant || claim.holder.as_ref().is_some_and(|holder| holder.lease().is_some()) {
            log.check_single_writer()?;
        }
        let machine = log.connection.start(|rng| Machine::claiming(log.log.clone(), claim, rng));
        // It is a `Writer` already, so that it gives the log up if this future is dropped.
        let mut writer = Writer { validity: machine.get(Machine::validity), log, machine, is_received: false };
        let opened = writer.machine.wait(Wait::NEWS, |writer, cx| {
            if !is_wanted.load(Relaxed) {
                writer.withdraw(cx);
            }
            ready(writer.opened())
        });
        opened.await.map_err(|error| writer.log.error(error))?;
        writer.is_received = true;
        Ok(writer)
    }

    pub(crate) fn log(&self) -> &Log {
        &self.log
    }

    /// The LSN that the next record will get.
    pub fn next_lsn(&self) -> Lsn {
        self.machine.get(|writer| writer.next_lsn().0)
    }

    /// This record and all before it are durable.
    pub fn committed_lsn(&self) -> Lsn {
        self.machine.get(|writer| writer.commit().0)
    }

    /// Gives a record of up to 8 MiB its LSN. It waits only for room in the window; [`sync`](Self::sync) waits for
    /// the commit. The record leaves with the next `sync`, or else within about a millisecond.
    ///
    /// It is cancel-safe: unless it returns an LSN, nothing was appended.
    pub async fn append(&self, data: &[u8]) -> Result<Lsn> {
        Ok(self.append_batch(&[data]).await?.start)
    }

    /// Like [`append`](Self::append), but returns `None` instead of waiting when the window is full.
    pub fn try_append(&self, data: &[u8]) -> Result<Option<Lsn>> {
        Ok(self.try_append_batch(&[data])?.map(|lsns| lsns.start))
    }

    /// Like [`append`](Self::append), for records that are **all in the log or none is**, after any crash or takeover.
    /// They get consecutive LSNs, and commit together: a [`sync`](Self::sync) of any of them waits for all.
    ///
    /// A batch has at least one record, and at most [`BATCH_SIZE_MAX`](crate::BATCH_SIZE_MAX). Make it of
    /// [`NewRecord`](crate::NewRecord)s to give them headers or a time.
    pub async fn append_batch(&self, records: &[impl Appendable]) -> Result<Range<Lsn>> {
        if let Some(lsns) = self.try_append_batch(records)? {
            return Ok(lsns);
        }
        let lsns = self.wait(Wait::NEWS, |writer, cx| writer.append_batch(cx, contents(records)).transpose()).await?;
        self.log.connection.lock().send_soon(self.machine.handle().id(), size_of(records));
        Ok(lsns.start.0..lsns.end.0)
    }

    /// Like [`append_batch`](Self::append_batch), but returns `None` instead of waiting when the window is full.
    pub fn try_append_batch(&self, records: &[impl Appendable]) -> Result<Option<Range<Lsn>>> {
        let mut core = self.log.connection.lock();
        let now = core.now;
        let lsns =
            core.client.with(now, self.machine.handle(), |writer, cx| writer.append_batch(cx, contents(records)));
        core.send_soon(self.machine.handle().id(), size_of(records));
        Ok(lsns.map_err(|error| self.log.error(error))?.map(|lsns| lsns.start.0..lsns.end.0))
    }

    /// Waits until `lsn` and all records before it are durable. Dropping the future cancels nothing.
    ///
    /// After [`Unavailable`](crate::ErrorKind::Unavailable) the outcome is unknown and the writer keeps trying: call
    /// `sync` again, and do not append the record a second time.
    ///
    /// ```
    /// # let cluster = btrlog::testing::Cluster::with_nodes(0).unwrap();
    /// # pollster::block_on(async {
    /// # let client = btrlog::Client::connect(cluster.store()).await?;
    /// # let log = client.create("accounts", Default::default()).await?;
    /// # let writer = log.open().await?;
    /// let lsn = writer.append(b"commit").await?;
    /// while let Err(error) = writer.sync(lsn).await {
    ///     if error.kind() != btrlog::ErrorKind::Unavailable {
    ///         return Err(error);
    ///     }
    /// }
    /// assert_eq!(writer.committed_lsn(), lsn);
    /// # btrlog::Result::<()>::Ok(())
    /// # }).unwrap();
    /// ```
    pub async fn sync(&self, lsn: Lsn) -> Result<()> {
        let lsn = clamp(lsn);
        let mut has_begun = false;
        let synced = |writer: &mut Machine, cx: &mut proto::runtime::Context<'_>| {
            if !std::mem::replace(&mut has_begun, true) {
                writer.await_outcome(cx, lsn);
            }
            writer.hurry(cx, lsn);
            writer.synced(lsn)
        };
        self.wait(Wait::for_commit(lsn), synced).await
    }

    /// Succeeds if no later writer had been handed out when it was called, and otherwise fails with
    /// [`Fenced`](crate::ErrorKind::Fenced). It asks the store, unless [`has_lease`](Self::has_lease) is true or comes
    /// true first. An idle writer without a lease does not otherwise learn of a takeover until it appends.
    pub async fn confirm(&self) -> Result<()> {
        if self.has_lease() {
            return Ok(());
        }
        let mut asked = pin!(self.log.run(self.machine.get(Machine::confirmation)));
        if self.validity.is_none() {
            return asked.await;
        }
        let renewed = self.machine.wait(Wait::NEWS, |writer, cx| match writer.finished() {
            Some(Err(error)) if error.kind == proto::ErrorKind::Fenced => Poll::Ready(Err(self.log.error(error))),
            _ => ready(writer.has_lease(cx).then_some(Ok(()))),
        });
        let mut renewed = pin!(renewed);
        poll_fn(|cx| match renewed.as_mut().poll(cx) {
            Poll::Pending => asked.as_mut().poll(cx),
            result => result,
        })
        .await
    }

    /// Like [`Log::trim`], but only while this is the log's writer. Otherwise it trims nothing, and fails with
    /// [`Fenced`](crate::ErrorKind::Fenced), however close the race with the takeover.
    pub async fn trim(&self, before: Lsn) -> Result<Lsn> {
        self.log.trim_as(Some(self.machine.get(Machine::ownership)), before).await
    }

    /// Whether its lease holds, so that no later writer has been handed out, however that one took over. Ask **after**
    /// reading your own state: if this is true, that state was not stale.
    ///
    /// It does no I/O, and mostly takes no lock. It is false without a lease, while the writer changes its nodes, and
    /// when renewals are late; [`confirm`](Self::confirm) then gives the answer. It relies on no machine's steady clock
    /// running 10% faster than this one's.
    #[inline]
    pub fn has_lease(&self) -> bool {
        self.validity.as_ref().is_some_and(|it| it.includes(self.log().connection.now()) || self.refresh_lease())
    }

    /// For how long, from the start of this call, no later writer can be handed out. It is zero while
    /// [`has_lease`](Self::has_lease) is false. With it, other processes on this machine can serve reads too.
    pub fn lease_left(&self) -> Duration {
        let validity = self.validity.as_ref().filter(|_| self.refresh_lease());
        validity.map_or(Duration::ZERO, |validity| validity.left(self.log().connection.now()))
    }

    #[cold]
    fn refresh_lease(&self) -> bool {
        let mut core = self.log().connection.lock();
        let now = core.now;
        core.client.with(now, self.machine.handle(), |writer, cx| writer.has_lease(cx))
    }

    /// Waits until this is no longer the log's writer, and says why. After a takeover or its own close, that is
    /// [`Fenced`](crate::ErrorKind::Fenced).
    ///
    /// The news comes with the lease's next renewal. So without a lease, this fails at once as
    /// [`Invalid`](crate::ErrorKind::Invalid), and a writer that reaches neither nodes nor store hears nothing.
    pub async fn lost(&self) -> Error {
        if self.validity.is_none() {
            let problem = "an idle writer without a lease hears of no takeover: open it with `Log::open_with`";
            return self.log().error(proto::ErrorKind::Invalid.because(problem));
        }
        let ended =
            self.machine.wait(Wait::END, |writer, _| writer.finished().map_or(Poll::Pending, Poll::Ready)).await;
        self.log().error(ended.err().unwrap_or_else(|| proto::ErrorKind::Fenced.because("this writer has closed")))
    }

    pub(crate) fn has_released(&self) -> bool {
        self.machine.get(Machine::has_released)
    }

    pub(crate) fn commits(&self) -> u64 {
        self.machine.get(Machine::commits)
    }

    /// Takes the place of [`sync`](Self::sync) in an event loop, and never waits. It sends what has been appended, and
    /// says how far that has come. While any record is uncommitted, it wakes `waker` when the answer may have changed.
    /// Call it again then, and after each batch of appends. Only the last call's waker is kept.
    ///
    /// `refused` is the size of a record for which [`try_append`](Self::try_append) found no room, or that of a
    /// batch as [`BATCH_SIZE_MAX`](crate::BATCH_SIZE_MAX) counts it. `waker` is then woken once there is some.
    pub fn watch(&self, waker: &Waker, mut refused: Option<usize>) -> Progress {
        let was_refused = refused.is_some();
        let (commit, health) = self.machine.watch(waker, |writer, cx| {
            if writer.commit() + 1 < writer.next_lsn() {
                writer.hurry(cx, proto::Lsn(writer.next_lsn().0 - 1));
            }
            let commit = writer.commit();
            refused.take_if(|size| writer.is_finished() || writer.has_room(cx, *size));
            let wait = match writer.finished() {
                Some(result) => return ((commit, result), None),
                None if refused.is_some() => Wait::NEWS,
                None if commit + 1 < writer.next_lsn() => Wait::for_commit(commit + 1),
                None => return ((commit, Ok(())), None),
            };
            // The wait began with the last progress, since an event loop is always waiting.
            ((commit, writer.check_patience(cx, proto::Instant(0))), Some(wait.with_timeout()))
        });
        let may_retry = was_refused && refused.is_none();
        if may_retry {
            waker.wake_by_ref();
        }
        Progress { committed_lsn: commit.0, may_retry, error: health.err().map(|error| self.log.error(error)) }
    }

    /// Waits for as long as the writer makes progress.
    async fn wait<T>(
        &self,
        wait: Wait,
        mut poll: impl FnMut(&mut Machine, &mut proto::runtime::Context<'_>) -> Option<proto::Result<T>>,
    ) -> Result<T> {
        let mut began_at = None;
        let polled = self.machine.wait(wait.with_timeout(), |writer, cx| match poll(writer, cx) {
            Some(result) => Poll::Ready(result),
            None => ready(writer.check_patience(cx, *began_at.get_or_insert(cx.now())).err().map(Err)),
        });
        polled.await.map_err(|error| self.log.error(error))
    }

    /// One record, for a rollback. Recent ones come from memory with no round trip, even before they commit.
    pub async fn read(&self, lsn: Lsn) -> Result<Record> {
        let recent = self.machine.get(|writer| match writer.finished() {
            Some(Err(error)) if clamp(lsn) > writer.commit() => Err(error),
            _ => Ok(writer.recent(clamp(lsn)).map(|(epoch, record)| (epoch, Bytes::copy_from_slice(record.encoded())))),
        });
        match recent.map_err(|error| self.log.error(error))? {
            Some((epoch, encoded)) => {
                let range = 0..encoded.len();
                Ok(Record::new(lsn, self.log.shown_epoch(epoch), Arc::new(encoded), range))
            }
            None => self.log.read(lsn).await,
        }
    }

    /// Commits all that was appended, puts the rest of the log in the store, and lets the next writer open it.
    ///
    /// If the quorum has been lost for the length of the timeout, it closes the log at the last committed record, and
    /// fails with [`Fenced`](crate::ErrorKind::Fenced), as does a `sync` of any later record. If it fails because the
    /// store is down, it can be called again.
    pub async fn close(&self) -> Result<()> {
        let mut has_begun = false;
        let closed = self.machine.wait(Wait::NEWS, |writer, cx| {
            if !std::mem::replace(&mut has_begun, true) {
                writer.close(cx);
            }
            ready(writer.finished())
        });
        closed.await.map_err(|error| self.log.error(error))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // An application's panic must not leave a lease alive for ever. Ours has poisoned the lock.
        if !std::thread::panicking() || self.validity.is_some() && self.log.connection.is_sound() {
            let mut core = self.log.connection.lock();
            let now = core.now;
            core.client.with(now, self.machine.handle(), |writer, cx| writer.abandon(cx, self.is_received));
            core.send_now();
        }
    }
}
