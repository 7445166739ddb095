//! The thread that applies the retention of all logs in the store, since a closed log has no writer and no members.
//!
//! Every node makes rounds of its own, so that none has to be chosen. Their pauses grow with the number of nodes and of
//! logs, so that all together they make less than a request a second, until the longest pause is reached.

use std::thread;
use std::time::{Duration, Instant};

use btrlog_proto::Rng;
use btrlog_proto::admin::ListLogs;
use btrlog_proto::format::keys::LogRef;
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::tidy::Expire;
use btrlog_store::{Store, new_rng};
use tracing::{debug, warn};

use crate::{Control, NodeId, Result, failed};

/// With more logs than this, the pauses grow.
const LOGS_PER_PAUSE: u32 = 5;
/// The longest time between two rounds of the cluster.
const PAUSE_MAX: Duration = Duration::from_secs(3600);
/// How often a pause looks whether the node has stopped.
const TICK: Duration = Duration::from_millis(500);
const STORE_PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Rounds {
    pub id: NodeId,
    pub control: Control,
    pub store: Store,
    /// The shortest time between two rounds of the cluster.
    pub pause_min: Duration,
}

impl Rounds {
    pub fn start(self) -> Result<()> {
        let rng = new_rng()?;
        thread::Builder::new()
            .name("btrlog-retention".into())
            .spawn(move || self.run(rng))
            .map(drop)
            .map_err(failed("no thread"))
    }

    fn run(&self, mut rng: Rng) {
        let mut logs = 0;
        loop {
            let nodes = self.control.0.policy_handle.policy().registry.nodes.len().max(1) as u32;
            let pause =
                (self.pause_min / LOGS_PER_PAUSE).saturating_mul(logs).min(PAUSE_MAX).max(self.pause_min) * nodes;
            // The jitter keeps nodes that started together from making their rounds together.
            let ends_at = Instant::now() + pause / 2 + rng.duration_below(pause / 2);
            while let Some(left) =
                ends_at.checked_duration_since(Instant::now()).filter(|_| !self.control.is_stopping())
            {
                thread::sleep(left.min(TICK));
            }
            if self.control.is_stopping() {
                return;
            }
            if self.control.is_store_confirmed() {
                logs = self.make_round().unwrap_or(logs);
            }
        }
    }

    /// Returns the number of logs.
    fn make_round(&self) -> Option<u32> {
        let id_if_expiring = |manifest: Manifest| manifest.expires_records().then_some(manifest.log_id);
        let list = ListLogs::keeping("", id_if_expiring).with_all_unreadable();
        let logs = self.store.run(list, STORE_PATIENCE);
        let logs = logs.inspect_err(|error| debug!(node_id = %self.id, %error, "the logs cannot be listed")).ok()?;
        let count = u32::try_from(logs.len()).unwrap_or(u32::MAX);
        let expiring = logs.into_iter().filter_map(|(name, id)| Some(LogRef { name, id: id? }));
        for log in expiring.take_while(|_| !self.control.is_stopping()) {
            if let Err(error) = self.store.run(Expire::new(log.clone()), STORE_PATIENCE) {
                warn!(node_id = %self.id, log = log.name.as_str(), %error, "its retention cannot be applied");
            }
        }
        Some(count)
    }
}
