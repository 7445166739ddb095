//! Small records of state that people may want to read: a line with kind, version and checksum, then JSON.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec::Crc;
use super::newer;
use crate::{ErrorKind, Result};

/// It covers the version, so that damage there does not pass for a newer format.
fn checksum(tag: &str, json: &str) -> String {
    format!("{:08x}", Crc::new().of(tag.as_bytes(), json.as_bytes()))
}

pub trait Document: Serialize + DeserializeOwned {
    const KIND: &'static str;
    /// What to do about a damaged one.
    const REMEDY: &'static str = "restore it from a backup";
    /// The one that is written. Earlier ones are read too, so a field that is added needs a default.
    const VERSION: u8;

    /// Whether the fields make sense together. Code that holds a document relies on that.
    fn is_consistent(&self) -> bool;

    /// Called with its key whenever it is loaded from the store, or is about to be written there.
    fn bind(&mut self, _key: &str) -> Result<()> {
        Ok(())
    }

    fn encode(&self) -> Bytes {
        self.encode_padded(0)
    }

    /// Encodes it with that many spaces after the JSON.
    fn encode_padded(&self, padding: usize) -> Bytes {
        assert!(self.is_consistent(), "refusing to write an inconsistent {}", Self::KIND);
        let json = serde_json::to_string(self).expect("documents have string keys only") + &" ".repeat(padding) + "\n";
        let tag = format!("btrlog-{} {}", Self::KIND, Self::VERSION);
        format!("{tag} {}\n{json}", checksum(&tag, &json)).into()
    }

    /// `place` is the key or path that the bytes came from.
    fn decode(place: &str, bytes: &[u8]) -> Result<Self> {
        let damaged = |why: &str| {
            ErrorKind::Corrupt.because(format!("{place} is damaged ({why}): {}; nothing was changed", Self::REMEDY))
        };
        let text = std::str::from_utf8(bytes).ok().and_then(|text| text.split_once('\n'));
        let (line, json) = text.ok_or_else(|| damaged("it has no header line"))?;
        let fields = line
            .rsplit_once(' ')
            .and_then(|(tag, sum)| Some((tag, tag.strip_prefix(&format!("btrlog-{} ", Self::KIND))?, sum)));
        let (tag, version, sum) = fields.ok_or_else(|| damaged(&format!("it is not a btrlog {}", Self::KIND)))?;
        if sum != checksum(tag, json) {
            return Err(damaged("its checksum is wrong"));
        }
        match version.parse::<u8>() {
            Ok(version) if (1..=Self::VERSION).contains(&version) => {}
            Ok(version) if version > Self::VERSION => return Err(newer::refusal(place, version)),
            _ => return Err(damaged("it has no valid version")),
        }
        let document: Self = serde_json::from_str(json).map_err(|error| damaged(&error.to_string()))?;
        if document.is_consistent() { Ok(document) } else { Err(damaged("its fields contradict each other")) }
    }
}

/// A document that lives in the store and is replaced by compare-and-swap.
pub trait Revised: Document {
    fn revision_mut(&mut self) -> &mut u64;

    /// Whether appenders may be swapping it without a pause.
    fn is_chain(&self) -> bool {
        false
    }
}
