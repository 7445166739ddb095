//! Positions and identities.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A record's position in its log. The first record is 1; 0 stands for "before any record".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Lsn(pub u64);

impl Lsn {
    pub const FIRST: Lsn = Lsn(1);
    /// Beyond every record. Parsers refuse anything higher, so that arithmetic on an LSN cannot overflow.
    pub const MAX: Lsn = Lsn(1 << 62);
}

impl Add<u64> for Lsn {
    type Output = Lsn;
    fn add(self, count: u64) -> Lsn {
        Lsn(self.0 + count)
    }
}

impl Sub<u64> for Lsn {
    type Output = Lsn;
    fn sub(self, count: u64) -> Lsn {
        Lsn(self.0.saturating_sub(count))
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A stretch of a log with one writer and one set of members. The first is 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch(pub u64);

impl Epoch {
    pub fn next(self) -> Epoch {
        Epoch(self.0.saturating_add(1))
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:016x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = &'static str;
            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let well_formed = text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
                let value = u64::from_str_radix(text, 16).ok().filter(|_| well_formed);
                value.map(Self).ok_or("expected 16 hexadecimal digits")
            }
        }

        // As text, because many JSON readers round integers above 2^53.
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

random_id! {
    /// Drawn at each creation, so that a log never meets the remains of a deleted namesake.
    LogId
}
random_id! {
    /// Names a node's memory, not its address: a node that may have forgotten anything draws a new one.
    NodeId
}
random_id! {
    /// Tells one writer, operation, store or journal from any other.
    Nonce
}
impl Nonce {
    /// It stands in a request about an epoch that has yet to be opened.
    pub const UNKNOWN: Nonce = Nonce(u64::MAX);
}

random_id! {
    /// The serial number of a key, or the fingerprint of a secret.
    KeyId
}
random_id! {
    /// Each side of a session draws its own.
    SessionId
}

/// Names one of a client's tasks, so that a reply finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub(crate) u32);
