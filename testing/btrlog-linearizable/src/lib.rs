//! What the test's clients and its servers say to each other: one request and one answer on each connection, as JSON.
//! **Internal: this crate has no stable API.**
//!
//! Keys come in pairs, and a request touches one pair. So each pair's history can be judged alone, transactions and all.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const LOG: &str = "judged";
pub const LEASE: Duration = Duration::from_millis(500);

/// Something about each key of a pair, or about one of them. A missing key has the value 0.
pub type Values = [Option<u64>; 2];

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Request {
    pub pair: usize,
    pub action: Action,
}

/// No value is written by two requests.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Action {
    Get {
        key: usize,
    },
    /// Reads both keys in a read transaction.
    GetBoth,
    /// Reads both keys as a range.
    Scan,
    Put {
        key: usize,
        value: u64,
    },
    /// A transaction that sets both keys, if one of them has the expected value.
    Swap {
        key: usize,
        expected: u64,
        value: u64,
    },
    /// Asks the primary for a position that covers all that it has acknowledged.
    Position,
    /// Waits for a position, and reads both keys. It is meant for a replica.
    GetAt {
        position: u64,
    },
    /// Has the server close its database, and come back as a standby.
    Close,
    /// Has the server take the log, even from a primary that lives.
    TakeOver,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub enum Answer {
    Done,
    /// It has written nothing, and has read this.
    Saw(Values),
    /// The same from a replica that has waited for nothing, and so may be behind.
    Lagging(Values),
    Position(u64),
    /// Nothing has happened.
    Refused,
    /// Nothing has happened, since the server was the primary and is no longer sure of it.
    Deposed,
    /// A write may have happened, or may yet.
    Unknown,
    /// An error that none of the faults explains.
    Broken(String),
}
