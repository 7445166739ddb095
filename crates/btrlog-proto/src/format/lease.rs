//! What the store says about a log's writer: its entry in the manifest, and the document of a lease without nodes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::document::{Document, Revised};
use super::keys;
use super::name::{LogName, is_unprintable};
use super::record::Stamp;
use crate::limits::{HOLDER_TEXT_SIZE_MAX, LEASE_LENGTHS};
use crate::{Epoch, ErrorKind, LogId, Nonce, Result, Time};

/// With more than these, the whole lease is revoked.
const REVOKED_MAX: usize = 1024;

/// How a writer has described itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Holder {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease_millis: Option<u64>,
    /// Where the lease is renewed, if the last epoch was opened in mode `bucket`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<Place>,
}

impl Holder {
    pub fn new(name: String, address: Option<String>, lease: Option<Duration>) -> Holder {
        Holder { name, address, lease_millis: lease.map(millis_up), place: None }
    }

    pub fn lease(&self) -> Option<Duration> {
        self.lease_millis.map(Duration::from_millis)
    }

    pub fn check(&self) -> Result<()> {
        for (what, text) in [("name", Some(&self.name)), ("address", self.address.as_ref())] {
            if text.is_some_and(|it| it.is_empty() || it.len() > HOLDER_TEXT_SIZE_MAX || it.contains(is_unprintable)) {
                return Err(ErrorKind::Invalid.because(format!(
                    "a writer's {what} must have 1 to {HOLDER_TEXT_SIZE_MAX} bytes and no control characters"
                )));
            }
        }
        match self.lease().filter(|length| !LEASE_LENGTHS.contains(length)) {
            Some(length) => {
                Err(ErrorKind::Invalid.because(format!("a lease of {length:?} is not possible: choose 100ms to 1h")))
            }
            None => Ok(()),
        }
    }
}

/// Rounds up, so that no wait is cut short.
pub(crate) fn millis_up(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

/// One use of a lease's document. Documents are never removed, so later leases use the same ones again.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    /// The document lies beside this log, where its writer is sure to have the right to write.
    pub home: LogName,
    pub number: u32,
    pub id: Nonce,
}

impl Place {
    pub fn key(&self) -> String {
        keys::lease(&self.home, self.number)
    }
}

/// Why a lease is renewed no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    /// Its client has no more use for it.
    Released,
    /// A standby has seen no renewal for its whole length.
    Expired,
    /// Its last renewal may still count.
    Revoked,
}

/// The sign of life of all of one client's writers in mode `bucket`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseDocument {
    pub revision: u64,
    pub id: Nonce,
    /// Only its client raises it, whereas rivals raise the revision too.
    pub renewals: u64,
    pub length_millis: u64,
    /// By its client's clock, so nothing that must be safe goes by it.
    pub renewed_at: Time,
    /// The epochs that it no longer covers. Its client takes note of them before it renews again.
    pub revoked: Vec<(LogId, Epoch)>,
    pub ending: Option<Ending>,
}

impl LeaseDocument {
    /// Whether this shows that the lease `id` lets nobody read any more.
    pub fn is_over(&self, id: Nonce) -> bool {
        self.id == id && matches!(self.ending, Some(Ending::Released | Ending::Expired))
    }

    /// Returns false if there is nothing to add, since no renewal of the lease `id` can miss the news.
    pub fn revoke(&mut self, id: Nonce, Stamp { log, epoch }: Stamp) -> bool {
        if self.id != id || self.ending.is_some() || self.revoked.contains(&(log, epoch)) {
            return false;
        }
        if self.revoked.len() < REVOKED_MAX {
            self.revoked.push((log, epoch));
        } else {
            self.ending = Some(Ending::Revoked);
        }
        true
    }
}

impl Document for LeaseDocument {
    const KIND: &'static str = "lease";
    const VERSION: u8 = 2;

    fn is_consistent(&self) -> bool {
        self.revision < u64::MAX && self.renewals < u64::MAX && self.revoked.len() <= REVOKED_MAX
    }
}

impl Revised for LeaseDocument {
    fn revision_mut(&mut self) -> &mut u64 {
        &mut self.revision
    }
}
