//! The document that names a log's primary and its newest snapshot.

use btrlog::{Document, Lsn, Nonce};
use serde::{Deserialize, Serialize};

use super::Home;
use crate::redo::Position;

pub const CATALOG: &str = "catalog";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    /// This rises with each write, so that no two versions have the same bytes.
    pub revision: u64,
    #[serde(flatten)]
    pub owner: Owner,
    pub snapshot: Option<Snapshot>,
}

/// The primary.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// The id of the primary's directory, which every copy of that directory shares.
    #[serde(rename = "owner")]
    pub id: Nonce,
    /// The primary's latest opening. A catalog of version 1 has none.
    #[serde(default)]
    pub opening: Option<Opening>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opening {
    /// The directory counts along, so a copy from before this opening counts less.
    pub count: u64,
    pub session: Nonce,
    pub home: Home,
}

/// Each key as it was at some point from `lsn` to `until`. Replaying the records after `lsn` makes that exact.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub lsn: Lsn,
    /// The session that wrote the record at `lsn`.
    #[serde(default)]
    pub session: Nonce,
    pub until: Lsn,
    #[serde(default)]
    pub until_session: Nonce,
    /// The size of the log up to `lsn`.
    pub log_bytes: u64,
    pub id: Nonce,
    pub entries: u64,
    /// Each object's size and checksum.
    pub objects: Vec<(u64, u32)>,
}

impl Snapshot {
    /// Where replay begins.
    pub fn start(&self) -> Position {
        Position { lsn: self.lsn, bytes: self.log_bytes, session: self.session.0 }
    }
}

impl Document for Catalog {
    const KIND: &'static str = "kv-catalog";
    const VERSION: u8 = 2;

    fn is_consistent(&self) -> bool {
        let is_sound = |it: &Snapshot| it.lsn <= it.until && it.until.max(it.log_bytes) < 1 << 62;
        let openings = self.owner.opening.as_ref().map_or(0, |opening| opening.count);
        self.revision.max(openings) < 1 << 62 && self.snapshot.as_ref().is_none_or(is_sound)
    }

    fn revise(&mut self) {
        self.revision += 1;
    }
}
