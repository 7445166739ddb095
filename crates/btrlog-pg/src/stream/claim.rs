//! Whether a server already commits to another log.
//!
//! A bridge with the wrong store or name would take that log's place, and commits would go where nobody looks for them.

use btrlog::ErrorKind;

use super::admit::{Plan, gap};
use super::{Bridge, default_slot};
use crate::archive::Archive;
use crate::server::Server;
use crate::{Error, Result};

/// A restore sets it to the log's name, since its server has no slot yet.
pub const LOG_SETTING: &str = "btrlog.log";

fn taken(server: &Server, evidence: String) -> Error {
    let advice = "check --store, BTRLOG_STORE and the log's name. To move the server to this log, add --take-slot";
    Error::new(ErrorKind::Conflict, format!("{evidence}: {advice}")).about(&server.host)
}

/// For a log that has had no server.
pub fn check_unclaimed(server: &mut Server, bridge: &Bridge) -> Result<()> {
    // It is the name that commits wait for, whichever slot this bridge would use.
    for slot in [&bridge.slot, &default_slot(&bridge.application)] {
        if server.slot_position(slot)?.is_some() {
            return Err(taken(server, format!("its slot {slot} belongs to another log, and this one would be new")));
        }
    }
    match server.show_custom(LOG_SETTING)?.filter(|name| !name.is_empty()) {
        Some(name) => Err(taken(server, format!("it was restored from a log {name:?}, and this one would be new"))),
        None => Ok(()),
    }
}

/// For a log that the server continues. A slot moves only as far as its reader has confirmed.
pub fn check_not_passed(archive: &Archive, server: &mut Server, slot: &str, plan: &Plan) -> Result<()> {
    let current = plan.catalog.current();
    let kept = server.slot_position(slot)?.filter(|_| plan.identity.timeline == current.id);
    let Some(position) = kept.filter(|position| *position > plan.start) else { return Ok(()) };
    // Asked after the slot, since this log's own bridge may be moving both.
    let end = archive.settled_end_of(current)?;
    if position <= end {
        return Ok(());
    }
    if server.sample(current.id, end..end + 1)?.is_none() {
        return Err(gap(archive, end));
    }
    let evidence = format!("its slot {slot} is at {position} and the log only at {end}, so another log has the rest");
    Err(taken(server, evidence))
}
