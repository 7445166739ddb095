//! Small records of an application's state, and the random names that they give to things.

use std::fmt;

use btrlog_proto::format::document::Document as Format;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, Result};

/// A value that [`Attachments::update`](crate::Attachments::update) can keep. It is stored as a line with its kind, its
/// version and a checksum, followed by JSON.
pub trait Document: Serialize + DeserializeOwned + Clone + PartialEq {
    /// A word that tells this type's documents from all others, such as `shop-backups`.
    const KIND: &'static str;
    /// The version that is written, from 1. Earlier ones are read too, so a field that is added needs a default.
    const VERSION: u8;
    /// What the error about a damaged document advises.
    const REMEDY: &'static str = "restore it from a backup";

    /// Whether the fields make sense together. A stored document whose fields do not is reported as damaged.
    fn is_consistent(&self) -> bool {
        true
    }

    /// Called before each write to the store. A store may tell versions apart by their bytes alone, so a document that
    /// can return to an earlier state must raise a counter here.
    fn revise(&mut self) {}

    /// The bytes that are stored.
    ///
    /// # Panics
    ///
    /// If the value is not consistent, or JSON cannot express it.
    fn encode(&self) -> Vec<u8> {
        Encoded(self.clone()).encode().into()
    }

    /// Checks and parses stored bytes. An error names `place` as their origin. It is [`Corrupt`](crate::ErrorKind::Corrupt)
    /// for damage, and [`Other`](crate::ErrorKind::Other) for a later version.
    fn decode(place: &str, bytes: &[u8]) -> Result<Self> {
        Encoded::decode(place, bytes).map(|Encoded(document)| document).map_err(Error)
    }
}

/// Gives an application's document the format of btrlog's own.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct Encoded<D>(D);

impl<D: Document> Format for Encoded<D> {
    const KIND: &'static str = D::KIND;
    const REMEDY: &'static str = D::REMEDY;
    const VERSION: u8 = {
        assert!(D::VERSION > 0, "a document's versions start at 1");
        D::VERSION
    };

    fn is_consistent(&self) -> bool {
        self.0.is_consistent()
    }
}

/// A random number that names one thing, such as an attempt at a snapshot. It is shown and serialized as 16 hexadecimal
/// digits, because many JSON readers round large integers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Nonce(pub u64);

impl Nonce {
    /// Draws one from the operating system's randomness.
    pub fn random() -> Result<Nonce> {
        Ok(Nonce(btrlog_store::new_rng().map_err(Error)?.word()))
    }
}

impl fmt::Display for Nonce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        btrlog_proto::Nonce(self.0).fmt(f)
    }
}

impl Serialize for Nonce {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Nonce {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Nonce, D::Error> {
        btrlog_proto::Nonce::deserialize(deserializer).map(|nonce| Nonce(nonce.0))
    }
}
