//! Telling retention what the standbys need, on a thread of its own so that none waits for the store.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::peer::Peer;
use crate::archive::Archive;
use crate::{Event, Observer, Position};

const SLICE: Duration = Duration::from_millis(100);
/// A position that has moved by this much is saved soon, and any other before it could expire.
const STEP: u64 = 1 << 20;
const PAUSE_MIN: Duration = Duration::from_secs(2);
const PAUSE_MAX: Duration = Duration::from_secs(600);

#[derive(Clone)]
struct Entry {
    name: String,
    full_name: String,
    needed: (u32, Position),
}

/// An entry for each stream.
#[derive(Default)]
pub struct Positions {
    entries: Mutex<BTreeMap<u64, Entry>>,
    streams: AtomicU64,
}

/// Dropping it leaves the last position that was saved, until that expires.
pub struct Place<'a> {
    positions: &'a Positions,
    number: u64,
}

struct Saved {
    needed: (u32, Position),
    at: Instant,
    has_failed: bool,
}

impl Saved {
    fn is_outdated(&self, (timeline, position): (u32, Position), expiry: Duration) -> bool {
        let has_moved = (timeline, position.floor(STEP)) != (self.needed.0, self.needed.1.floor(STEP));
        self.at.elapsed() > if has_moved || self.has_failed { PAUSE_MIN } else { PAUSE_MAX.min(expiry / 4) }
    }
}

impl Positions {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn enter(&self, peer: &Peer, timeline: u32, start: Position) -> Place<'_> {
        let number = self.streams.fetch_add(1, Relaxed);
        let entry = Entry { name: peer.name.clone(), full_name: peer.full_name(), needed: (timeline, start) };
        self.lock().insert(number, entry);
        Place { positions: self, number }
    }

    /// Saves positions until `stop` is set.
    pub fn keep(&self, archive: &Archive, expiry: Duration, stop: &AtomicBool, observe: Observer<'_>) {
        let mut saved = BTreeMap::<String, Saved>::new();
        while !stop.load(Relaxed) {
            std::thread::sleep(SLICE);
            // Of standbys that share a name, the one that lags most counts.
            let mut entries: Vec<_> = self.lock().values().cloned().collect();
            entries.sort_by(|one, other| (&one.full_name, one.needed).cmp(&(&other.full_name, other.needed)));
            entries.dedup_by(|one, other| one.full_name == other.full_name);
            saved.retain(|name, _| entries.iter().any(|entry| entry.full_name == *name));
            for Entry { name, full_name, needed } in entries {
                let last = saved.get(&full_name);
                if last.is_some_and(|last| !last.is_outdated(needed, expiry)) {
                    continue;
                }
                let mut outcome = archive.keep_for_standby(&full_name, needed.0, needed.1, expiry);
                if last.is_none_or(|last| last.has_failed) {
                    // The restore has kept its start, not knowing where it would run.
                    outcome = outcome.and_then(|()| archive.forget_standby(&name));
                }
                if let Some(error) = outcome.as_ref().err().filter(|_| last.is_none_or(|last| !last.has_failed)) {
                    observe(Event::Warning(format!("retention may remove WAL that {name:?} needs: {error}")));
                }
                saved.insert(full_name, Saved { needed, at: Instant::now(), has_failed: outcome.is_err() });
            }
        }
    }
}

impl Place<'_> {
    pub fn advance(&self, position: Position) {
        if let Some(entry) = self.positions.lock().get_mut(&self.number) {
            entry.needed.1 = entry.needed.1.max(position);
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.positions.lock().remove(&self.number);
    }
}
