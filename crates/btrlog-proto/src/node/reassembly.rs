//! Putting large records together. A record that is not whole is absent: it is neither journaled nor acknowledged.

use std::time::Duration;

use super::fair_share::FairShare;
use super::replies::Caller;
use crate::buffer::Draft;
use crate::format::record::Stamp;
use crate::{Instant, KeyId, Lsn, Map, Pool, RangeSet};

/// A record that gets no fragment for this long is given up. Its writer, if alive, starts it again.
const IDLE_MAX: Duration = Duration::from_secs(3);
/// What a record costs beyond its bytes.
const RECORD_CHARGE: usize = 256;
/// Real losses leave far fewer gaps.
const GAPS_MAX: usize = 4096;

type Key = (Stamp, Lsn);

#[derive(Debug)]
struct Partial {
    draft: Draft,
    sender: Option<KeyId>,
    size: usize,
    /// All before this has arrived.
    prefix: u32,
    /// What has arrived out of order.
    later: RangeSet<u32>,
    touched_at: Instant,
}

impl Partial {
    fn charge(&self) -> usize {
        self.size + RECORD_CHARGE
    }
}

#[derive(Debug)]
pub(super) struct Partials(Vec<(Key, Partial)>);

#[derive(Debug)]
pub(super) struct Reassembly {
    partials: Map<Key, Partial>,
    room: FairShare,
}

impl Reassembly {
    pub fn new(size_max: usize) -> Reassembly {
        Reassembly { partials: Map::default(), room: FairShare::new(size_max) }
    }

    pub fn is_empty(&self) -> bool {
        self.partials.is_empty()
    }

    pub fn has(&self, stamp: Stamp, lsn: Lsn) -> bool {
        self.partials.contains_key(&(stamp, lsn))
    }

    /// Makes room for a record, if need be at the cost of later records of its log, which wait for this one.
    pub fn begin(&mut self, now: Instant, pool: &mut Pool, caller: &Caller, lsn: Lsn, size: u32) -> bool {
        let stamp = caller.stamp;
        let sender = caller.route.key();
        let size = size as usize;
        if !self.room.has_room(sender, size + RECORD_CHARGE) {
            let mut later: Vec<_> = self.partials.keys().filter(|key| key.0 == stamp && key.1 > lsn).copied().collect();
            later.sort_unstable();
            while !self.room.has_room(sender, size + RECORD_CHARGE) {
                let Some(key) = later.pop() else { return false };
                self.take(key);
            }
        }
        let partial =
            Partial { draft: pool.draft(size), sender, size, prefix: 0, later: RangeSet::default(), touched_at: now };
        self.put((stamp, lsn), partial);
        true
    }

    /// Returns the record once it is whole. A fragment that does not fit it is ignored.
    pub fn add(&mut self, now: Instant, stamp: Stamp, lsn: Lsn, offset: u32, bytes: &[u8]) -> Option<Draft> {
        let partial = self.partials.get_mut(&(stamp, lsn))?;
        let end = offset + bytes.len() as u32;
        if end as usize > partial.size || (offset > partial.prefix && partial.later.ranges().len() >= GAPS_MAX) {
            return None;
        }
        partial.draft.write(offset as usize, bytes);
        partial.touched_at = now;
        if offset > partial.prefix {
            partial.later.insert(offset..end);
        } else {
            partial.prefix = partial.later.first_missing(partial.prefix.max(end));
            partial.later.remove_below(partial.prefix);
        }
        let is_whole = partial.prefix as usize == partial.size;
        is_whole.then(|| self.take((stamp, lsn)))?.map(|partial| partial.draft)
    }

    fn put(&mut self, key: Key, partial: Partial) {
        self.room.take(partial.sender, partial.charge());
        self.partials.insert(key, partial);
    }

    fn take(&mut self, key: Key) -> Option<Partial> {
        self.partials.swap_remove(&key).inspect(|partial| self.room.give_back(partial.sender, partial.charge()))
    }

    /// Takes out the partial records of a log that leaves for another thread.
    pub fn split_off(&mut self, stamp: Stamp) -> Partials {
        let keys: Vec<_> = self.partials.keys().filter(|key| key.0 == stamp).copied().collect();
        Partials(keys.into_iter().filter_map(|key| Some((key, self.take(key)?))).collect())
    }

    /// Those that do not fit are left for their writer to send again.
    pub fn merge(&mut self, partials: Partials) {
        for (key, partial) in partials.0 {
            if self.room.has_room(partial.sender, partial.charge()) && !self.partials.contains_key(&key) {
                self.put(key, partial);
            }
        }
    }

    pub fn expire(&mut self, now: Instant) {
        for (_, partial) in self.partials.extract_if(.., |_, partial| now.since(partial.touched_at) >= IDLE_MAX) {
            self.room.give_back(partial.sender, partial.charge());
        }
    }
}
