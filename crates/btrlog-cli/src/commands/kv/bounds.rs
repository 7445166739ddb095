//! The flags that choose a range of keys.

use std::ffi::OsString;
use std::ops::Bound;

use super::entries::quoted;
use super::invalid;
use crate::failure::Result;

pub type KeyBounds = (Bound<Vec<u8>>, Bound<Vec<u8>>);

#[derive(Debug, clap::Args)]
pub struct Bounds {
    /// Only the keys that start with this
    #[arg(long, allow_hyphen_values = true)]
    prefix: Option<OsString>,
    /// The lowest key
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    from: Option<OsString>,
    /// The highest key
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    to: Option<OsString>,
}

impl Bounds {
    /// Whether they leave no key out, as with an empty prefix.
    pub fn is_all(&self) -> bool {
        self.to.is_none() && self.prefix.iter().chain(&self.from).all(|text| text.is_empty())
    }

    pub fn checked(&self) -> Result<KeyBounds> {
        let bytes = |text: &Option<OsString>| text.as_ref().map(|text| text.as_encoded_bytes().to_vec());
        let prefix = bytes(&self.prefix);
        let from = bytes(&self.from);
        let to = bytes(&self.to);
        if let Some((from, to)) = from.as_ref().zip(to.as_ref()).filter(|(from, to)| from > to) {
            let from = quoted(from);
            let to = quoted(to);
            return Err(invalid(format!("--from {from} is after --to {to}: swap them, even with --reverse")));
        }
        let past_prefix = prefix.clone().and_then(|mut prefix| {
            prefix.truncate(prefix.iter().rposition(|byte| *byte < u8::MAX)? + 1);
            *prefix.last_mut()? += 1;
            Some(prefix)
        });
        let past_to = to.map(|to| [&to[..], &[0]].concat());
        let end = past_prefix.into_iter().chain(past_to).min();
        Ok((Bound::Included(prefix.max(from).unwrap_or_default()), end.map_or(Bound::Unbounded, Bound::Excluded)))
    }
}
