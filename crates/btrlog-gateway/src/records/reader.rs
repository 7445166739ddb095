//! One read of a stream, whether it ends in one answer or goes on as a session.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use btrlog::{ErrorKind, Log, Scan};
use s2_api::v1::stream::proto::ReadBatch;
use s2_common::record::StreamPosition;
use s2_common::stream::{ReadEnd, ReadFrom, ReadStart};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::batch::{BYTES_MAX, COUNT_MAX, Entry, find_tail, metered_size, next_entries, position_after};
use super::feeds::{Feeds, Subscription};
use crate::error::{Error, Result};
use crate::settings::from_ms;

/// Clients give up on a session that is silent for 20 s.
const HEARTBEAT: Duration = Duration::from_secs(10);
/// A scan may read 100 MiB ahead, so only so many run at once. Those of one batch have as many of their own.
const SCANS_MAX: usize = 16;
/// After this long, a scan lets those go first that are waiting.
const TURN: Duration = Duration::from_millis(250);
/// A tail that was found longer ago does not show that a reader has caught up.
const TAIL_AGE_MAX: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Sources {
    feeds: Arc<Feeds>,
    long_scans: Arc<Semaphore>,
    short_scans: Arc<Semaphore>,
}

impl Default for Sources {
    fn default() -> Sources {
        let [long_scans, short_scans] = [SCANS_MAX; 2].map(Semaphore::new).map(Arc::new);
        Sources { feeds: Arc::default(), long_scans, short_scans }
    }
}

#[derive(Debug)]
pub struct Reader {
    log: Log,
    sources: Arc<Sources>,
    end: ReadEnd,
    /// Records before this time are passed over.
    since: u64,
    /// The first record that has not been fetched.
    next: u64,
    tail: StreamPosition,
    tail_found_at: Instant,
    fetched: VecDeque<Entry>,
    scan: Option<(Scan, OwnedSemaphorePermit, Instant)>,
    subscription: Option<Subscription>,
    /// Whether the client has been told that it has caught up.
    is_told: bool,
    /// The records and metered bytes that it has given.
    given: (usize, usize),
    given_at: Instant,
    is_over: bool,
}

impl Reader {
    pub async fn start(
        log: Log,
        sources: Arc<Sources>,
        tail: StreamPosition,
        start: ReadStart,
        end: ReadEnd,
    ) -> Result<Reader> {
        let is_over = end.limit.deny(1, 1);
        let (next, since) = match start.from {
            _ if is_over => (tail.seq_num, 0),
            ReadFrom::SeqNum(seq_num) if seq_num > tail.seq_num && !start.clamp => return Err(Error::Unwritten(tail)),
            ReadFrom::SeqNum(seq_num) => (seq_num, 0),
            ReadFrom::TailOffset(offset) => (tail.seq_num.saturating_sub(offset), 0),
            ReadFrom::Timestamp(time) if end.until.deny(time) => {
                return Err(Error::invalid("the read's timestamp must be before its `until`"));
            }
            ReadFrom::Timestamp(0) => (0, 0),
            ReadFrom::Timestamp(time) if time > tail.timestamp && !start.clamp => return Err(Error::Unwritten(tail)),
            ReadFrom::Timestamp(time) if time > tail.timestamp => (tail.seq_num, 0),
            ReadFrom::Timestamp(time) => (log.seek(from_ms(time)).await? - 1, time),
        };
        if next >= tail.seq_num && !end.may_follow() && !is_over {
            return Err(Error::Unwritten(tail));
        }
        let (next, fetched, given_at) = (next.min(tail.seq_num), VecDeque::new(), Instant::now());
        Ok(Reader {
            log,
            sources,
            end,
            since,
            next,
            tail,
            tail_found_at: given_at,
            fetched,
            scan: None,
            subscription: None,
            is_told: false,
            given: (0, 0),
            given_at,
            is_over,
        })
    }

    /// Gives up all that it could be made to hold while its client does not read.
    pub fn rest(&mut self) {
        (self.scan, self.subscription) = (None, None);
    }

    /// A batch without records is a heartbeat. `None` is the end.
    pub async fn next_batch(&mut self) -> Result<Option<ReadBatch>> {
        loop {
            self.is_over |= self.end.limit.deny(self.given.0 + 1, self.given.1 + 1);
            let records = self.take_batch();
            let is_at_tail = self.fetched.is_empty() && self.next >= self.tail.seq_num;
            if !records.is_empty() {
                self.given_at = Instant::now();
                return Ok(Some(ReadBatch { records, tail: is_at_tail.then(|| self.tail.into()) }));
            }
            if self.is_over || is_at_tail && !self.end.may_follow() {
                return Ok(None);
            }
            if !is_at_tail {
                self.fetch().await?;
            } else if self.listen().await? {
                return Ok(Some(ReadBatch { records: Vec::new(), tail: Some(self.tail.into()) }));
            }
        }
    }

    fn take_batch(&mut self) -> Vec<Entry> {
        let (mut records, mut bytes) = (Vec::new(), 0);
        while let Some(entry) = self.fetched.front().filter(|_| !self.is_over) {
            let size = metered_size(entry);
            self.is_over =
                self.end.limit.deny(self.given.0 + 1, self.given.1 + size) || self.end.until.deny(entry.timestamp);
            // The library can append a record that is larger than a batch.
            if self.is_over || records.len() == COUNT_MAX || bytes + size > BYTES_MAX && !records.is_empty() {
                break;
            }
            if let Some(entry) = self.fetched.pop_front().filter(|entry| entry.timestamp >= self.since) {
                records.push(entry);
                bytes += size;
                self.given = (self.given.0 + 1, self.given.1 + size);
            }
        }
        records
    }

    /// Fetches what lies before the tail, until it has a full batch.
    async fn fetch(&mut self) -> Result<()> {
        let mut bytes = 0;
        while self.next < self.tail.seq_num && self.fetched.len() < COUNT_MAX && bytes < BYTES_MAX {
            let is_crowded = self.sources.long_scans.available_permits() == 0;
            self.scan.take_if(|(_, _, began)| is_crowded && began.elapsed() > TURN);
            let wanted = self
                .end
                .limit
                .count()
                .map_or(u64::MAX, |count| (count - self.given.0).saturating_sub(self.fetched.len()) as u64);
            if wanted == 0 {
                break;
            }
            if self.scan.is_none() {
                let last = self.tail.seq_num.min(self.next.saturating_add(wanted));
                let pool = if last - self.next > COUNT_MAX as u64 {
                    &self.sources.long_scans
                } else {
                    &self.sources.short_scans
                };
                let permit = pool.clone().acquire_owned().await.expect("it is never closed");
                self.scan = Some((self.log.scan(self.next + 1..=last), permit, Instant::now()));
            }
            let (scan, ..) = self.scan.as_mut().expect("it has just been made");
            match next_entries(scan, BYTES_MAX - bytes).await {
                Ok(entries) => {
                    let Some(last) = entries.last() else {
                        self.scan = None;
                        continue;
                    };
                    self.next = last.seq_num + 1;
                    bytes += entries.iter().map(metered_size).sum::<usize>();
                    self.fetched.extend(entries);
                }
                // S2 goes on with the first record that is left.
                Err(error) if error.kind() == ErrorKind::Trimmed => {
                    self.scan = None;
                    self.next = self.next.max(self.log.info().await?.first_lsn - 1);
                }
                Err(error) => return Err(error.into()),
            }
        }
        if self.next >= self.tail.seq_num {
            self.scan = None;
            if self.tail_found_at.elapsed() > TAIL_AGE_MAX {
                self.find_tail().await?;
            }
        }
        Ok(())
    }

    async fn find_tail(&mut self) -> Result<()> {
        self.tail = find_tail(&self.log).await?;
        self.tail_found_at = Instant::now();
        Ok(())
    }

    /// Waits at the tail. Returns whether a heartbeat is due.
    async fn listen(&mut self) -> Result<bool> {
        if self.next > self.tail.seq_num {
            return self.find_tail().await.map(|()| false);
        }
        let Some(subscription) = &mut self.subscription else {
            let (subscription, start) = self.sources.feeds.subscribe(&self.log, self.tail);
            self.subscription = Some(subscription);
            self.tail = if start.seq_num > self.tail.seq_num { start } else { self.tail };
            return Ok(false);
        };
        if !std::mem::replace(&mut self.is_told, true) {
            return Ok(true);
        }
        let (heartbeat_at, ends_at) = (Instant::now() + HEARTBEAT, self.end.wait.map(|wait| self.given_at + wait));
        match tokio::time::timeout_at(ends_at.map_or(heartbeat_at, |it| it.min(heartbeat_at)), subscription.recv())
            .await
        {
            Ok(Ok(entries)) => {
                let end = position_after(&entries[entries.len() - 1]);
                // After a gap, the scan fetches these too.
                if entries[0].seq_num <= self.next {
                    self.fetched.extend(entries.iter().filter(|entry| entry.seq_num >= self.next).cloned());
                    self.next = self.next.max(end.seq_num);
                }
                self.tail = if end.seq_num > self.tail.seq_num { end } else { self.tail };
            }
            Ok(Err(RecvError::Lagged(_))) => self.subscription = None,
            Ok(Err(RecvError::Closed)) => {
                self.subscription = None;
                self.find_tail().await?;
            }
            Err(_) if ends_at.is_some_and(|it| it <= heartbeat_at) => {
                // The feed may have yet to deliver what has committed.
                self.find_tail().await?;
                self.is_over = self.next >= self.tail.seq_num;
            }
            Err(_) => return Ok(true),
        }
        Ok(false)
    }
}
