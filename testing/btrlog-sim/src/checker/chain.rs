//! What must hold for a `chain` log. A record is committed as soon as a manifest has a link for it.
//!
//! - A link keeps its LSNs for ever, and its records can be read at every moment.
//! - A submitted record gets one LSN at most: the one that it expected, and that its receipt names.
//! - A refused record gets none.

use btrlog_proto::format::keys::LogRef;
use btrlog_proto::format::link::Place;
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::{ErrorKind, Lsn, Result};

use super::{Checker, Value, ensure, value};
use crate::{Store, WriterId};

/// Of a record that an appender was given. Its bytes are unlike any other's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Open { expected: Option<Lsn> },
    Placed(Lsn),
    Refused,
}

impl Checker {
    pub fn submitted(&mut self, values: &[Value], expected: Option<Lsn>) {
        for (&value, offset) in values.iter().zip(0..) {
            self.submitted.insert(value, Fate::Open { expected: expected.map(|first| first + offset) });
        }
    }

    pub fn answered(&mut self, values: &[Value], outcome: &Result<Lsn>) {
        for (&value, offset) in values.iter().zip(0..) {
            let fate = self.submitted[&value];
            match outcome {
                Ok(first) => ensure!(fate == Fate::Placed(*first + offset), "a receipt for LSN {first} is {fate:?}"),
                Err(error) if matches!(error.kind, ErrorKind::Conflict | ErrorKind::Fenced) => {
                    ensure!(!matches!(fate, Fate::Placed(_)), "a record is {fate:?}, but was refused: {error}");
                    self.submitted.insert(value, Fate::Refused);
                }
                Err(_) => {}
            }
        }
    }

    pub(super) fn linked(&mut self, store: &Store, log: &LogRef, manifest: &Manifest) {
        let history = self.logs.entry(log.id).or_default();
        history.is_chain = true;
        for (lsns, link) in manifest.placed_links() {
            if let Some(id) = history.links.insert(lsns.start, link.id) {
                ensure!(id == link.id, "LSN {} has had two links", lsns.start);
                continue;
            }
            ensure!(lsns.start == history.last() + 1, "a link begins at LSN {}", lsns.start);
            let records = match &link.place {
                Place::Inline(records) => Some(records),
                Place::Blob { .. } => log.blob_of(link).and_then(|key| store.objects.get(&key)),
            };
            let batch = records.and_then(|records| link.placed(log.id, lsns.start, records, "a link").ok());
            ensure!(batch.is_some(), "LSN {} was committed without its records", lsns.start);
            for mut batch in batch.into_iter() {
                while let Ok(Some((lsn, record))) = batch.next_record() {
                    let value = value(record);
                    ensure!(lsn + 1 < lsns.end || !value.has_next, "a link ends at LSN {lsn}, within a batch");
                    let is_due = match self.submitted.get_mut(&value) {
                        Some(fate) => match std::mem::replace(fate, Fate::Placed(lsn)) {
                            Fate::Open { expected } => expected.is_none_or(|expected| expected == lsn),
                            Fate::Placed(_) | Fate::Refused => false,
                        },
                        None => {
                            self.appended.range((lsn, WriterId(0))..(lsn + 1, WriterId(0))).any(|it| *it.1 == value)
                        }
                    };
                    ensure!(is_due, "LSN {lsn} went to a record that was refused, placed before, or meant for another");
                    history.values.insert(lsn, value);
                }
            }
        }
        ensure!(manifest.end() == history.last() + 1, "a chain lost LSN {}", history.last());
    }
}
