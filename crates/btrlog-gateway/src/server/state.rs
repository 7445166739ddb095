//! What all requests share.

use std::sync::Arc;

use s2_common::basin::BasinName;
use s2_common::stream::StreamName;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::access::{Caller, Keys, Need};
use crate::catalog::Catalog;
use crate::error::{Code, Error, Result};
use crate::metrics::{Metrics, Presence};
use crate::records::Sources;
use crate::streams::Streams;

const SESSIONS_MAX: u64 = 10_000;

#[derive(Debug)]
pub struct Gateway {
    pub catalog: Catalog,
    pub streams: Arc<Streams>,
    pub sources: Arc<Sources>,
    pub metrics: Arc<Metrics>,
    pub keys: Option<Arc<dyn Keys>>,
    /// It has no keys, and relies on being reachable only from this machine.
    pub trusts_loopback: bool,
    /// A permit for each byte of a body.
    pub budget: Arc<Semaphore>,
    pub stopping: CancellationToken,
    /// Why the store could not be read at the last look.
    pub illness: std::sync::Mutex<Option<String>>,
}

impl Gateway {
    pub fn begin_session(&self) -> Result<Presence> {
        match self.metrics.sessions.get() < SESSIONS_MAX {
            true => Ok(self.metrics.sessions.enter()),
            false => Err(Error::new(Code::RateLimited, "this gateway has 10,000 sessions and reads: use another")),
        }
    }
}

/// A stream, and who asks for it.
#[derive(Clone, Debug)]
pub struct Target {
    pub caller: Caller,
    pub basin: BasinName,
    pub stream: StreamName,
    pub log: String,
}

impl Target {
    pub fn check(&self, need: Need) -> Result<()> {
        self.caller.check(need, Some(&self.log))
    }
}
