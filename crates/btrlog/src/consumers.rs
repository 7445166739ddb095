//! The positions that a log's readers keep beside it.

use std::time::{Duration, SystemTime};

use btrlog_proto::admin::{Ask, FindShard};
use btrlog_proto::format::consumer::Position;
use btrlog_proto::format::name::check_label;
use btrlog_proto::store::{Request, Response};
use btrlog_proto::{self as proto, ErrorKind, Time};
use btrlog_store::{clock, to_system_time};

use crate::log::clamp;

use crate::{Log, Lsn, Result};

/// It bounds the memory of a listing.
const LISTED_MAX: usize = 100_000;
const PAGE_SIZE: usize = 1000;

/// Where a named reader of a log has got to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Consumer {
    /// The name under which it was saved.
    pub name: String,
    /// The first record that it has not dealt with.
    pub next_lsn: Lsn,
    /// When it was last saved.
    pub saved_at: SystemTime,
    /// When it is forgotten, unless it is saved again.
    pub expires_at: Option<SystemTime>,
}

impl Consumer {
    /// Keeps each name's last position, unless that has expired. Those of one name are in a row, and in order.
    fn current(positions: &[Position]) -> impl Iterator<Item = Consumer> {
        let now = clock();
        let latest = positions.chunk_by(|a, b| a.name == b.name).filter_map(<[_]>::last);
        latest.filter(move |it| !it.has_expired(now)).map(|it| Consumer {
            name: it.name.clone(),
            next_lsn: it.next.0,
            saved_at: to_system_time(it.saved_at).unwrap_or(SystemTime::UNIX_EPOCH),
            expires_at: to_system_time(it.expires_at),
        })
    }
}

impl Log {
    /// Saves where the consumer `name` goes on. With an `expiry`, it is forgotten unless it is saved again within that
    /// time. A name has 1 to 64 bytes. A key needs only the right to read.
    ///
    /// A position keeps no record from being trimmed; a [hold](Self::hold) does. Each save takes four requests to the
    /// store. Of two processes that save one name, the later wins.
    ///
    /// ```
    /// # let cluster = btrlog::testing::Cluster::with_nodes(0).unwrap();
    /// # pollster::block_on(async {
    /// # let client = btrlog::Client::connect(cluster.store()).await?;
    /// # let log = client.create("orders", Default::default()).await?;
    /// # log.append(&["a", "b"]).await?;
    /// let from = log.consumer("billing").await?.map_or(1, |it| it.next_lsn);
    /// let mut scan = log.scan(from..);
    /// while let Some(record) = scan.next().await? {
    ///     log.save_consumer("billing", record.lsn() + 1, None).await?;
    /// }
    /// assert_eq!(log.consumer("billing").await?.unwrap().next_lsn, 3);
    /// # btrlog::Result::<()>::Ok(())
    /// # }).unwrap();
    /// ```
    pub async fn save_consumer(&self, name: &str, next_lsn: Lsn, expiry: Option<Duration>) -> Result<()> {
        if expiry.is_some_and(|expiry| expiry.is_zero()) {
            let problem = "a consumer with an expiry of zero would be forgotten at once: give a longer one, or none";
            return Err(self.error(ErrorKind::Invalid.because(problem)));
        }
        let earlier = self.positions_of(name).await?;
        let now = clock();
        // The last save may have come from a machine whose clock is ahead.
        let saved_at = earlier.last().map_or(now, |last| now.max(Time(last.saved_at.0.saturating_add(1))));
        let expires_at = expiry.map_or(Time::NONE, |expiry| Time::after(now.since(Time::NONE).saturating_add(expiry)));
        let position =
            Position { name: name.into(), saved_at, next: clamp(next_lsn).max(proto::Lsn::FIRST), expires_at };
        self.run(Ask::new(Request::Create { key: position.key(&self.log), body: Vec::new() })).await?;
        self.remove_positions(&earlier).await
    }

    /// The consumer `name`, or `None` if it has not been saved, or has expired or been removed.
    pub async fn consumer(&self, name: &str) -> Result<Option<Consumer>> {
        Ok(Consumer::current(&self.positions_of(name).await?).next())
    }

    /// All consumers that have not expired, sorted by name. It fails if there are more than 100,000.
    pub async fn consumers(&self) -> Result<Vec<Consumer>> {
        let (positions, is_all) = self.positions(self.log.consumers(), None).await?;
        if !is_all {
            let problem = "it has more than 100,000 consumers, too many to list: tidy it, or ask for them by name";
            return Err(self.error(ErrorKind::Other.because(problem)));
        }
        let mut consumers: Vec<_> = Consumer::current(&positions).collect();
        consumers.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(consumers)
    }

    /// Forgets a consumer, if it exists.
    pub async fn remove_consumer(&self, name: &str) -> Result<()> {
        self.remove_positions(&self.positions_of(name).await?).await
    }

    /// Removes the objects of the consumers that have expired, and returns how many those were.
    pub(crate) async fn remove_expired_consumers(&self) -> Result<u64> {
        let (mut after, mut removed) = (None, 0);
        loop {
            let (positions, is_all) = self.positions(self.log.consumers(), after).await?;
            for own in positions.chunk_by(|a, b| a.name == b.name).filter(|own| own[own.len() - 1].has_expired(clock()))
            {
                self.remove_positions(own).await?;
                removed += own.len() as u64;
            }
            match positions.last() {
                Some(last) if !is_all => after = Some(last.key(&self.log)),
                _ => return Ok(removed),
            }
        }
    }

    async fn positions_of(&self, name: &str) -> Result<Vec<Position>> {
        check_label("consumer", name).map_err(|error| self.error(error))?;
        if self.shards() > 1 {
            let problem = "it has shards, each with LSNs and consumers of its own: choose one";
            return Err(self.error(ErrorKind::Invalid.because(problem)));
        }
        Ok(self.positions(self.log.consumer(name), None).await?.0)
    }

    /// The first positions in `folder`, and whether those are all.
    async fn positions(&self, folder: String, mut after: Option<String>) -> Result<(Vec<Position>, bool)> {
        // A log that has been deleted must not look like one without consumers.
        self.run(FindShard::new(self.log.clone())).await?;
        let mut positions = Vec::new();
        while positions.len() <= LISTED_MAX {
            let request = Request::List { prefix: folder.clone(), after, limit: PAGE_SIZE };
            let Response::Listed(entries) = self.run(Ask::new(request)).await? else { return Ok((positions, true)) };
            positions.extend(entries.iter().filter_map(|entry| Position::parse(&self.log, &entry.key)));
            after = entries.get(PAGE_SIZE - 1).map(|last| last.key.clone());
            if after.is_none() {
                return Ok((positions, true));
            }
        }
        Ok((positions, false))
    }

    /// The oldest goes first, so that it never counts again.
    async fn remove_positions(&self, positions: &[Position]) -> Result<()> {
        for position in positions {
            self.run(Ask::new(Request::Delete { key: position.key(&self.log) })).await?;
        }
        Ok(())
    }
}
