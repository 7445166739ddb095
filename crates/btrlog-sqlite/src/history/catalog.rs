//! What names a log's primary and its snapshots. Only the log's writer can change it.

use std::time::{Duration, SystemTime};

use btrlog::{Lsn, Nonce};
use serde::{Deserialize, Serialize};

use super::record::{DATABASE_SIZE_MAX, Position};
use crate::image::State;

pub const VERSION: u8 = 2;
/// Only the oldest is needed, with the log after it. The others make a restore quicker.
const SNAPSHOTS_MAX: usize = 32;
/// A snapshot is due after this much log, or a quarter of the database's size if that is more.
const LOG_BYTES_MIN: u64 = 8 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    pub version: u8,
    pub primary: Home,
    /// For how long the database's past can be restored.
    pub retain_ms: u64,
    /// Oldest first. There is at least one.
    pub snapshots: Vec<Snapshot>,
}

/// Where a database's file is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Home {
    /// No copy of the file has the same.
    pub id: Nonce,
    /// Its machine and path, for messages.
    pub place: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    #[serde(with = "position")]
    pub position: Position,
    pub id: Nonce,
    /// A time by which its last commit had been made, in microseconds since 1970.
    pub time_us: u64,
}

/// A position's form in JSON.
pub mod position {
    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Fields {
        lsn: Lsn,
        size: u64,
        checksum: Nonce,
        is_wal: bool,
        log_bytes: u64,
    }

    pub fn serialize<S: serde::Serializer>(position: &Position, serializer: S) -> Result<S::Ok, S::Error> {
        let Position { lsn, state: State { size, checksum }, is_wal, log_bytes } = *position;
        Fields { lsn, size, checksum: Nonce(checksum), is_wal, log_bytes }.serialize(serializer)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Position, D::Error> {
        let Fields { lsn, size, checksum, is_wal, log_bytes } = Fields::deserialize(deserializer)?;
        if size > DATABASE_SIZE_MAX || lsn.max(log_bytes) >= 1 << 62 {
            return Err(serde::de::Error::custom("a position is out of range"));
        }
        Ok(Position { lsn, state: State { size, checksum: checksum.0 }, is_wal, log_bytes })
    }
}

impl Snapshot {
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.time_us)
    }
}

impl Catalog {
    pub fn newest(&self) -> &Snapshot {
        self.snapshots.last().expect("a catalog has a snapshot")
    }

    pub fn retain(&self) -> Duration {
        Duration::from_millis(self.retain_ms)
    }

    /// At 1, a snapshot of `position` is due: to keep restores short, or so that the log before it can go in time.
    pub fn urgency(&self, position: Position, now: SystemTime) -> f64 {
        let newest = self.newest();
        let bytes = position.log_bytes.saturating_sub(newest.position.log_bytes);
        let age = now.duration_since(newest.time()).unwrap_or_default();
        let by_size = bytes as f64 / LOG_BYTES_MIN.max(position.state.size / 4) as f64;
        let by_age = age.as_secs_f64() / (self.retain() / 2).max(Duration::from_secs(1)).as_secs_f64();
        if bytes == 0 { 0.0 } else { by_size.max(by_age) }
    }

    /// It takes the place of one at the same position.
    pub fn add(&mut self, snapshot: Snapshot) {
        self.snapshots.retain(|it| it.position.lsn < snapshot.position.lsn);
        self.snapshots.push(snapshot);
    }

    /// Keeps the last snapshot from before the retained time, and an even spread of those after it.
    pub fn expire(&mut self, now: SystemTime) {
        let retain = self.retain();
        let is_old = |it: &&Snapshot| now.duration_since(it.time()).is_ok_and(|age| age >= retain);
        let expired = self.snapshots[1..].iter().take_while(is_old).count();
        self.snapshots.drain(..expired);
        while self.snapshots.len() > SNAPSHOTS_MAX {
            let bytes = |index: usize| self.snapshots[index].position.log_bytes;
            let gap_without = |index: &usize| bytes(index + 1).saturating_sub(bytes(index - 1));
            let index = (1..self.snapshots.len() - 1).min_by_key(gap_without).expect("there are many");
            self.snapshots.remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snapshots_cover_the_retained_time_evenly_and_no_more() {
        let at = |second: u64| Snapshot {
            position: Position { lsn: second, log_bytes: second, ..Position::default() },
            id: Nonce(0),
            time_us: second * 1_000_000,
        };
        let primary = Home { id: Nonce(0), place: String::new() };
        let mut catalog = Catalog { version: VERSION, primary, retain_ms: 1_000_000, snapshots: vec![at(0)] };
        for second in 1..5000 {
            catalog.add(at(second));
            catalog.expire(at(second).time());
            let kept: Vec<_> = catalog.snapshots.iter().map(|it| it.position.lsn).collect();
            assert!((second.saturating_sub(1100)..=second.saturating_sub(1000)).contains(&kept[0]), "{kept:?}");
            assert!(kept.len() <= SNAPSHOTS_MAX && kept.windows(2).all(|it| it[1] - it[0] <= 100), "{kept:?}");
        }
        assert_eq!(catalog.urgency(at(4999).position, at(9000).time()), 0.0);
        assert_eq!(catalog.urgency(at(5000).position, at(5499).time()), 1.0);
    }
}
