//! A Raft log in a btrlog log, which cannot drop a suffix. Every change is a record, and opening replays them.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex};

use btrlog::{Log, Lsn, Writer};
use openraft::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use serde::{Deserialize, Serialize};

use crate::Types;

/// Keeps retention and other trims from the records that have not been purged.
pub const HOLD: &str = "raft";

#[derive(Serialize, Deserialize)]
enum Change {
    Entry(EntryOf<Types>),
    /// Drops the entries from this index on.
    Cut(u64),
    /// Drops the entries up to this one.
    Purge(LogIdOf<Types>),
    Vote(VoteOf<Types>),
    Committed(Option<LogIdOf<Types>>),
}

/// What the records add up to. It has no payloads: those are read from the log.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    entries: BTreeMap<u64, (LogIdOf<Types>, Lsn)>,
    purged: Option<LogIdOf<Types>>,
    vote: Option<VoteOf<Types>>,
    committed: Option<LogIdOf<Types>>,
}

impl State {
    fn apply(&mut self, lsn: Lsn, change: Change) {
        match change {
            Change::Entry(entry) => _ = self.entries.insert(entry.log_id.index, (entry.log_id, lsn)),
            Change::Cut(from) => _ = self.entries.split_off(&from),
            Change::Purge(last) => {
                (self.entries, self.purged) = (self.entries.split_off(&(last.index + 1)), Some(last))
            }
            Change::Vote(vote) => self.vote = Some(vote),
            Change::Committed(committed) => self.committed = committed,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Adapter {
    log: Log,
    writer: Arc<Writer>,
    state: Arc<Mutex<State>>,
}

impl Adapter {
    pub async fn take_over(log: Log) -> io::Result<Adapter> {
        let writer = log.take_over().await.map_err(io::Error::other)?;
        let info = log.info().await.map_err(io::Error::other)?;
        if !info.holds.contains_key(HOLD) {
            log.hold(HOLD, info.first_lsn).await.map_err(io::Error::other)?;
        }
        let (mut state, mut replay) = (State::default(), log.scan(..writer.next_lsn()));
        while let Some(record) = replay.next().await.map_err(io::Error::other)? {
            state.apply(record.lsn(), serde_json::from_slice(record.data())?);
        }
        Ok(Adapter { log, writer: Arc::new(writer), state: Arc::new(Mutex::new(state)) })
    }

    pub fn state(&self) -> State {
        self.state.lock().unwrap().clone()
    }

    /// The changes take effect only once they are durable.
    async fn commit(&self, changes: Vec<Change>) -> io::Result<()> {
        let first = self.writer.next_lsn();
        for change in &changes {
            self.writer.append(&serde_json::to_vec(change)?).await.map_err(io::Error::other)?;
        }
        self.writer.sync(self.writer.next_lsn() - 1).await.map_err(io::Error::other)?;
        let mut state = self.state.lock().unwrap();
        (first..).zip(changes).for_each(|(lsn, change)| state.apply(lsn, change));
        Ok(())
    }
}

impl RaftLogReader<Types> for Adapter {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<EntryOf<Types>>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let wanted = self.state().entries.into_iter().filter(|(index, _)| range.contains(index));
        let lsns: Vec<Lsn> = wanted.map(|(_, (_, lsn))| lsn).collect();
        let (Some(&first), Some(&last)) = (lsns.iter().min(), lsns.iter().max()) else { return Ok(Vec::new()) };
        let (mut scan, mut found) = (self.log.scan(first..=last), BTreeMap::new());
        while let Some(record) = scan.next().await.map_err(io::Error::other)? {
            if let Change::Entry(entry) = serde_json::from_slice(record.data())? {
                found.insert(record.lsn(), entry);
            }
        }
        lsns.iter()
            .map(|lsn| found.remove(lsn).ok_or_else(|| io::Error::other(format!("no entry at LSN {lsn}"))))
            .collect()
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.state().vote)
    }
}

impl RaftLogStorage<Types> for Adapter {
    type LogReader = Adapter;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let State { entries, purged, .. } = self.state();
        Ok(LogState { last_purged_log_id: purged, last_log_id: entries.values().last().map(|it| it.0).or(purged) })
    }

    async fn get_log_reader(&mut self) -> Adapter {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.commit(vec![Change::Vote(*vote)]).await
    }

    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.commit(vec![Change::Committed(committed)]).await
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogIdOf<Types>>> {
        Ok(self.state().committed)
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
    {
        let changes = entries.into_iter().map(Change::Entry).collect();
        self.commit(changes).await?;
        flushed.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.commit(vec![Change::Cut(last.map_or(0, |last| last.index + 1))]).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        // The trim may take the records of the vote and the commit point, so they are written again first.
        let (state, restated_at) = (self.state(), self.writer.next_lsn());
        let mut changes = vec![Change::Purge(last), Change::Committed(state.committed)];
        changes.extend(state.vote.map(Change::Vote));
        self.commit(changes).await?;
        let needed_from = self.state().entries.values().map(|it| it.1).fold(restated_at, Lsn::min);
        // The purge is durable, so a successor needs no more than this either.
        self.log.hold(HOLD, needed_from).await.map_err(io::Error::other)?;
        self.writer.trim(needed_from).await.map(drop).map_err(io::Error::other)
    }
}
