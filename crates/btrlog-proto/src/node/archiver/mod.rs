//! A thread's work on the store: flushing records, closing abandoned epochs, tidying, and reading manifests.
//!
//! The [`Schedule`](super::schedule::Schedule) says what is due, and `review` starts it as a task of the client.

mod jobs;
mod lookups;
mod review;

use jobs::Jobs;
use lookups::Lookups;

use super::replicas::Replicas;
use crate::archive::{FindFloor, Flush};
use crate::client::Client;
use crate::runtime::Settings;
use crate::tidy::Tidy;
use crate::transition::Transition;
use crate::{LogId, Rng};

#[derive(Debug)]
pub(super) struct Archiver {
    pub client: Client,
    flushes: Jobs<Flush>,
    floors: Jobs<FindFloor>,
    closings: Jobs<Transition>,
    tidies: Jobs<Tidy>,
    lookups: Lookups,
}

impl Archiver {
    pub fn new(rng: Rng) -> Archiver {
        Archiver {
            client: Client::new(Settings::default(), rng),
            flushes: Jobs::new(32),
            floors: Jobs::new(32),
            closings: Jobs::new(32),
            tidies: Jobs::new(2),
            lookups: Lookups::new(),
        }
    }

    /// Whether work for this log is running or planned. Such a log neither changes threads nor is forgotten.
    pub fn is_working_on(&self, replicas: &Replicas, log: LogId) -> bool {
        replicas.schedule.is_untidy(log)
            || self.tidies.is_queued(log)
            || self.tidies.is_running(log)
            || self.flushes.is_running(log)
            || self.floors.is_running(log)
            || self.closings.is_running(log)
            || self.lookups.has(log)
    }
}
