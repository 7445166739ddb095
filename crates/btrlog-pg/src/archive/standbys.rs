//! What the store knows of standbys: where each is, and the password that they log in with.
//!
//! A position is one of the log's consumers. So it needs only the right to read, and a standby that has gone for good
//! is forgotten.

use std::time::{Duration, SystemTime};

use btrlog::{Document, ErrorKind, Nonce};
use serde::{Deserialize, Serialize};

use super::record::Run;
use super::{Archive, Catalog};
use crate::{Position, Result};

/// For how long retention keeps the WAL of a standby that is not connected, unless its sender says otherwise.
pub const STANDBY_EXPIRY: Duration = Duration::from_secs(7 * 24 * 3600);
const PREFIX: &str = "pg-standby:";
/// This leaves room for the prefix and a checksum in a consumer's name.
const NAME_SIZE_MAX: usize = 44;
const SECRET: &str = "standby-password";

#[derive(Clone, Debug)]
pub struct Standby {
    /// The consumer's name.
    pub name: String,
    pub timeline: u32,
    /// It needs no WAL before this, which is the start of a segment.
    pub position: Position,
    pub seen_at: SystemTime,
}

/// Whoever can read it can read the WAL in the store too.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Secret {
    password: String,
}

impl Document for Secret {
    const KIND: &'static str = "pg-standby-password";
    const REMEDY: &'static str = "delete it, and give each standby a new primary_conninfo";
    const VERSION: u8 = 2;

    fn is_consistent(&self) -> bool {
        self.password.len() >= 32 && self.password.bytes().all(|byte| byte.is_ascii_alphanumeric())
    }
}

pub fn random_password() -> Result<String> {
    Ok(format!("{}{}", Nonce::random()?, Nonce::random()?))
}

/// `name` is a client's own text.
fn consumer_of(name: &str) -> String {
    let plain: String = name.chars().filter(char::is_ascii_graphic).take(NAME_SIZE_MAX).collect();
    match plain == name {
        true => format!("{PREFIX}{plain}"),
        false => format!("{PREFIX}{plain}~{:08x}", crc_fast::crc32_iscsi(name.as_bytes())),
    }
}

impl Archive {
    /// It is made when it is first needed.
    pub fn standby_password(&self) -> Result<String> {
        if let Some(Secret { password }) = self.attachments.load(SECRET)? {
            return Ok(password);
        }
        let fresh = Secret { password: random_password()? };
        let stored: Result<Secret> =
            self.attachments.update(SECRET, |known| Ok(known.unwrap_or_else(|| fresh.clone())));
        Ok(stored?.password)
    }

    /// Keeps the segment of `position`, as a server on `timeline` sees it, and all after it.
    pub(crate) fn keep_for_standby(
        &self,
        name: &str,
        timeline: u32,
        position: Position,
        expiry: Duration,
    ) -> Result<()> {
        let catalog = self.catalog()?;
        let start = position.floor(catalog.system.segment_size);
        let pieces = catalog.timeline(timeline).and_then(|timeline| catalog.pieces(timeline, start..start + 1));
        let Some(&[(owner, _)]) = pieces.as_deref() else {
            return Err(self.refuse(ErrorKind::Trimmed, format!("it no longer has the WAL at {start}: restore again")));
        };
        Ok(self.log.save_consumer(&consumer_of(name), self.locate(owner, start)?, Some(expiry))?)
    }

    pub(crate) fn forget_standby(&self, name: &str) -> Result<()> {
        match self.log.remove_consumer(&consumer_of(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    pub fn standbys(&self, catalog: &Catalog) -> Result<Vec<Standby>> {
        let mut standbys = Vec::new();
        for consumer in self.log.consumers()?.into_iter().filter(|it| it.name.starts_with(PREFIX)) {
            // A position may be far before what its standby needs, so one that a prune has passed still counts.
            let timeline = catalog.timelines.iter().rfind(|it| it.first_lsn <= consumer.next_lsn);
            let timeline = timeline.unwrap_or(&catalog.timelines[0]);
            let start = match self.log.read(consumer.next_lsn) {
                // The timeline has no record yet.
                Err(error) if error.kind() == ErrorKind::NotFound => timeline.start,
                _ if consumer.next_lsn < timeline.first_lsn => timeline.start,
                record => Run::of(&record?)?.start.max(timeline.start),
            };
            // The record is not after the one that begins the segment.
            let position = Position(start.0.next_multiple_of(catalog.system.segment_size));
            standbys.push(Standby { name: consumer.name, timeline: timeline.id, position, seen_at: consumer.saved_at });
        }
        Ok(standbys)
    }
}

#[test]
fn every_name_fits_a_consumer_and_stays_apart() {
    let long = "x".repeat(200);
    let names = ["one@db", "one @db", "one\n@db", "é", "", &long, &long[1..]].map(consumer_of);
    assert_eq!(names[0], "pg-standby:one@db");
    assert!(names.iter().all(|name| name.len() <= 64 && name.bytes().all(|byte| byte.is_ascii_graphic())));
    assert_eq!(names.iter().collect::<std::collections::BTreeSet<_>>().len(), names.len());
}
