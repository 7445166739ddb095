//! openraft's storage test suite, on three real nodes.

mod adapter;
mod machine;

use std::sync::Mutex;

use adapter::Adapter;
use btrlog::testing::Cluster;
use btrlog::{Client, Log, LogOptions, Mode};
use machine::Machine;
use openraft::StorageError;
use openraft::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::entry::RaftEntry;
use openraft::storage::{RaftLogReader, RaftLogStorage, RaftLogStorageExt};
use openraft::testing::log::{StoreBuilder, Suite};

openraft::declare_raft_types!(pub Types: D = String, R = ());

struct Rig {
    opened: Mutex<Vec<Adapter>>,
    cluster: Cluster,
}

impl Rig {
    fn start() -> Rig {
        Rig { opened: Mutex::default(), cluster: Cluster::start().unwrap() }
    }

    /// Through a new client, which shares no memory with any writer.
    async fn log(&self, number: usize) -> Log {
        let client = Client::connect(self.cluster.store()).await.unwrap();
        client.create_if_missing(&format!("raft/{number}"), LogOptions::default().mode(Mode::Quorum)).await.unwrap()
    }

    async fn take_over(&self, number: usize) -> Adapter {
        Adapter::take_over(self.log(number).await).await.unwrap()
    }
}

impl StoreBuilder<Types, Adapter, Machine> for &Rig {
    async fn build(&self) -> Result<((), Adapter, Machine), StorageError<Types>> {
        let number = self.opened.lock().unwrap().len();
        let adapter = self.take_over(number).await;
        self.opened.lock().unwrap().push(adapter.clone());
        Ok(((), adapter, Machine::default()))
    }
}

#[tokio::test]
async fn the_storage_suite_passes_and_a_takeover_finds_what_each_case_left() {
    let rig = Rig::start();
    Suite::test_all(&rig).await.unwrap();

    let opened = std::mem::take(&mut *rig.opened.lock().unwrap());
    assert_eq!(opened.len(), 48, "47 cases, of which one has two logs: if the suite has changed, so must the docs");
    for (number, mut old) in opened.into_iter().enumerate() {
        let entries = old.try_get_log_entries(..).await.unwrap();
        let mut new = rig.take_over(number).await;
        assert_eq!(new.state(), old.state(), "log {number}");
        assert_eq!(new.try_get_log_entries(..).await.unwrap(), entries, "log {number}");
    }
}

fn id(term: u64, index: u64) -> LogIdOf<Types> {
    openraft::testing::log_id::<Types>(term, 1, index)
}

fn entry(term: u64, index: u64) -> EntryOf<Types> {
    RaftEntry::new_normal(id(term, index), format!("entry {index} of term {term}"))
}

#[tokio::test]
async fn cuts_votes_and_purges_survive_a_takeover_that_fences_the_old_adapter() {
    let rig = Rig::start();
    let (mut old, vote) = (rig.take_over(0).await, VoteOf::<Types>::new(2, 1));
    old.save_vote(&vote).await.unwrap();
    old.save_committed(Some(id(1, 3))).await.unwrap();
    old.blocking_append((1..=8).map(|index| entry(1, index))).await.unwrap();
    old.truncate_after(Some(id(1, 4))).await.unwrap();
    old.blocking_append([entry(2, 5), entry(2, 6)]).await.unwrap();
    old.purge(id(1, 2)).await.unwrap();
    // The first records of the vote and the commit point are gone, with two entries.
    assert_eq!(rig.log(0).await.info().await.unwrap().first_lsn, 5);

    let mut new = rig.take_over(0).await;
    assert!(old.save_vote(&VoteOf::<Types>::new(3, 1)).await.unwrap_err().to_string().contains("fenced"));
    assert_eq!(new.try_get_log_entries(..).await.unwrap(), [entry(1, 3), entry(1, 4), entry(2, 5), entry(2, 6)]);
    assert_eq!(new.read_vote().await.unwrap(), Some(vote));
    assert_eq!(new.read_committed().await.unwrap(), Some(id(1, 3)));
    let state = new.get_log_state().await.unwrap();
    assert_eq!((state.last_purged_log_id, state.last_log_id), (Some(id(1, 2)), Some(id(2, 6))));

    // Entries come from the log, not from the adapter's memory.
    new.save_vote(&vote).await.unwrap();
    let log = rig.log(0).await;
    assert_eq!(log.trim(6).await.unwrap(), 5);
    log.release(adapter::HOLD).await.unwrap();
    log.trim(6).await.unwrap();
    assert!(new.try_get_log_entries(..).await.unwrap_err().to_string().contains("trimmed"));
}
