//! Links: the commits of a `chain` log that its manifest still holds.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::content::Content;
use super::manifest::is_default;
use super::record::{self, Record, Run, Stamp};
use super::segment::Batch;
use crate::{Epoch, ErrorKind, LogId, Lsn, Nonce, Result, Time};

/// The epoch in the key of every segment of a chain. Its sections carry their links' ids instead.
pub const SEGMENT_EPOCH: Epoch = Epoch(1);

/// One commit's records. They are encoded as if the first were LSN 1, since a lost race moves them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Link {
    /// Stays with the records as their epoch, so that an appender can always tell whether an LSN is its own.
    pub id: Nonce,
    pub count: u64,
    /// The log's time before this link. Its records were encoded earlier, so they are raised to it when they are placed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub time: Time,
    /// By its appender's clock, whatever times its records have.
    #[serde(default, skip_serializing_if = "is_default")]
    pub written_at: Time,
    #[serde(flatten)]
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Inline(#[serde(serialize_with = "to_base64", deserialize_with = "from_base64")] Bytes),
    /// An object of its own, written when the manifest had this revision.
    Blob {
        revision: u64,
        size: u64,
    },
}

fn to_base64<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
    STANDARD.decode(String::deserialize(deserializer)?).map(Bytes::from).map_err(serde::de::Error::custom)
}

pub fn stamp(log: LogId, id: Nonce) -> Stamp {
    Stamp { log, epoch: Epoch(id.0) }
}

impl Link {
    pub fn size(&self) -> u64 {
        match &self.place {
            Place::Inline(bytes) => bytes.len() as u64,
            Place::Blob { size, .. } => *size,
        }
    }

    pub fn is_consistent(&self) -> bool {
        self.size() <= u64::from(u32::MAX) && (1..=self.size() / record::HEADER_SIZE as u64).contains(&self.count)
    }

    /// Checks the link's records, of which the first has LSN `first` in the log. `source` says where they lie.
    pub fn checked<'a>(&self, log: LogId, first: Lsn, records: &'a [u8], source: &str) -> Result<Run<'a>> {
        let end = first + self.count;
        Run::verify(stamp(log, self.id), Lsn::FIRST, records).filter(|run| run.count == self.count).ok_or_else(|| {
            ErrorKind::Corrupt.because(format!(
                "records {first}..{} are damaged in {source}: restore that from a backup, or read from LSN {end}",
                end - 1
            ))
        })
    }

    /// What one of its records has in the log.
    pub fn content<'a>(&self, record: Record<'a>) -> Content<'a> {
        let content = record.content();
        if content.time == Time::NONE { content } else { Content { time: content.time.max(self.time), ..content } }
    }

    /// Checks the link's records, and gives them their LSNs in the log.
    pub fn placed(&self, log: LogId, first: Lsn, records: &[u8], source: &str) -> Result<Batch> {
        let stamp = stamp(log, self.id);
        let end = first + self.count;
        let run = self.checked(log, first, records, source)?;
        let mut bytes = Vec::with_capacity(records.len());
        for (index, record) in run.records() {
            record::encode(stamp, first + (index.0 - 1), self.content(record), record.marks(), &mut bytes);
        }
        Ok(Batch::new(stamp, first..end, bytes.into(), source.into()))
    }
}
