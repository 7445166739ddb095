//! Names that users choose, and how they become keys.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::limits::{LABEL_SIZE_MAX, NAME_SIZE_MAX, SHARDS_MAX};
use crate::{ErrorKind, Result};

/// Leaves room for a suffix within the 255 bytes that file systems allow.
const ESCAPED_PART_SIZE_MAX: usize = 240;

/// A valid log name: parts separated by `/`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct LogName(Arc<str>);

impl TryFrom<String> for LogName {
    type Error = crate::Error;

    fn try_from(name: String) -> Result<LogName> {
        LogName::new(&name)
    }
}

impl From<LogName> for String {
    fn from(name: LogName) -> String {
        name.as_str().into()
    }
}

impl LogName {
    pub fn new(name: &str) -> Result<LogName> {
        let problem = if name.is_empty() {
            "it is empty".into()
        } else if name.len() > NAME_SIZE_MAX {
            format!("it has {} bytes, and the limit is {NAME_SIZE_MAX}", name.len())
        } else if name.chars().any(is_unprintable) {
            "it has a control character".into()
        } else if name.split('/').any(|part| matches!(part, "" | "." | "..")) {
            "no part between slashes may be empty, `.` or `..`".into()
        } else if name.split('/').any(|part| escape(part).len() > ESCAPED_PART_SIZE_MAX) {
            format!("a part between slashes is longer than {ESCAPED_PART_SIZE_MAX} bytes, counting punctuation as 3")
        } else {
            return Ok(LogName(name.into()));
        };
        Err(ErrorKind::Invalid.because(format!("not a valid log name: {problem}; use one like `orders` or `shop/wal`")))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn shard(&self, index: usize) -> Result<LogName> {
        LogName::new(&format!("{self}/@{index}")).map_err(|_| {
            ErrorKind::Invalid.because("its name leaves no room for the numbers of its shards: choose a shorter one")
        })
    }

    /// Splits a shard's name into its log's name and its number.
    pub fn split_shard(&self) -> Option<(LogName, usize)> {
        let log = without_shard(&self.0);
        Some((
            LogName(log.into()),
            self.0.strip_prefix(log)?.strip_prefix("/@")?.parse().ok().filter(|&it| it < SHARDS_MAX)?,
        ))
    }

    /// Whether it has the form that [`shard`](Self::shard) gives.
    pub fn is_shard(&self) -> bool {
        without_shard(&self.0).len() < self.0.len()
    }

    /// The name as it appears in keys. A shard lies beside its log, and not in the folder of the tenant `LOG/`.
    pub(crate) fn escaped(&self) -> String {
        let log = without_shard(&self.0);
        escape_parts(log) + self.0[log.len()..].trim_start_matches('/')
    }
}

impl fmt::Display for LogName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The name of a shard's log, or else the name itself.
fn without_shard(name: &str) -> &str {
    let before_number = name.trim_end_matches(|c: char| c.is_ascii_digit());
    before_number.strip_suffix("/@").filter(|_| before_number.len() < name.len()).unwrap_or(name)
}

/// A prefix that ends in one of these is no name by itself, but the start of others.
const SEPARATORS: [char; 5] = ['/', '-', '_', '.', ':'];

/// The start of the names of a tenant's logs. `shop` covers the log `shop` and all under `shop/`, and not `shopify`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Prefix(String);

impl Prefix {
    pub const ALL: Prefix = Prefix(String::new());

    pub fn new(prefix: &str) -> Result<Prefix> {
        if LogName::new(prefix).is_ok() || LogName::new(&format!("{prefix}a")).is_ok() {
            return Ok(Prefix(prefix.into()));
        }
        Err(ErrorKind::Invalid.because("no valid log name starts with that prefix; use one like `shop/`"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A shard goes with its log, so `shop/` does not cover those of the log `shop`.
    #[inline]
    pub fn covers(&self, log: &str) -> bool {
        without_shard(log).strip_prefix(&self.0).is_some_and(|rest| is_boundary(&self.0, rest))
    }

    /// Whether it covers every log that `other` does.
    pub fn includes(&self, other: &Prefix) -> bool {
        other.0.strip_prefix(&self.0).is_some_and(|rest| is_boundary(&self.0, rest))
    }

    /// What to put before a new log's own name, so that the log is covered.
    pub fn folder(&self) -> String {
        if is_open_ended(&self.0) { self.0.clone() } else { format!("{}/", self.0) }
    }

    /// Puts it into words for a message.
    pub fn describe(&self) -> String {
        match is_open_ended(&self.0) {
            true => format!("logs whose names start with {self:?}"),
            false => format!("the log {self:?} and logs whose names start with {:?}", self.folder()),
        }
    }

    /// Finds the longest prefix in `all` that covers `log`.
    pub fn longest<'a, T>(all: &'a BTreeMap<Prefix, T>, log: &LogName) -> Option<(&'a Prefix, &'a T)> {
        let name = without_shard(log.as_str());
        let splits = (0..=name.len()).rev().filter_map(|size| name.split_at_checked(size));
        splits.filter(|(prefix, rest)| is_boundary(prefix, rest)).find_map(|(prefix, _)| all.get_key_value(prefix))
    }
}

fn is_open_ended(prefix: &str) -> bool {
    prefix.is_empty() || prefix.ends_with(SEPARATORS)
}

/// Whether `prefix` covers the name in which `rest` follows it.
fn is_boundary(prefix: &str, rest: &str) -> bool {
    is_open_ended(prefix) || rest.is_empty() || rest.starts_with('/')
}

impl TryFrom<String> for Prefix {
    type Error = crate::Error;

    fn try_from(prefix: String) -> Result<Prefix> {
        Prefix::new(&prefix)
    }
}

impl Borrow<str> for Prefix {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

/// Chooses a shard. Users' keys rely on it, so it can never change.
pub fn hash_key(key: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(key)
}

/// Checks the name of a zone or a hold.
pub fn check_label(what: &str, label: &str) -> Result<()> {
    if label.is_empty() || label.len() > LABEL_SIZE_MAX || label.chars().any(is_unprintable) {
        let message = format!("a {what}'s name must have 1 to {LABEL_SIZE_MAX} bytes and no control characters");
        return Err(ErrorKind::Invalid.because(message));
    }
    Ok(())
}

/// These break terminals, or the XML in which stores list their keys.
pub(super) fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

pub(crate) fn escape_parts(name: &str) -> String {
    name.split('/').map(escape).collect::<Vec<_>>().join("/")
}

/// ASCII punctuation becomes `=XX`, so that no name means anything to a path, a URL or a bucket policy.
pub(crate) fn escape(part: &str) -> String {
    let mut escaped = String::with_capacity(part.len());
    for (at, c) in part.char_indices() {
        let inner_dot = c == '.' && at > 0 && at + 1 < part.len();
        if !c.is_ascii() || c.is_ascii_alphanumeric() || c == '-' || c == '_' || inner_dot {
            escaped.push(c);
        } else {
            let _ = write!(escaped, "={:02X}", c as u8);
        }
    }
    escaped
}

/// The part that [`escape`] turns into `escaped`, if there is one.
pub(crate) fn unescape(escaped: &str) -> Option<String> {
    let mut pieces = escaped.split('=');
    let mut part = pieces.next()?.to_owned();
    for piece in pieces {
        part.push(char::from(u8::from_str_radix(piece.get(..2)?, 16).ok()?));
        part.push_str(&piece[2..]);
    }
    (escape(&part) == escaped).then_some(part)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bad_names_are_refused() {
        let (long, long_part, punctuation) = ("a/".repeat(128) + "a", "a".repeat(241), "%".repeat(81));
        for name in ["", "..", "a/../b", "/a", "a/", "a//b", ".", "a\nb", "a\0", &long, &long_part, &punctuation] {
            assert_eq!(LogName::new(name).unwrap_err().kind, ErrorKind::Invalid, "{name:?}");
        }
    }

    #[test]
    fn a_log_belongs_to_the_longest_prefix_and_a_shard_to_its_log() {
        let all: BTreeMap<_, _> = ["a", "a/", "a/é"].map(|it| (Prefix::new(it).unwrap(), ())).into();
        let owner = |name| Some(Prefix::longest(&all, &LogName::new(name).unwrap())?.0.as_str());
        let owners = ["ab", "a", "a/éé", "a/é/é", "a/@7", "a/b/@7", "a/@"].map(owner);
        assert_eq!(owners, [None, Some("a"), Some("a/"), Some("a/é"), Some("a"), Some("a/"), Some("a/")]);
        assert!(["/", "a//", "../", "a\n"].iter().all(|prefix| Prefix::new(prefix).is_err()));
    }

    #[test]
    fn a_prefix_never_ends_in_the_middle_of_a_word() {
        let names = ["shop", "shop/@1", "shop/a", "shop/a/@1", "shop-eu/a", "shop2", "shopify/a", "sho"];
        for (prefix, covered) in
            [("", &names[..]), ("shop", &names[..4]), ("shop/", &names[2..4]), ("shop-", &names[4..5])]
        {
            let prefix = Prefix::new(prefix).unwrap();
            let all = BTreeMap::from([(prefix.clone(), ())]);
            for name in names {
                assert_eq!(prefix.covers(name), covered.contains(&name), "{prefix:?} {name}");
                assert_eq!(Prefix::longest(&all, &LogName::new(name).unwrap()).is_some(), prefix.covers(name));
            }
            assert!(prefix.covers(&format!("{}new", prefix.folder())));
        }
    }

    #[test]
    fn punctuation_stays_text() {
        assert_eq!(LogName::new("café 1/.a@log/v1.2.").unwrap().escaped(), "café=201/=2Ea=40log/v1.2=2E");
        for part in ["a b", "=3D", "$(x)", "*?\"'\\%2F", ".hidden", "日本語"] {
            assert_eq!(unescape(&escape(part)).as_deref(), Some(part));
        }
        assert_eq!(unescape("=4"), None);
        assert_eq!(unescape("=41"), None);
    }
}
