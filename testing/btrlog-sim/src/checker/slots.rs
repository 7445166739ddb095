//! What the slots of a `bucket` epoch have made durable.

use std::collections::BTreeMap;

use btrlog_proto::Lsn;
use btrlog_proto::format::record::{self, Stamp};
use btrlog_proto::format::slot::{self, Position, Slot};
use bytes::Bytes;

use super::ensure;

/// Only the first content of each slot counts: a later one follows a removal.
#[derive(Debug)]
pub(super) struct Row {
    /// Every slot before this one has had records.
    next: Position,
    /// The LSN after each later slot, or `None` for a seal.
    ahead: BTreeMap<u64, Option<Lsn>>,
}

impl Row {
    pub fn new(first: Position) -> Row {
        Row { next: first, ahead: BTreeMap::new() }
    }

    /// The last record that every takeover has to find.
    pub fn commit(&self) -> Lsn {
        self.next.lsn - 1
    }

    pub fn created(&mut self, key: &str, object: &Bytes, stamp: Stamp, slot: u64) {
        let content = slot::decode(key, object, stamp, slot);
        ensure!(content.is_ok(), "{key} was written with a bad header");
        let batch = if let Ok(Slot::Records(batch)) = content { Some(batch) } else { None };
        let last = batch.as_ref().and_then(|batch| record::records(batch.bytes()).last());
        ensure!(last.is_none_or(|last| !last.marks().has_next), "{key} ends within a batch");
        let end = batch.map(|batch| batch.wanted().end);
        self.ahead.entry(slot).or_insert(end);
        while let Some(&Some(lsn)) = self.ahead.get(&self.next.slot) {
            self.next = Position { slot: self.next.slot + 1, lsn };
        }
    }
}
