//! One follower of a log for all who tail it through this gateway.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use btrlog::Log;
use s2_common::record::StreamPosition;
use tokio::sync::broadcast;

use super::batch::{Entry, next_entries, position_after};

/// A reader that falls further behind reads the log by itself.
const BACKLOG: usize = 32;
const BATCH_SIZE: usize = 256 << 10;
const IDLE_CHECK: Duration = Duration::from_secs(1);

/// When the log can no longer be followed, it closes.
pub type Subscription = broadcast::Receiver<Arc<[Entry]>>;

#[derive(Debug)]
struct Feed {
    sender: broadcast::Sender<Arc<[Entry]>>,
    tail: StreamPosition,
}

/// By the names and ids of their logs. A tenant with access to the store could give its own log another's id.
#[derive(Debug, Default)]
pub struct Feeds(Mutex<HashMap<(String, u64), Feed>>);

impl Feeds {
    fn lock(&self) -> MutexGuard<'_, HashMap<(String, u64), Feed>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It gives the records from the position that it returns. That is `tail` if the log has no feed yet.
    pub fn subscribe(self: &Arc<Self>, log: &Log, tail: StreamPosition) -> (Subscription, StreamPosition) {
        let mut feeds = self.lock();
        let feed = feeds.entry((log.name().into(), log.id())).or_insert_with(|| {
            tokio::spawn(self.clone().follow(log.clone(), tail));
            Feed { sender: broadcast::Sender::new(BACKLOG), tail }
        });
        (feed.sender.subscribe(), feed.tail)
    }

    async fn follow(self: Arc<Self>, log: Log, from: StreamPosition) {
        let (mut scan, key) = (log.follow(from.seq_num + 1..), (log.name().into(), log.id()));
        loop {
            let next = tokio::time::timeout(IDLE_CHECK, next_entries(&mut scan, BATCH_SIZE)).await;
            let mut feeds = self.lock();
            let feed = feeds.get_mut(&key).expect("only this task removes it");
            let goes_on = match next {
                Err(_) => feed.sender.receiver_count() > 0,
                Ok(Ok(entries)) if !entries.is_empty() => {
                    feed.tail = position_after(&entries[entries.len() - 1]);
                    feed.sender.send(entries.into()).is_ok()
                }
                // Each reader then meets the error by itself.
                Ok(_) => false,
            };
            if !goes_on {
                feeds.remove(&key);
                return;
            }
        }
    }
}
