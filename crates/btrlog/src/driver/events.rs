//! Telling the host's `tracing` subscriber what no call reports.

use btrlog_proto::runtime::Event;
use tracing::{info, warn};

pub(super) fn log(event: Event) {
    match event {
        Event::HousekeepingFailed { log, error } => {
            warn!(target: "btrlog", log = log.as_str(), %error, "housekeeping failed, so the store keeps objects that it need not")
        }
        Event::TakeoverFailed { log, error } => {
            warn!(target: "btrlog", log = log.as_str(), %error, "the standby could not take over, and goes on waiting")
        }
        Event::FellBack { log, epoch } => {
            warn!(target: "btrlog", log = log.as_str(), epoch = epoch.0, "no quorum of nodes, so commits go to the store")
        }
        Event::MembersChanged { log, epoch, members } => {
            let members: Vec<_> = members.iter().map(|member| member.address).collect();
            info!(target: "btrlog", log = log.as_str(), epoch = epoch.0, ?members, "the writer has changed its nodes")
        }
    }
}
