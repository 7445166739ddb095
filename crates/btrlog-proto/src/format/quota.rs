//! What a tenant may take of the nodes.

use serde::{Deserialize, Serialize};

use crate::{ErrorKind, Result};

/// Less would cost a request to the store for every few records.
const UNARCHIVED_SIZE_MIN: u64 = 64 << 10;

/// The limits that all logs under one prefix share, on each node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub logs: Option<u64>,
    pub appends_per_second: Option<u64>,
    pub bytes_per_second: Option<u64>,
    pub unarchived_bytes: Option<u64>,
}

impl Quota {
    pub fn check(&self) -> Result<()> {
        let problem = if [self.appends_per_second, self.bytes_per_second].contains(&Some(0)) {
            "a rate must be above 0; to stop a tenant, revoke its keys"
        } else if self.unarchived_bytes.is_some_and(|size| size < UNARCHIVED_SIZE_MIN) {
            "a limit on unarchived bytes must be at least 64 KiB"
        } else {
            return Ok(());
        };
        Err(ErrorKind::Invalid.because(problem))
    }
}

/// The part of a quota that a tenant has run into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Limit {
    Logs,
    Rate,
    Unarchived,
    /// Its share of the logs that a node can remember.
    History,
}

impl Limit {
    pub const ALL: [Limit; 4] = [Limit::Logs, Limit::Rate, Limit::Unarchived, Limit::History];

    /// Whether it refuses an epoch, and so ends only by somebody's action.
    pub(crate) fn is_on_logs(self) -> bool {
        matches!(self, Limit::Logs | Limit::History)
    }

    pub fn name(self) -> &'static str {
        ["logs", "rate", "unarchived", "history"][self as usize]
    }
}
