//! Consumers' positions. Each is an empty object whose key says it all, so that one listing reads a thousand.
//!
//! A save creates an object that sorts after the consumer's others, and only then removes those.

use super::keys::LogRef;
use super::name::{escape, unescape};
use crate::{Lsn, Time};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    pub name: String,
    pub saved_at: Time,
    /// The first record that the consumer has not dealt with.
    pub next: Lsn,
    /// It never expires if this is [`Time::NONE`].
    pub expires_at: Time,
}

impl LogRef {
    /// Holds the positions of all its consumers.
    pub fn consumers(&self) -> String {
        self.attachments() + "consumers/"
    }

    pub fn consumer(&self, name: &str) -> String {
        format!("{}{}/", self.consumers(), escape(name))
    }
}

impl Position {
    pub fn key(&self, log: &LogRef) -> String {
        format!("{}{:020}-{}-{}", log.consumer(&self.name), self.saved_at.0, self.next, self.expires_at.0)
    }

    /// `None` for anything that we did not write.
    pub fn parse(log: &LogRef, key: &str) -> Option<Position> {
        let (name, rest) = key.strip_prefix(&log.consumers())?.split_once('/')?;
        let mut numbers = rest.split('-').map(str::parse);
        let mut number = || numbers.next()?.ok();
        let position = Position {
            name: unescape(name)?,
            saved_at: Time(number()?),
            next: Lsn(number()?),
            expires_at: Time(number()?),
        };
        (position.key(log) == key).then_some(position)
    }

    pub fn has_expired(&self, now: Time) -> bool {
        self.expires_at != Time::NONE && self.expires_at <= now
    }
}
