//! Telling an object of a later version from a damaged one.
//!
//! Every version keeps the tag, and the rule for how many bytes its checksum covers. The checksum covers the version,
//! so a higher one under a checksum that holds was written on purpose.

use super::{segment, slot};
use crate::{Error, ErrorKind, Result};

/// Not [`ErrorKind::Corrupt`], which allows callers to give the data up.
pub fn refusal(place: impl std::fmt::Display, version: u8) -> Error {
    ErrorKind::Other
        .because(format!("{place} has a newer format ({version}) than this btrlog reads: upgrade; nothing was changed"))
}

/// Fails if `object` starts with the intact header of a newer segment, tail, slot or seal.
pub fn check_object(key: &str, object: &[u8]) -> Result<()> {
    match segment::Header::newer_version(object).or_else(|| slot::newer_version(object)) {
        Some(version) => Err(refusal(format_args!("object {key}"), version)),
        None => Ok(()),
    }
}
